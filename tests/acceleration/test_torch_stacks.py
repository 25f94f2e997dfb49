"""torch's Transformer encoder, decoder and layers on the fused stack."""

import copy
import io
import math
from functools import partial

import pytest
import torch
from torch import nn

import headwise as hw
from tests.acceleration.helpers import accelerated, assert_near, natively
from tests.tiny_models import with_lively_weights

pytestmark = [
    pytest.mark.usefixtures("without_gradients"),
    pytest.mark.filterwarnings(
        "ignore:The PyTorch API of nested", "ignore:enable_nested_tensor", "ignore:Support for mis"
    ),
]

WIDTH, HEADS, TEXTS, SOURCE, TARGET = 24, 4, 3, 7, 5


def transformer(**options):
    torch.manual_seed(0)
    model = with_lively_weights(nn.Transformer(WIDTH, HEADS, 2, 2, 40, **{"batch_first": True, **options}))
    for norm in (module for module in model.modules() if isinstance(module, nn.LayerNorm)):
        norm.weight.uniform_(0.5, 1.5)
    return model


def states(length, batch_first=True):
    x = torch.randn(TEXTS, length, WIDTH)
    return x if batch_first else x.transpose(0, 1).contiguous()


def fused(model, *args, **inputs):
    """The output of a call that each of the model's stacks must serve."""
    output = model(*args, **inputs)
    parts = hw.explain_model(model)
    assert all(part.path == "fused" and "last call" not in part.reason for part in parts), parts
    return output


def by_modules(model, *args, **inputs):
    """What torch's modules give in float64, without its kernel for a layer, which takes a float mask for flags."""
    wide = lambda x: x.double() if torch.is_tensor(x) and x.is_floating_point() else x  # noqa: E731
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        return copy.deepcopy(model).double()(*map(wide, args), **{name: wide(x) for name, x in inputs.items()})
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


def as_floats(hidden):
    return torch.zeros(hidden.shape).masked_fill(hidden, -math.inf)


def at_end(length):
    return torch.arange(length) >= torch.tensor([[length], [length - 2], [1]])


def anywhere(length):
    """Padding at the start, holes, and nothing else."""
    return torch.stack([torch.arange(length) < 2, torch.arange(length) % 2 == 1, torch.ones(length, dtype=torch.bool)])


def future(queries, keys):
    return torch.ones(queries, keys, dtype=torch.bool).triu(1)


PADDINGS = {
    "none": lambda length: None,
    "at the end": at_end,
    "anywhere": anywhere,
    "as floats": lambda length: as_floats(anywhere(length)),
    "a bias": lambda length: torch.randn(TEXTS, length),
}
PAIRS = {
    "none": lambda *shape: None,
    "causal": future,
    "causal floats": lambda *shape: as_floats(future(*shape)),
    "flags": lambda *shape: torch.rand(shape) < 0.4,
    "a bias": lambda *shape: torch.randn(shape[::-1]).T,
    "flags by head": lambda *shape: torch.rand(TEXTS * HEADS, *shape) < 0.4,
    "a bias by head": lambda *shape: torch.randn(TEXTS * HEADS, *shape),
}


@pytest.fixture(scope="module")
def pair():
    with torch.no_grad():
        stock = transformer()
    stock.encoder.use_nested_tensor = False
    return stock, accelerated(stock)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("pairs", PAIRS)
def test_every_mask_gives_stocks_numbers_at_every_position(pair, padding, pairs):
    torch.manual_seed(1)
    stock, model = pair
    inputs, hide, pad = (states(SOURCE), states(TARGET)), PAIRS[pairs], PADDINGS[padding]
    masks = {
        "src_mask": hide(SOURCE, SOURCE),
        "tgt_mask": hide(TARGET, TARGET),
        "memory_mask": hide(TARGET, SOURCE),
        "src_key_padding_mask": pad(SOURCE),
        "tgt_key_padding_mask": pad(TARGET),
        "memory_key_padding_mask": pad(SOURCE),
    }
    expected = by_modules(stock, *inputs, **masks)
    assert_near(fused(model, *inputs, **masks), expected)
    if pairs.startswith("causal"):
        hints = {f"{name}_is_causal": True for name in ("src", "tgt", "memory")}
        assert_near(fused(model, *inputs, **masks, **hints), expected)
        assert_near(fused(model, *inputs, **masks | dict.fromkeys(["src_mask", "tgt_mask"]), **hints), expected)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}, {"bias": False}], ids=str)
def test_layouts_and_norm_orders(batch_first, options):
    stock = transformer(batch_first=batch_first, **options)
    model, source, target = accelerated(stock), states(SOURCE, batch_first), states(TARGET, batch_first)
    masks = {"tgt_mask": future(TARGET, TARGET), "memory_key_padding_mask": at_end(SOURCE)}
    found = fused(model, source, target, **masks)
    assert_near(found, by_modules(stock, source, target, **masks))
    assert found.is_contiguous()

    one = source.select(int(not batch_first), 1), target.select(int(not batch_first), 1)
    masks = {"src_key_padding_mask": at_end(SOURCE)[1], "memory_mask": torch.randn(HEADS, TARGET, SOURCE)}
    assert_near(fused(model, *one, **masks), by_modules(stock, *one, **masks))


