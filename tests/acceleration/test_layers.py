"""Our layer and the drop-in for torch's, each as one native call. The layers' own code is tested in tests/nn."""

import copy
import math

import pytest
import torch
from torch import nn

import headwise as hw
from headwise import masks
from tests.acceleration.helpers import accelerated, assert_near, natively
from tests.tiny_models import with_lively_weights

pytestmark = pytest.mark.usefixtures("without_gradients")

WIDTH = 24
LAYERS = {
    "plain": {},
    "modern": {"num_kv_heads": 2, "rotary": hw.Rotary(), "qk_norm": "rms", "gated": True, "bias": False},
    "odd": {"rotary": hw.Rotary(4, base=50, interleaved=True), "qk_norm": "layer", "value_head_dim": 5, "scale": 0.7},
    "capped": {"alibi": [0.5, 0.2, 0.1, 0.0], "softcap": 2.0},
    "additive": {"scoring": "additive"},
}


def layer(name="modern", **options):
    torch.manual_seed(0)
    made = with_lively_weights(hw.MultiHeadAttention(WIDTH, 4, **copy.deepcopy(LAYERS[name]) | options))
    for norm in (module for name, module in made.named_children() if name.endswith("norm")):
        norm.weight.uniform_(0.5, 1.5)
    return made


def fused(model, *args, **inputs):
    output = model(*args, **inputs)
    assert model.forward.fallback_reason is None
    return output


def calls(leading):
    """Keywords for 5 queries and 5 keys, with these batch axes."""
    samples = leading[0] if leading else 1
    keep, each = torch.rand(samples, 5) < 0.7, torch.arange(samples)
    yield {}
    yield {"mask": masks.causal(), "offset": -1}
    yield {"mask": masks.window(1, 1) | masks.lengths(7), "offset": each + 300}
    yield {"mask": masks.padding(keep.int()) & masks.lengths((5 - each).tolist(), 4)}
    yield {"mask": masks.documents(keep.long()) | masks.allow(torch.rand(*leading, 4, 5, 5) < 0.3)}
    yield {"score_bias": torch.randn(5, 5).masked_fill(torch.eye(5) > 0, -math.inf)}
    yield {"score_bias": torch.randn(*leading, 4, 1, 5).tolist()}
    yield {"positions": [3, 1, 4, 1, 100_000]}
    yield {"positions": torch.rand(samples, 5) * 9}


