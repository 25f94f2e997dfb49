"""Jagged nested tensors, against the float64 formula for one text at a time."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import headwise as hw
from headwise import compat, masks
from tests import formula
from tests.nn.by_hand import assert_close, layer_by_hand

QUERIES, KEYS = (3, 5, 0, 70, 2), (4, 5, 2, 61, 0)


def texts_of(lengths, *shape):
    return [torch.randn(length, *shape, requires_grad=True) for length in lengths]


def nested(texts):
    return torch.nested.as_nested_tensor(texts, layout=torch.jagged)


def as_heads(texts):
    return nested(texts).transpose(1, 2)


def alone(text):
    return text.double().transpose(0, 1)[None]


def causal_pairs(queries, keys, offset=None):
    return torch.ones(queries, keys).tril(keys - queries if offset is None else offset).bool()


def assert_same_with_gradients(found, expected, inputs):
    found = found.unbind()
    for ours, exact in zip(found, expected, strict=True):
        assert_close(ours, exact)
    gradients = (torch.autograd.grad(sum(text.sin().sum() for text in texts), inputs) for texts in (found, expected))
    for ours, exact in zip(*gradients, strict=True):
        assert_close(ours, exact, 1e-4)


@pytest.mark.parametrize("backend", ["cpu", "sdpa", "reference"])
@pytest.mark.parametrize("offset", [None, 0])
def test_attention(backend, offset):
    q, k, v = texts_of(QUERIES, 4, 8), texts_of(KEYS, 2, 8), texts_of(KEYS, 2, 6)
    options = {"offset": offset, "alibi": torch.rand(4), "sink_logits": torch.randn(4, requires_grad=True)}
    with hw.use_backend(backend):
        found = hw.attention(as_heads(q), as_heads(k), as_heads(v), masks.causal(), **options)
    expected = [
        formula.attention_of(*map(alone, text), causal_pairs(len(text[0]), len(text[1]), offset), **options)[0]
        for text in zip(q, k, v, strict=True)
    ]
    assert_same_with_gradients(found, expected, [*q, *k, *v, options["sink_logits"]])


@torch.no_grad()
def test_a_text_has_the_bits_that_it_has_alone_and_costs_no_more():
    texts = texts_of((3, 5, 100), 2, 16)
    x = as_heads(texts)
    for found, text in zip((x + hw.attention(x, x, x)).unbind(), texts, strict=True):
        heads = text.transpose(0, 1)
        assert torch.equal(found, heads + hw.attention(heads, heads, heads))
    with FlopCounterMode(display=False) as counter:
        hw.attention(x, x, x)
    assert counter.get_total_flops() == 4 * 2 * 16 * (3**2 + 5**2 + 100**2)
    assert hw.explain(x, x, x).backend == "cpu"


def test_dense_queries_pool_jagged_keys():
    q, k, w = torch.randn(2, 2, 1, 8, requires_grad=True), texts_of((3, 5), 2, 8), torch.randn(2, 8)
    found = hw.additive_attention(q, as_heads(k), as_heads(k), w)
    expected = [formula.attention_of(q[[i]].double(), alone(k[i]), alone(k[i]), w=w.double())[0] for i in range(2)]
    assert not found.is_nested
    assert_same_with_gradients(found, expected, [q, *k])


def test_weights_and_statistics_come_padded():
    q, k = texts_of((3, 5), 2, 8), texts_of((6, 2), 2, 8)
    expected = torch.zeros(2, 2, 5, 6)
    expected[0, :, :3] = formula.weights_of(alone(q[0]), alone(k[0]), causal_pairs(3, 6))
    expected[1, :, :, :2] = formula.weights_of(alone(q[1]), alone(k[1]), causal_pairs(5, 2))
    assert_close(hw.attention_weights(as_heads(q), as_heads(k), masks.causal()), expected)
    assert_close(hw.attention_stats(as_heads(q), as_heads(k), masks.causal()).key_totals, expected.sum(2))


@pytest.mark.parametrize(
    "options", [{}, {"num_kv_heads": 1, "rotary": hw.Rotary(), "alibi": [0.5, 0.25]}, {"scoring": "additive"}]
)
def test_the_layer(options):
    layer, lengths = hw.MultiHeadAttention(8, 2, key_dim=6, **options), ((3, 5, 1), (4, 2, 30))
    x, memory = texts_of(lengths[0], 8), texts_of(lengths[1], 6)
    with hw.record(layer) as maps:
        found = layer(nested(x), nested(memory), mask=masks.causal())
    weights = layer.attention_weights(nested(x), nested(memory), mask=masks.causal())
    expected = []
    for i, (queries, keys) in enumerate(zip(*lengths, strict=True)):
        output, exact, _ = layer_by_hand(layer, x[i][None], memory[i][None], visible=causal_pairs(queries, keys))
        assert_close(weights[i, :, :queries, :keys], exact[0])
        expected.append(output[0])
    assert_close(torch.stack(list(maps.values()), 1), weights)
    assert_same_with_gradients(found, expected, [*x, *memory, *layer.parameters()])


def test_rows_between_texts_are_never_read():
    layer, padded = hw.MultiHeadAttention(8, 2), torch.randn(2, 6, 8)
    padded[0, 4:] = padded[:, 0] = torch.nan
    x = torch.nested.narrow(padded, 1, torch.tensor([1, 1]), torch.tensor([3, 5]), layout=torch.jagged)
    expected = [text + layer_by_hand(layer, text[None])[0][0] for text in x.unbind()]
    assert_same_with_gradients(x + layer(x), expected, list(layer.parameters()))


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("kdim", [None, 6])
def test_the_drop_in_layer(need_weights, kdim):
    ours = compat.MultiheadAttention(8, 2, kdim=kdim, vdim=kdim, batch_first=True)
    theirs = nn.MultiheadAttention(8, 2, kdim=kdim, vdim=kdim, dtype=torch.float64)
    theirs.load_state_dict(ours.state_dict())
    x, memory = texts_of((3, 5), 8), texts_of((4, 2), kdim or 8)
    with hw.record(ours) as maps:
        found, weights = ours(nested(x), nested(memory), nested(memory), need_weights=need_weights, is_causal=True)
    expected, padded = [], torch.zeros(2, 5, 4)
    for i, (q, k) in enumerate(zip(x, memory, strict=True)):
        future = ~causal_pairs(len(q), len(k), 0)
        output, padded[i, : len(q), : len(k)] = theirs(q.double(), k.double(), k.double(), attn_mask=future)
        expected.append(output)
    assert_same_with_gradients(found, expected, [*x, *memory])
    assert_close(torch.stack(list(maps.values())).mean(0), padded)
    assert (weights is not None) == need_weights
    if need_weights:
        assert_close(weights, padded)


def test_the_drop_in_function():
    q, k = texts_of((3, 5), 4, 8), texts_of((4, 2), 2, 8)
    found = compat.scaled_dot_product_attention(as_heads(q), as_heads(k), as_heads(k), is_causal=True, enable_gqa=True)
    expected = [
        formula.attention_of(alone(a), alone(b), alone(b), causal_pairs(len(a), len(b), 0))[0]
        for a, b in zip(q, k, strict=True)
    ]
    assert_same_with_gradients(found, expected, [*q, *k])


def test_a_patched_encoder_layer():
    theirs = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    x = texts_of((3, 5), 8)
    found = hw.patch(copy.deepcopy(theirs))(nested(x))
    assert_same_with_gradients(found, [theirs.double()(text.double()) for text in x], x)


@pytest.mark.slow
def test_a_compiled_layer():
    layer = hw.MultiHeadAttention(8, 2)
    compiled = torch.compile(layer, backend="aot_eager")
    for lengths in ((3, 5), (4, 1, 7)):
        x = texts_of(lengths, 8)
        assert_same_with_gradients(compiled(nested(x)), [layer_by_hand(layer, text[None])[0][0] for text in x], x)


def placed(offsets, lengths):
    parts = torch.ones(6, 2, 8), torch.tensor(offsets), torch.tensor(lengths)
    return torch.nested.nested_tensor_from_jagged(*parts).transpose(1, 2)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda: {"mask": masks.causal() & masks.lengths([1, 2])}, ValueError, "a mask may hold causal, window"),
        (lambda: {"score_bias": torch.ones(5, 5)}, ValueError, "score_bias cannot go with jagged"),
        (lambda: {"offset": [0, 1]}, TypeError, "offset must be an int"),
        (lambda: {"v": as_heads(texts_of((3, 4), 2, 8))}, ValueError, "as many values as keys in text 1; got 4 and 5"),
        (lambda: {"q": as_heads(texts_of((3,), 2, 8))}, ValueError, r"same number of texts.*\[1, 2, 2\]"),
        (lambda: {"q": nested(texts_of((3, 5), 2, 8))}, ValueError, r"q of shape \[B, H, length, D\]"),
        (lambda: {"k": None}, TypeError, "k must be a jagged or a dense"),
        (lambda: {"q": placed([0, 2, 6], [3, 4])}, ValueError, "must not overlap"),
        (lambda: {"k": placed([0, 3, 6], [3, 5])}, ValueError, "within a jagged tensor's 6 rows"),
    ],
)
def test_refusals(change, error, words):
    x = as_heads(texts_of((3, 5), 2, 8))
    with pytest.raises(error, match=words):
        hw.attention(**{"q": x, "k": x, "v": x} | change())