@pytest.mark.parametrize("last_norm", [True, False])
def test_padded_positions_hold_what_stock_gives_whether_it_nests_or_not(last_norm):
    stock, x = transformer().encoder, states(SOURCE)
    stock.norm = stock.norm if last_norm else None
    model = accelerated(stock)
    holes = anywhere(SOURCE)[[0, 1, 1]]
    for padding in (at_end(SOURCE), as_floats(at_end(SOURCE)), at_end(SOURCE) * -1e9, holes):
        assert_near(fused(model, x, src_key_padding_mask=padding), stock(x, src_key_padding_mask=padding))
    nested = stock(x, src_key_padding_mask=at_end(SOURCE))
    assert (nested[2, 1] == nested[2, 2]).all()
    # Under a function mode, stock does not nest.
    assert_near(natively(model, x, None, at_end(SOURCE)), by_modules(stock, x, None, at_end(SOURCE)))

    stock.mask_check = model.mask_check = False
    assert_near(model(x, src_key_padding_mask=holes), stock(x, src_key_padding_mask=holes))


def test_skip_padding_gives_zeros():
    stock, x, padding = transformer(norm_first=True).encoder, states(SOURCE), anywhere(SOURCE)
    model = accelerated(nn.Sequential(stock), skip_padding=True)
    found, expected = fused(model[0], x, src_key_padding_mask=padding), by_modules(stock, x, None, padding)
    assert_near(found, expected.masked_fill(padding[..., None], 0))
    assert "skips" in hw.explain_model(model)[0].reason


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_text_gets_the_same_bits_alone_and_padded_in_a_batch(precision, is_causal):
    model, x, padding = accelerated(transformer().encoder, precision), states(SOURCE), at_end(SOURCE)
    for start, hidden in ((0, padding), (2, padding.flip(1))):
        text = slice(start, start + SOURCE - 2)
        alone = fused(model, x[1, text], is_causal=is_causal)
        assert torch.equal(fused(model, x, None, hidden, is_causal)[1, text], alone)


def test_an_expanded_input_under_a_bias(pair):
    """Its padded rows are all alike until the bias tells them apart."""
    stock, model = (each.decoder for each in pair)
    inputs = states(1).expand(-1, TARGET, -1), states(SOURCE)
    masks = {"memory_mask": torch.randn(TARGET, SOURCE), "tgt_key_padding_mask": at_end(TARGET)}
    assert_near(fused(model, *inputs, **masks), by_modules(stock, *inputs, **masks))


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        parts = transformer()
        self.encoding, self.decoding = parts.encoder.layers, parts.decoder.layers[0]

    def forward(self, x, padding):
        for layer in self.encoding:
            x = layer(x, src_key_padding_mask=padding) * 0.5
        return self.decoding(x, x.flip(1), tgt_mask=future(SOURCE, SOURCE), tgt_is_causal=True)


def test_layers_in_a_module_of_ones_own_and_alone():
    stock, x = Listed().eval(), states(SOURCE)
    model = accelerated(stock)
    assert_near(fused(model, x, at_end(SOURCE)), by_modules(stock, x, at_end(SOURCE)))
    assert [part.name for part in hw.explain_model(model)] == ["encoding.0", "encoding.1", "decoding"]
    mask = future(SOURCE, SOURCE).T
    assert_near(fused(accelerated(stock.encoding[0]), src=x, src_mask=mask), by_modules(stock.encoding[0], x, mask))


@pytest.mark.parametrize("keep_float", [True, False])
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_rounded(precision, keep_float):
    torch.manual_seed(0)
    stock = nn.Transformer(64, 4, 1, 1, 64, batch_first=True).eval()
    batch = {"src": torch.randn(4, 9, 64), "tgt": torch.randn(4, 6, 64), "tgt_mask": future(6, 6)}
    model = accelerated(stock, precision, batches=[batch], keep_float=keep_float)
    found = fused(model, **batch)
    assert_near(found, stock(**batch), precision)
    assert precision in repr(hw.explain_model(model))
    # A hook sends the call through the modules, on the same integers.
    model.decoder.layers[0].norm1.register_forward_hook(lambda *_: None)
    assert (natively(model, **batch) - found).norm() < 0.2 * (stock(**batch) - found).norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits(dtype):
    stock = transformer(batch_first=False).to(dtype)
    inputs, mask = [states(each, False).to(dtype) for each in (SOURCE, TARGET)], torch.randn(SOURCE, SOURCE).to(dtype)
    found = fused(accelerated(stock), *inputs, src_mask=mask)
    assert found.dtype == dtype
    torch.testing.assert_close(found.double(), by_modules(stock, *inputs, src_mask=mask), atol=0.1, rtol=0.03)


