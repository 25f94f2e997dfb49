"""The drop-ins against torch's slow paths in float64, and the cases where torch's own answer is wrong."""

import inspect
import math
import random

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from headwise import compat
from tests.nn.by_hand import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:Support for mismatched", "ignore:The PyTorch API of nested")

MODES = [(True, torch.enable_grad), (False, torch.enable_grad), (False, torch.no_grad)]


def pair(*arguments, **options):
    """Our layer, and torch's in float64 with the same weights. In training torch's takes its slow path."""
    ours = compat.MultiheadAttention(*arguments, **options)
    for parameter in ours.parameters():
        nn.init.normal_(parameter, std=0.4)
    theirs = nn.MultiheadAttention(*arguments, **options)
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs.double()


def widened(tensor):
    return tensor.double() if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() else tensor


def in_some_form(rng, hidden, learned=True):
    form = rng.choice(("flags", "flags", "infinite", "bias", "learned") if learned else ("flags", "infinite"))
    if form == "flags":
        return hidden
    numbers = torch.zeros(hidden.shape) if form == "infinite" else torch.randn(hidden.shape)
    return numbers.masked_fill(hidden, -math.inf).requires_grad_(form == "learned")


def hidden_keys(*shape):
    """Key 0 stays visible, as torch gives NaN for a row with no key."""
    return (torch.rand(shape) < 0.4) & (torch.arange(shape[-1]) > 0)


def random_call(rng, layer):
    batch, queries = rng.choice((None, 1, 2, 3)), rng.choice((1, 2, 3, 19))
    sharing = rng.choice(("all", "memory", "query and key", "none")) if layer._qkv_same_embed_dim else "none"
    keys = queries if sharing in ("all", "query and key") else rng.choice((1, 2, 3, 26))

    def tokens(length, width):
        shape = (length,) if batch is None else (batch, length) if layer.batch_first else (length, batch)
        return torch.randn(*shape, width, requires_grad=True)

    call = {"query": tokens(queries, layer.embed_dim)}
    call["key"] = call["query"] if sharing in ("all", "query and key") else tokens(keys, layer.kdim)
    call["value"] = call["key"] if sharing in ("all", "memory") else tokens(keys, layer.vdim)
    call |= {"need_weights": rng.random() < 0.5, "average_attn_weights": rng.random() < 0.5}
    if rng.random() < 0.5:
        call["key_padding_mask"] = in_some_form(rng, hidden_keys(keys) if batch is None else hidden_keys(batch, keys))
    kind = rng.choice((None, "shared", "per head", "causal"))
    if kind == "causal":
        call["attn_mask"] = in_some_form(rng, torch.ones(queries, keys).triu(1).bool(), learned=False)
        call["is_causal"] = True
    elif kind is not None:
        per_head = ((batch or 1) * layer.num_heads,) if kind == "per head" else ()
        call["attn_mask"] = in_some_form(rng, hidden_keys(*per_head, queries, keys))
        call["is_causal"] = rng.random() < 0.2  # a wrong hint
    return call


def assert_same_gradients(found, expected, our_leaves, their_leaves):
    upstream = [torch.randn_like(result) for result in found]
    ours = torch.autograd.grad(found, our_leaves, upstream, materialize_grads=True)
    theirs = torch.autograd.grad(expected, their_leaves, [u.double() for u in upstream], materialize_grads=True)
    for our, their in zip(ours, theirs, strict=True):
        assert_close(our, their, 2e-4)


