import copy
import pickle

import pytest
import torch
from torch import nn

import headwise as hw
from headwise import masks
from tests.nn.by_hand import assert_close, layer_by_hand

CAUSAL = torch.ones(6, 6).tril().bool()
SETTINGS = {
    "rms": {"qk_norm": "rms", "rotary": hw.Rotary(), "gated": True, "num_kv_heads": 2, "value_head_dim": 3},
    "layer": {"qk_norm": "layer", "gated": True, "bias": False},
}


@pytest.fixture(params=SETTINGS)
def layer(request):
    layer = hw.MultiHeadAttention(32, 4, **SETTINGS[request.param]).eval()
    for parameter in (*layer.q_norm.parameters(), *layer.k_norm.parameters()):
        nn.init.uniform_(parameter, 0.5, 1.5)
    return layer


def test_they_follow_the_formula_with_their_gradients(layer):
    x, memory = torch.randn(2, 6, 32), torch.randn(2, 9, 32)
    output, weights, heads = layer_by_hand(layer, x, memory)
    with hw.record(layer) as maps:
        found = layer(x, memory)
    assert_close(found, output)
    assert_close(torch.stack(list(maps.values()), 1), weights)
    assert_close(layer.attention_weights(x, memory), weights)
    assert_close(layer.head_outputs(x, memory), heads)
    gradients = (torch.autograd.grad(y.sin().sum(), list(layer.parameters())) for y in (found, output))
    for ours, exact in zip(*gradients, strict=True):
        assert_close(ours, exact, 1e-4)


@torch.no_grad()
def test_they_hold_in_steps_on_jagged_texts_and_accelerated(layer):
    x, cache = torch.randn(2, 6, 32), hw.KVCache()
    expected = layer_by_hand(layer, x, visible=CAUSAL)[0]
    assert_close(torch.cat([layer(token, cache=cache) for token in x.split(1, 1)], 1), expected)
    texts = layer(torch.nested.nested_tensor([x[0], x[1, :4]], layout=torch.jagged), mask=masks.causal())
    assert_close(texts.values(), torch.cat([expected[0], expected[1, :4]]))
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(layer(x, mask=masks.causal(), cache=hw.KVCache()), expected, 0.05)
    assert_close(hw.accelerate(layer)(x, mask=masks.causal()), expected)


@pytest.mark.parametrize("doomed", [["0.1"], ["0.0", "0.1", "0.3"], ["0.0", "0.1", "0.2", "0.3"]])
def test_removing_heads_equals_gating_them(layer, doomed):
    x = torch.randn(2, 6, 32)
    with hw.gate_heads(layer, dict.fromkeys(doomed, 0.0)):
        expected = layer(x)
    hw.remove_heads(layer, doomed)
    assert len(layer.gate_proj.weight) == (4 - len(doomed)) * layer.value_head_dim
    assert_close(pickle.loads(pickle.dumps(layer))(x), expected)


@pytest.mark.slow
@pytest.mark.parametrize("shrink", [hw.prune, hw.compress])
def test_a_pruned_layer_still_follows_the_formula(layer, shrink):
    with torch.no_grad():
        layer.out_proj.weight[:, : 2 * layer.value_head_dim] = 0
    x, whole = torch.randn(2, 6, 32), copy.deepcopy(layer)
    shrink(layer, [torch.randn(8, 6, 32) for _ in range(8)], keep=0.5)
    assert [head.index for head in hw.list_heads(layer)] == [2, 3]
    assert_close(layer(x), layer_by_hand(whole, x)[0], 1e-2)


def test_a_pruned_layer_is_saved_and_loaded(layer, tmp_path):
    x, fresh = torch.randn(2, 6, 32), copy.deepcopy(layer)
    fresh.reset_parameters()
    hw.save(hw.remove_heads(layer, "0.1"), tmp_path / "layer")
    assert_close(hw.load(tmp_path / "layer", into=fresh)(x), layer(x))


def test_tracing_credits_the_head_that_carries_a_change(layer):
    with torch.no_grad():
        layer.out_proj.weight[:, layer.value_head_dim :] = 0
    clean, corrupt = torch.randn(2, 1, 6, 32)
    effects = hw.trace_heads(layer, clean, corrupt, metric=lambda output: output.sum((1, 2)))
    whole = (layer(clean) - layer(corrupt)).sum().item()
    assert list(effects.values()) == pytest.approx([whole, 0, 0, 0], abs=1e-4)


def test_they_add_parameters_only_when_asked_for():
    plain, full = hw.MultiHeadAttention(8, 2), hw.MultiHeadAttention(8, 2, qk_norm="rms", gated=True)
    added = {name: list(p.shape) for name, p in full.state_dict().items() if name not in plain.state_dict()}
    assert added == {"q_norm.weight": [4], "k_norm.weight": [4], "gate_proj.weight": [8, 8], "gate_proj.bias": [8]}
    with pytest.raises(ValueError, match='"rms", "layer" or None'):
        hw.MultiHeadAttention(8, 2, qk_norm=True)
    with pytest.raises(TypeError, match="True or False"):
        hw.MultiHeadAttention(8, 2, gated="sigmoid")


def test_a_norm_may_be_replaced_by_one_with_no_weight():
    layer, x = hw.MultiHeadAttention(8, 2, qk_norm="rms"), torch.randn(2, 3, 8)
    expected = layer_by_hand(layer, x)[0]
    layer.q_norm = nn.RMSNorm(4, 1e-6, elementwise_affine=False)
    assert_close(layer(x), expected)