@pytest.mark.parametrize("leading", [(3,), (), (2, 3)], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_every_option_gives_what_the_layers_own_code_does(name, leading):
    stock, x = layer(name), torch.randn(*leading, 5, WIDTH)
    model = accelerated(stock)
    assert [part[:3] for part in hw.explain_model(model)] == [("", "fused", "float32")]
    for options in calls(leading):
        if ("positions" in options and stock.rotary is None) or ("score_bias" in options and name == "additive"):
            with pytest.raises(ValueError, match=r"rotary|additive"):
                model(x, **options)
        else:
            assert_near(fused(model, x, **options), stock(x, **options))


def test_other_keys_values_and_strides():
    stock = layer("odd", query_dim=10, key_dim=7, value_dim=9, gated=True)
    q, k, v = torch.randn(5, 2, 10).transpose(0, 1), torch.randn(2, 8, 14)[..., ::2], torch.randn(1, 8, 9)
    model, v = accelerated(stock), v.expand(2, -1, -1)
    found = fused(model, q, k, value=v, mask=masks.causal())
    assert_near(found, stock(q, k, v, mask=masks.causal()))
    assert found.is_contiguous()
    assert_near(natively(model, q, k[:1], v[:1]), stock(q, k[:1], v[:1]))

    stock, (x, y) = layer(), torch.randn(2, 2, 5, WIDTH)
    model = accelerated(stock)
    for inputs in ((x, y), (x, x, y), (x, y, x), (x, None, y), (nn.Parameter(x),)):
        assert_near(fused(model, *inputs), stock(*inputs))


def test_a_long_text():
    stock, x = layer(), torch.randn(2, 300, WIDTH)
    for options in ({"mask": masks.causal()}, {"positions": torch.randint(9999, (2, 300))}):
        assert_near(fused(accelerated(stock), x, **options), stock(x, **options))


def decode(run, cache, x, with_positions):
    """Steps of several sizes, with all that can be done to a cache between them."""
    outputs, keep = [], torch.ones(len(x), 400, dtype=torch.bool)
    keep[0, 1] = False

    def step(count):
        start = cache.length
        options = {"mask": masks.causal() & masks.padding(keep[:, : start + count])}
        if with_positions and len(outputs) % 3 != 2:
            options["positions"] = torch.arange(start, start + count) + torch.arange(len(x))[:, None]
        outputs.append(run(x[..., start : start + count, :], cache=cache, **options))

    for count in (250, 1, 1, 5, 1, 4):
        step(count)
    cache.crop(260), step(3)
    cache.keep([*range(260), 262]), step(1)
    cache.reorder([1, 1]), step(2)
    copy.copy(cache).crop(263), step(1)
    return torch.cat(outputs, -2), cache.keys, cache.values


@pytest.mark.parametrize("with_positions", [False, True])
@pytest.mark.parametrize(("window", "leading"), [(None, (2,)), (6, (2,)), (None, (2, 2))], ids=str)
def test_decoding(window, leading, with_positions):
    stock, x = layer(), torch.randn(*leading, 270, WIDTH)
    model, turns = accelerated(stock), iter(range(99))
    expected = decode(stock, hw.KVCache(window=window), x, with_positions)

    def always_fused(*args, **options):
        return fused(model, *args, **options)

    def in_turns(*args, **options):
        return (always_fused if next(turns) % 2 else model.forward.original)(*args, **options)

    for run in (always_fused, in_turns):
        for found, wanted in zip(decode(run, hw.KVCache(window=window), x, with_positions), expected, strict=True):
            assert_near(found, wanted)


def test_a_fixed_cache():
    stock, x, memory = layer(), torch.randn(2, 3, WIDTH), torch.randn(2, 7, WIDTH)
    model, cache = accelerated(stock), hw.KVCache()
    steps = [fused(model, x[:, at, None], memory if at < 2 else None, cache=cache, offset=at) for at in range(3)]
    assert_near(torch.cat(steps, 1), stock(x, memory, offset=0))
    with pytest.raises(ValueError, match="pass offset"):
        model(x, cache=cache)
    with pytest.raises(ValueError, match="fixed memory"):
        model(x, -memory, cache=cache, offset=0)


def test_a_refused_step_leaves_the_cache_as_it_was():
    model, x, cache = accelerated(layer()), torch.randn(2, 4, WIDTH), hw.KVCache()
    fused(model, x[:, :2], cache=cache), fused(model, x[:, 2:3], cache=cache)
    keys = cache.keys.clone()
    for error, args, options in [
        (ValueError, [x], {"mask": masks.padding(torch.ones(2, 4, dtype=torch.bool))}),
        (ValueError, [x], {"mask": masks.lengths(8)}),
        (ValueError, [x[:1]], {}),
        (ValueError, [x[0]], {}),
        (ValueError, [x[0, 0]], {}),
        (ValueError, [x[..., 1:]], {}),
        (TypeError, [x.double()], {}),
        (TypeError, [x], {"mask": torch.ones(4, 7, dtype=torch.bool)}),
        (TypeError, [x], {"offset": True}),
        (TypeError, [x], {"causal": True}),
        (TypeError, [x, masks.causal()], {}),
        (TypeError, [], {}),
    ]:
        with pytest.raises(error):
            model(*args, cache=cache, **options)
    with pytest.raises(ValueError, match="another layer"):
        accelerated(layer())(x, cache=cache)
    assert torch.equal(cache.keys, keys)
    assert model(x[:, :0], cache=cache).shape == (2, 0, WIDTH)


def test_gradients_reach_what_needs_them():
    model, x = accelerated(layer()).requires_grad_(False), torch.randn(2, 5, WIDTH)
    with torch.enable_grad():
        fused(model, x)
        prefix, bias, cache = x.clone().requires_grad_(), torch.randn(5, 5, requires_grad=True), hw.KVCache()
        model(prefix, cache=cache)
        outputs = model(x, cache=cache) + model(x, score_bias=bias)
        assert all(each.any() for each in torch.autograd.grad(outputs.sum(), (prefix, bias)))


@pytest.mark.parametrize("name", ["modern", "additive"])
def test_heads_are_gated_recorded_and_removed(name):
    stock, x = layer(name, num_kv_heads=2), torch.randn(2, 5, WIDTH)
    model, head, mask = accelerated(stock), hw.list_heads(stock)[1], torch.rand(2, 4, 5, 5) < 0.7
    with hw.gate_heads(stock, {head: 0.0}), hw.gate_heads(model, {head: 0.0}):
        expected = stock(x, mask=masks.allow(mask))
        assert_near(natively(model, x, mask=masks.allow(mask)), expected)
    with hw.record(model) as recording:
        natively(model, x)
    assert_near(recording[head], stock.attention_weights(x)[:, 1])
    assert_near(fused(model, x), stock(x))
    hw.remove_heads(model, [head])
    assert model.kv_index == (0, 1, 1)
    assert_near(fused(model, x, mask=masks.allow(mask[:, [0, 2, 3]])), expected)


class Shifted(hw.Rotary):
    def forward(self, x, positions):
        return super().forward(x, 2 * positions)


# Each with whether it stays fused.
CHANGES = {
    "a write": (lambda model: model.gate_proj.weight.data.neg_(), True),
    "a norm's weight": (lambda model: model.k_norm.weight.add_(1), True),
    "a scale": (lambda model: setattr(model, "scale", 2), True),
    "slopes": (lambda model: setattr(model, "alibi", nn.Parameter(torch.ones(4))), True),
    "a base": (lambda model: setattr(model.rotary, "base", 3.0), True),
    "no gate": (lambda model: setattr(model, "gated", False), True),
    "slopes in a list": (lambda model: setattr(model, "alibi", [1.0] * 4), False),
    "a rotary": (lambda model: setattr(model, "rotary", Shifted().eval()), False),
    "a norm over tokens": (lambda model: setattr(model, "q_norm", nn.RMSNorm((5, 6), 1e-6, False).eval()), False),
    "a projection": (lambda model: setattr(model, "v_proj", nn.Sequential(model.v_proj, nn.Tanh()).eval()), False),
    "a method": (lambda model: setattr(model, "_output", lambda heads: heads.sum(1).repeat(1, 1, 4)), False),
    "a hook": (lambda model: model.rotary.register_forward_hook(lambda _, args, output: args[0]), False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_accelerating_counts(change):
    stock, x = layer(), torch.randn(2, 5, WIDTH)
    model, (make, stays_fused) = accelerated(stock), CHANGES[change]
    before = fused(model, x)
    make(stock), make(model)
    found = model(x)
    assert_near(found, stock(x))
    assert not torch.allclose(found, before, atol=1e-3)
    assert (model.forward.fallback_reason is None) == stays_fused


@pytest.mark.parametrize("keep_float", [True, False])
def test_rounded_it_runs_on_the_integers_of_its_packed_projections(keep_float):
    stock, x = layer(), torch.randn(2, 9, WIDTH)
    model = accelerated(stock, "int8", batches=[x], keep_float=keep_float)
    found = fused(model, x)
    assert_near(found, stock(x), "int8")
    assert (natively(model.forward.original, x) - found).norm() < 0.2 * (stock(x) - found).norm()


@pytest.mark.slow
def test_tracing_takes_the_modules_own_code():
    stock, x = nn.Sequential(layer(), nn.TransformerEncoderLayer(WIDTH, 4, 16).eval()).eval(), torch.randn(2, 5, WIDTH)
    model = accelerated(stock)
    assert [part.path for part in hw.explain_model(model)] == ["fused", "fused"]
    assert_near(torch.export.export(model, (x,)).module()(x), stock(x))
    assert_near(torch.compile(model, backend="eager", fullgraph=True)(x), stock(x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits(dtype):
    stock, x = layer().to(dtype), torch.randn(2, 6, WIDTH).to(dtype)
    model, cache = accelerated(stock), hw.KVCache()
    found = torch.cat([fused(model, part, mask=masks.causal(), cache=cache) for part in x.split([4, 1, 1], 1)], 1)
    assert found.dtype == cache.keys.dtype == dtype
    torch.testing.assert_close(found.double(), stock.double()(x.double(), mask=masks.causal()), atol=0.03, rtol=0.03)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("options", [{}, {"kdim": 20, "vdim": 28, "bias": False}], ids=str)
def test_the_drop_in_gives_torchs_numbers(batch_first, options):
    torch.manual_seed(0)
    stock = with_lively_weights(nn.MultiheadAttention(WIDTH, 4, batch_first=batch_first, **options))
    model = accelerated(nn.Sequential(stock))[0]
    q, k, v = torch.randn(2, 5, WIDTH), torch.randn(2, 5, stock.kdim), torch.randn(2, 5, stock.vdim)
    padding, future = torch.arange(5) >= torch.tensor([[5], [3]]), torch.ones(5, 5, dtype=torch.bool).triu(1)
    batched = [x if batch_first else x.transpose(0, 1) for x in (q, k, v)]
    for inputs in [batched] + [
        [batched[at] for at in which] for which in ([0, 0, 0], [0, 1, 1], [0, 0, 1]) if not options
    ]:
        for given in (
            {},
            {"key_padding_mask": padding, "attn_mask": future, "is_causal": True},
            {"key_padding_mask": torch.randn(2, 5), "attn_mask": torch.randn(8, 5, 5)},
            {"attn_mask": future.T},
        ):
            found, weights = fused(model, *inputs, need_weights=False, **given)
            assert_near(found, stock(*inputs, **given)[0])
            assert weights is None
    one = q[1], k[1], v[1], padding[1], False
    assert_near(fused(model, *one)[0], stock(*one)[0])
    assert_near(natively(model, *batched)[1], stock(*batched)[1])
    with pytest.raises(ValueError, match="expected query, key and value"):
        model(q[0], *batched[1:], need_weights=False)
    with pytest.raises(TypeError, match="value"):
        model(batched[0], batched[1], None, need_weights=False)