@pytest.mark.parametrize("seed", range(200))
def test_layer_matches_torch(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    heads = rng.choice((1, 2, 3))
    draws = {"bias": False, "add_bias_kv": True, "add_zero_attn": True, "kdim": 5, "vdim": 7, "batch_first": True}
    options = {name: value for name, value in draws.items() if rng.random() < (0.5 if name == "batch_first" else 0.25)}
    ours, theirs = pair(heads * rng.choice((1, 4)), heads, **options)
    call = random_call(rng, ours)
    their_call = {name: widened(value) for name, value in call.items()}
    trusts_the_hint = call.get("is_causal") and "key_padding_mask" not in call and not call["need_weights"]
    if trusts_the_hint and options.keys() & {"add_bias_kv", "add_zero_attn"}:  # here alone, torch hides the extra keys
        their_call |= {"is_causal": False, "attn_mask": torch.ones(call["attn_mask"].shape).triu(1).bool()}

    found, expected = ours(**call), theirs(**their_call)
    assert (found[1] is None) == (expected[1] is None)
    found, expected = ([result for result in results if result is not None] for results in (found, expected))
    with torch.no_grad():
        inferred = ours.eval()(**call)
    for our, again, their in zip(found, inferred, expected, strict=False):
        assert_close(our, their)
        assert_close(again, their)
    assert found[0].is_contiguous()
    leaves = [value for value in call.values() if isinstance(value, torch.Tensor) and value.requires_grad]
    assert_same_gradients(found, expected, [*leaves, *ours.parameters()], [*leaves, *theirs.parameters()])


@pytest.mark.parametrize("options", [{}, {"kdim": 3, "add_bias_kv": True}, {"bias": False, "dtype": torch.float64}])
def test_same_initial_weights_and_state_dict(options):
    layers = []
    for kind in (nn.MultiheadAttention, compat.MultiheadAttention):
        torch.manual_seed(3)
        layers.append(kind(8, 2, **options))
    torch.testing.assert_close(layers[0].state_dict(), layers[1].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("method", ["__init__", "forward"])
def test_same_signatures(method):
    ours, theirs = (
        [(p.name, p.default, p.kind) for p in inspect.signature(getattr(kind, method)).parameters.values()]
        for kind in (compat.MultiheadAttention, nn.MultiheadAttention)
    )
    assert ours == theirs


def test_returned_weights_are_those_that_torch_drops():
    ours, theirs = pair(8, 2, dropout=0.5)
    x, results = torch.randn(3, 2, 8), []
    for layer in (ours, theirs.float()):
        torch.manual_seed(1)
        results.append(layer(x, x, x, average_attn_weights=False))
    torch.testing.assert_close(*results)
    assert (results[0][1] == 0).any()


def test_dropout_without_weights_acts_in_training_alone():
    ours, _ = pair(8, 2, dropout=1.0)
    x = torch.randn(3, 8)
    assert_close(ours(x, x, x, need_weights=False)[0], ours.out_proj.bias.expand(3, 8))
    assert_close(ours.eval()(x, x, x, need_weights=False)[0], ours(x, x, x)[0])
    assert_close(ours(x, x, x)[1].sum(-1), torch.ones(3))


def test_a_sample_of_padding_alone_gives_zeros_and_finite_gradients():
    ours, theirs = pair(8, 2, batch_first=True)
    x, first = torch.randn(2, 3, 8), slice(0, 1)
    output, weights = ours(x, x, x, key_padding_mask=torch.tensor([[False] * 3, [True] * 3]))
    assert not weights[1].any()
    assert_close(output[1], ours.out_proj.bias.expand(3, 8))
    expected = theirs(*[x[first].double()] * 3)[0]
    assert_same_gradients([output[first]], [expected], list(ours.parameters()), list(theirs.parameters()))


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize(("training", "mode"), MODES)
def test_a_blocked_row_is_the_same_in_every_mode(training, mode, need_weights):
    ours, _ = pair(8, 2, batch_first=True)
    x, blocked = torch.randn(1, 3, 8), torch.tensor([[False] * 3, [True] * 3, [False] * 3])
    with mode():
        output = ours.train(training)(x, x, x, attn_mask=blocked, need_weights=need_weights)[0]
    assert_close(output[0, 1], ours.out_proj.bias)
    assert_close(output[0, ::2], ours(x, x, x)[0][0, ::2])


@pytest.mark.parametrize("options", [{}, {"add_bias_kv": True, "add_zero_attn": True}])
@pytest.mark.parametrize("padding", [None, torch.tensor([[False, False, True, False]])])
@pytest.mark.parametrize("queries", [1, 4])
@pytest.mark.parametrize(("training", "mode"), MODES)
def test_is_causal_needs_no_mask_and_aligns_top_left(training, mode, queries, padding, options):
    ours, theirs = pair(8, 2, batch_first=True, **options)
    memory = torch.randn(1, 4, 8)
    inputs = memory if queries == 4 else memory[:, :queries], memory, memory
    expected = theirs(*map(widened, inputs), padding, attn_mask=torch.ones(queries, 4).triu(1).bool())
    with mode():
        found = ours.train(training)(*inputs, padding, is_causal=True)
        assert_close(ours(*inputs, padding, is_causal=True, need_weights=False)[0], expected[0])
    assert_close(found[0], expected[0])
    assert_close(found[1], expected[1])


def test_a_float_padding_mask_is_a_bias():
    ours, theirs = pair(8, 2)
    x, padding = torch.randn(3, 8), torch.tensor([0.0, 0.0, 1.0])
    weights = ours(x, x, x, padding)[1]
    assert_close(weights, theirs(*map(widened, (x, x, x, padding)))[1])
    assert (weights[:, 2] > ours(x, x, x)[1][:, 2]).all()


@pytest.mark.parametrize("need_weights", [False, True])
def test_padding_may_hold_nan(need_weights):
    ours, _ = pair(8, 2)
    x, memory = torch.randn(3, 8), torch.cat([torch.randn(2, 8), torch.full((1, 8), math.nan)])
    for padding in (torch.tensor([False, False, True]), torch.tensor([0, 0, -math.inf])):
        assert_close(ours(x, memory, memory, padding, need_weights)[0], ours(x, memory[:2], memory[:2])[0])


@torch.no_grad()
def test_nested_input_matches_torch():
    ours, theirs = pair(8, 2, batch_first=True)
    x = torch.nested.nested_tensor([torch.randn(length, 8) for length in (2, 5, 1)])
    found, expected = ours(x, x, x), theirs.float().eval()(x, x, x)
    assert_close(found[0].to_padded_tensor(9.0), expected[0].to_padded_tensor(9.0))
    assert_close(found[1], expected[1])


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"query": torch.ones(3, 2, 7)}, ValueError, "last axis of 8"),
        ({"query": torch.ones(3, 1, 8)}, ValueError, "one batch size"),
        ({"query": torch.ones(3, 8)}, ValueError, r"\[length, batch, width\]"),
        ({"value": torch.ones(4, 2, 8)}, ValueError, "as many values as keys"),
        ({"key": torch.ones(3, 2, 8).double()}, TypeError, "key in the layer's dtype"),
        ({"key_padding_mask": torch.ones(3, 2).bool()}, ValueError, r"\[2, 3\]; got \[3, 2\]"),
        ({"key_padding_mask": torch.ones(2, 3).long()}, TypeError, "boolean or floating-point"),
        ({"attn_mask": torch.ones(2, 3, 3).bool()}, ValueError, r"\[3, 3\] or \[4, 3, 3\]"),
    ],
)
def test_bad_calls(arguments, error, words):
    with pytest.raises(error, match=words):
        compat.MultiheadAttention(8, 2)(**dict.fromkeys(("query", "key", "value"), torch.ones(3, 2, 8)) | arguments)