def test_pruned():
    stock, inputs = transformer(), (states(SOURCE), states(TARGET))
    removed = [
        head for head in hw.list_heads(stock) if head.index == head.layer or (head.stack, head.layer) == ("cross", 1)
    ]
    model, mask = accelerated(stock), future(TARGET, TARGET)
    with hw.gate_heads(stock, dict.fromkeys(removed, 0.0)):
        expected = stock(*inputs, tgt_mask=mask)
    with hw.gate_heads(model, dict.fromkeys(removed, 0.0)):
        assert_near(model(*inputs, tgt_mask=mask), expected)
    hw.remove_heads(model, removed)
    assert_near(fused(model, *inputs, tgt_mask=mask), expected)
    with pytest.raises(ValueError, match="attn_mask"):
        model(*inputs, memory_mask=torch.randn(TEXTS * 3, TARGET, SOURCE))


class Doubling(nn.Dropout):
    def forward(self, x):
        return 2 * x


class Skipping(nn.ModuleList):
    def __iter__(self):
        return iter(self[i] for i in range(1, len(self)))


def swap_layout(model):
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention):
            module.batch_first = False


# Each with whether the whole stack stays fused.
CHANGES = {
    "a write": (lambda model: model.layers[1].multihead_attn.in_proj_weight.data.mul_(2), True),
    "a norm's bias": (lambda model: model.norm.bias.add_(1), True),
    "the norms' order": (lambda model: setattr(model.layers[0], "norm_first", True), True),
    "an epsilon": (lambda model: setattr(model.layers[0].norm3, "eps", 1.0), True),
    "an activation": (lambda model: setattr(model.layers[0], "activation", nn.GELU("tanh").eval()), True),
    "no last norm": (lambda model: setattr(model, "norm", None), True),
    "a layer less": (lambda model: model.layers.pop(0), True),
    "a shared layer": (lambda model: model.layers.append(model.layers[0]), True),
    "the layout": (swap_layout, True),
    "one layout": (lambda model: swap_layout(model.layers[1]), False),
    "a function": (lambda model: setattr(model.layers[0], "activation", lambda x: x.relu().clamp(max=1e5)), False),
    "a dropout": (lambda model: setattr(model.layers[0], "dropout3", Doubling().eval()), False),
    "a norm for a dropout": (lambda model: setattr(model.layers[0], "dropout1", model.norm), False),
    "a last norm of another kind": (lambda model: setattr(model, "norm", nn.Tanh().eval()), False),
    "a method": (lambda model: setattr(model.layers[1], "_ff_block", torch.sin), False),
    "a list": (lambda model: setattr(model.layers, "__class__", Skipping), False),
    "a zero key": (lambda model: setattr(model.layers[0].self_attn, "add_zero_attn", True), False),
    "a hook": (lambda model: model.layers[0].register_forward_hook(lambda _, args, out: -out), False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_accelerating_counts(change):
    stock, inputs = transformer().decoder, (states(TEXTS), states(TEXTS))
    model, (make, stays_fused) = accelerated(stock), CHANGES[change]
    before = fused(model, *inputs)
    make(stock), make(model)
    found = model(*inputs)
    assert_near(found, stock(*inputs))
    assert change == "a function" or not torch.allclose(found, before, atol=1e-5)
    assert (model.forward.fallback_reason is None) == stays_fused


def test_the_layers_stay_fused_where_their_stack_cannot(monkeypatch):
    stock, x = transformer().encoder, states(SOURCE)
    stock.norm = nn.Tanh().eval()
    model = accelerated(stock)
    assert_near(natively(model, x), stock(x))
    assert [part.path for part in hw.explain_model(model)] == ["torch", "fused", "fused"]
    monkeypatch.setattr(nn.TransformerEncoderLayer, "_sa_block", lambda self, x, *_, **__: x.cos())
    assert_near(model(x), by_modules(stock, x))


def test_wrong_arguments_raise_as_in_a_patched_model(pair):
    model, x = pair[1].decoder, states(TARGET)
    for error, call in [
        (TypeError, partial(model, x)),
        (TypeError, partial(model, x, x, mask=None)),
        (TypeError, partial(model, x, x.double())),
        (ValueError, partial(model, x, x[:2])),
        (ValueError, partial(model, x[:1], x[0])),
        (ValueError, partial(model, x[..., :8], x)),
        (ValueError, partial(model, x, x, torch.zeros(1, TARGET))),
        (ValueError, partial(model, x, x, memory_key_padding_mask=at_end(TARGET)[:1])),
        (TypeError, partial(model, x, x, tgt_key_padding_mask=at_end(TARGET).long())),
    ]:
        with pytest.raises(error):
            call()
    assert model(x[:0], x[:0]).shape == (0, TARGET, WIDTH)


def test_gradients_copies_and_unpatching():
    stock, x = transformer().encoder, states(SOURCE)
    model = accelerated(stock).requires_grad_(False)
    with torch.enable_grad():
        bias = torch.randn(SOURCE, SOURCE, requires_grad=True)
        assert torch.autograd.grad(model(x, bias)[..., 0].sum(), bias)[0].any()
    torch.save(model, file := io.BytesIO())
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(fused(twin, x), fused(model, x))
    assert not any("forward" in vars(module) for module in hw.unpatch(model).modules())