@pytest.mark.parametrize("seed", range(120))
def test_function_matches_torch(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    leading, queries, keys = (
        rng.choice(((), (4,), (2, 4), (2, 4), (3, 2, 4))),
        rng.choice((1, 4, 9)),
        rng.choice((1, 4, 18)),
    )
    options = {"scale": rng.choice((None, 0.3)), "enable_gqa": bool(leading) and rng.random() < 0.4}

    def broadcasting(shape, least_rank=0):
        shape = [size if rng.random() < 0.8 else 1 for size in shape]
        return shape[rng.randint(0, len(shape) - least_rank) :] if rng.random() < 0.3 else shape

    if options["enable_gqa"]:
        axes = [[*broadcasting(leading[:-1]), heads] for heads in (4, rng.choice((1, 2, 4)), rng.choice((1, 2, 2)))]
    else:
        axes = [broadcasting(leading) for _ in range(3)]
    tails = (queries, 6), (keys, 6), (keys, rng.choice((6, 3)))
    inputs = [torch.randn(*axis, *tail, requires_grad=True) for axis, tail in zip(axes, tails, strict=True)]
    if rng.random() < 0.6:
        hidden = torch.rand(broadcasting([*axes[0], queries, keys])) < 0.3
        mask = in_some_form(rng, hidden)
        inputs.append(~mask if mask.dtype == torch.bool else mask)
    else:
        options["is_causal"] = rng.random() < 0.6

    found = compat.scaled_dot_product_attention(*inputs, **options)
    with sdpa_kernel(SDPBackend.MATH):
        expected = nn.functional.scaled_dot_product_attention(*map(widened, inputs), **options)
    assert_close(found, expected)
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    assert_same_gradients([found], [expected], leaves, leaves)


def test_function_applies_a_mask_with_is_causal_and_dropout():
    q, k, v = torch.randn(3, 2, 5, 4)
    allowed = ~hidden_keys(5, 5)
    expected = nn.functional.scaled_dot_product_attention(q, k, v, allowed.tril())
    assert_close(compat.scaled_dot_product_attention(q, k, v, allowed, is_causal=True), expected)
    assert not compat.scaled_dot_product_attention(q, k, v, dropout_p=1.0).any()


@pytest.mark.slow
def test_function_takes_causal_bias_objects():
    from torch.nn.attention.bias import causal_lower_right, causal_upper_left

    q, k, v = torch.randn(1, 2, 2, 4), *torch.randn(2, 1, 2, 5, 4)
    for bias in (causal_lower_right(2, 5), causal_upper_left(2, 5)):
        expected = nn.functional.scaled_dot_product_attention(q, k, v, bias)
        assert_close(compat.scaled_dot_product_attention(q, k, v, bias), expected)


def test_function_groups_heads_only_when_asked():
    q, k = torch.ones(1, 4, 3, 2), torch.ones(1, 2, 3, 2)
    with pytest.raises(ValueError, match="enable_gqa"):
        compat.scaled_dot_product_attention(q, k, k)
    with pytest.raises(ValueError, match="divide"):
        compat.scaled_dot_product_attention(k, q, q, enable_gqa=True)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_function_names_a_mask_that_does_not_fit(dtype):
    q = torch.ones(2, 2, 5, 4)
    with pytest.raises(ValueError, match=r"expected attn_mask of shape .* \[2, 2, 5, 5\]"):
        compat.scaled_dot_product_attention(q, q, q, torch.ones(3, 5, 5, dtype=dtype))


def test_function_takes_what_torch_does_as_numbers():
    q, numbers = torch.randn(2, 2, 3, 4), {"scale": torch.tensor(0.3), "dropout_p": torch.tensor(0.0)}
    expected = torch.nn.functional.scaled_dot_product_attention(q, q, q, **numbers)
    assert_close(compat.scaled_dot_product_attention(q, q, q, **numbers), expected)
    whole = {"scale": 2, "dropout_p": False}  # as from `training and rate`
    expected = torch.nn.functional.scaled_dot_product_attention(q, q, q, **whole)
    assert_close(compat.scaled_dot_product_attention(q, q, q, **whole), expected)
    with pytest.raises(TypeError, match="scale must be a number"):  # its gradient would be lost
        compat.scaled_dot_product_attention(q, q, q, scale=torch.tensor(0.3, requires_grad=True))
