import math
import random

import pytest
import torch
from torch import nn

import headwise as hw
from headwise import masks
from headwise.backends import reference
from tests import cases, formula
from tests.nn.by_hand import assert_close, layer_by_hand


def random_layer(rng):
    kv_heads, group = rng.choice((1, 2)), rng.choice((1, 2, 3))
    heads = kv_heads * group
    draws = {name: rng.choice((3, 7, 12)) for name in ("query_dim", "key_dim", "value_dim", "value_head_dim")}
    draws |= {"head_dim": rng.choice((4, 10)), "num_kv_heads": kv_heads, "bias": False}
    draws["rotary"] = hw.Rotary(rng.choice((None, 2)), base=rng.choice((50, 1e4)), interleaved=rng.random() < 0.5)
    if rng.random() < 0.25:
        draws["scoring"] = "additive"
    else:
        draws |= {"scale": 0.7, "softcap": 0.5, "alibi": torch.rand(heads)}
    return hw.MultiHeadAttention(4 * heads, heads, **{name: v for name, v in draws.items() if rng.random() < 0.5})


@pytest.mark.parametrize("seed", range(60))
def test_layer_and_its_gradients_match_the_formula(seed):
    rng = random.Random(seed)
    layer = random_layer(rng)
    batch, queries, keys = rng.choice((1, 2, 3)), rng.choice((1, 3, 9)), rng.choice((1, 3, 17))
    inputs = [torch.randn(batch, queries, layer.query_dim)]
    if layer.value_dim != layer.key_dim or layer.key_dim != layer.query_dim or rng.random() < 0.4:
        inputs.append(torch.randn(batch, keys, layer.key_dim))
        if layer.value_dim != layer.key_dim or rng.random() < 0.5:
            inputs.append(torch.randn(batch, keys, layer.value_dim))
    keys = inputs[-1].shape[1]
    options = {"offset": rng.choice((None, 0, torch.randint(keys, (batch,))))}
    if layer.scoring == "dot" and rng.random() < 0.3:
        options["score_bias"] = torch.randn(queries, keys)
    position = formula.positions(inputs[0], inputs[-1], options["offset"]).expand(batch, 1, queries, 1)
    mask, visible = cases.random_mask(rng, layer.num_heads, keys, position, rng.choice((0, 1)))

    output, weights, heads = layer_by_hand(layer, *inputs, visible=visible, **options)
    found = layer(*inputs, mask=mask, **options)
    assert_close(found, output)
    assert_close(layer.attention_weights(*inputs[:2], mask=mask, **options), weights)
    assert_close(layer.head_outputs(*inputs, mask=mask, **options), heads)
    upstream, parameters = torch.randn_like(found), list(layer.parameters())
    exact = torch.autograd.grad(output, parameters, upstream.double())
    for ours, theirs in zip(torch.autograd.grad(found, parameters, upstream), exact, strict=True):
        assert_close(ours, theirs, 1e-4)


def test_default_widths_chain():
    layer = hw.MultiHeadAttention(8, 2, query_dim=6, head_dim=3, num_kv_heads=1, bias=False, scoring="additive")
    assert {name: list(p.shape) for name, p in layer.state_dict().items()} == {
        "score_weight": [2, 3],
        "q_proj.weight": [6, 6],
        "k_proj.weight": [3, 6],
        "v_proj.weight": [3, 6],
        "out_proj.weight": [8, 6],
    }
    assert hw.MultiHeadAttention(8, 2, key_dim=5).v_proj.in_features == 5


def test_later_tokens_never_leak_through_a_causal_mask():
    """Merging heads without transposing them first mixes tokens."""
    layer, x = hw.MultiHeadAttention(8, 2), torch.randn(1, 6, 8)
    influence = torch.autograd.functional.jacobian(lambda x: layer(x, mask=masks.causal()), x).abs().sum((0, 2, 3, 5))
    assert torch.equal(influence > 0, torch.ones(6, 6).tril().bool())


def test_heads_attend_over_tokens():
    """Splitting heads without a transpose has heads attend to each other, even where the shapes agree."""
    layer, x, order = hw.MultiHeadAttention(8, 4), torch.randn(1, 4, 8), [2, 0, 3, 1]
    assert_close(layer(x[:, order]), layer(x)[:, order])
    assert_close(layer.attention_weights(x[:, order]), layer.attention_weights(x)[:, :, order][..., order])
    assert_close(layer(x), layer_by_hand(layer, x)[0])


def test_every_head_counts_at_any_batch_size_and_length():
    layer = hw.MultiHeadAttention(8, 4)
    for batch, length in ((1, 2), (5, 3), (2, 70)):
        x = torch.randn(batch, length, 8)
        assert_close(layer(x), layer_by_hand(layer, x)[0])
    layer(x).square().sum().backward()
    for projection in (layer.q_proj, layer.k_proj, layer.v_proj):
        assert (projection.weight.grad.reshape(4, -1).abs().sum(1) > 1e-4).all()


@pytest.mark.parametrize("rotary", [None, hw.Rotary()])
def test_no_batch_axis_or_several(rotary):
    layer, x = hw.MultiHeadAttention(8, 2, rotary=rotary), torch.randn(2, 3, 5, 8)
    counts, offsets = [2, 5], [1, 0]
    together = layer(x, mask=masks.lengths(counts) & masks.causal(), offset=offsets)
    for sample in range(2):
        alone = layer(x[sample, 1], mask=masks.lengths(counts[sample]) & masks.causal(), offset=[offsets[sample]])
        assert_close(together[sample, 1], alone)
    assert layer.attention_weights(x[0, 0]).shape == (2, 5, 5)


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_axes(shape):
    batch, queries, keys = shape
    layer = hw.MultiHeadAttention(8, 2, rotary=hw.Rotary())
    output = layer(torch.randn(batch, queries, 8), torch.randn(batch, keys, 8))
    assert torch.equal(output, layer.out_proj.bias.expand(batch, queries, 8))


def test_a_sample_of_padding_alone_gives_zeros_and_finite_gradients():
    layer, x, mask = hw.MultiHeadAttention(8, 2), torch.randn(2, 3, 8), masks.lengths([3, 0])
    assert not layer.attention_weights(x, mask=mask)[1].any()
    assert not layer.head_outputs(x, mask=mask)[1].any()
    together = torch.autograd.grad(layer(x, mask=mask)[0].sum(), list(layer.parameters()))
    alone = torch.autograd.grad(layer(x[0]).sum(), list(layer.parameters()))
    for found, expected in zip(together, alone, strict=True):
        assert_close(found, expected)


def test_padded_memory_may_hold_nan():
    layer, x, memory = hw.MultiHeadAttention(8, 2), torch.randn(1, 3, 8), torch.randn(1, 4, 8)
    memory[:, 2:] = math.nan
    assert_close(layer(x, memory, mask=masks.lengths([2])), layer(x, memory[:, :2]))


def test_one_causal_query_sees_all_keys():
    weights = hw.MultiHeadAttention(8, 2).attention_weights(torch.randn(1, 8), torch.randn(4, 8), mask=masks.causal())
    assert (weights > 0).all()


def test_heads_need_not_divide_the_width():
    assert hw.MultiHeadAttention(8, 3, head_dim=4)(torch.randn(3, 8)).shape == (3, 8)
    with pytest.raises(ValueError, match="pass head_dim"):
        hw.MultiHeadAttention(8, 3)


def test_dropout_acts_in_training_alone_and_spares_reported_weights():
    layer, x = hw.MultiHeadAttention(8, 2, dropout=0.5), torch.randn(1, 3, 8)
    assert_close(layer.attention_weights(x).sum(-1), torch.ones(1, 2, 3))
    expected = layer_by_hand(layer, x)[0]
    draws = layer(x.expand(4000, 3, 8))
    assert draws.std(0).min() > 0.01
    assert_close(draws.mean(0, keepdim=True), expected, 0.03)
    assert_close(layer.eval()(x), expected)


def test_output_dropout():
    layer, x = hw.MultiHeadAttention(8, 2, output_dropout=0.25), torch.randn(50, 10, 8)
    dropped, whole = layer(x), layer.eval()(x)
    assert (dropped == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert_close(dropped, whole * (dropped != 0) / 0.75)


def test_part_of_the_weights():
    layer, x = hw.MultiHeadAttention(8, 4), torch.randn(2, 5, 8)
    assert_close(layer.attention_weights(x, heads=[3, 1], rows=-1), layer.attention_weights(x)[:, [3, 1], -1:])


def test_additive_weights_made_a_few_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(reference, "_ELEMENTS_AT_ONCE", 250)
    layer, x = hw.MultiHeadAttention(8, 2, scoring="additive"), torch.randn(2, 7, 8)
    assert_close(layer.attention_weights(x), layer_by_hand(layer, x)[1])


def test_alibi_slopes_are_learned_only_as_a_parameter():
    assert "alibi" not in hw.MultiHeadAttention(8, 2, alibi=torch.tensor([0.5, 0.25])).state_dict()
    layer = hw.MultiHeadAttention(8, 2, alibi=nn.Parameter(torch.tensor([0.5, 0.25])))
    x = torch.randn(1, 5, 8)
    layer(x).sum().backward()
    expected = torch.autograd.grad(layer_by_hand(layer, x)[0].sum(), layer.alibi)[0]
    assert_close(dict(layer.named_parameters())["alibi"].grad, expected)


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"kdim": 5, "vdim": 3}, {"dtype": torch.float64}])
def test_from_torch(options):
    source = nn.MultiheadAttention(8, 2, dropout=0.1, batch_first=True, **options).eval()
    for parameter in source.parameters():
        nn.init.normal_(parameter, std=0.4)
    source.out_proj.requires_grad_(False)
    random_state = torch.get_rng_state()
    with torch.no_grad():
        layer = hw.MultiHeadAttention.from_torch(source)
    assert torch.equal(torch.get_rng_state(), random_state)
    inputs = [torch.randn(2, 3, width, dtype=options.get("dtype")) for width in (8, source.kdim, source.vdim)]
    expected, weights = source(*inputs, average_attn_weights=False)
    assert (layer.training, layer.dropout) == (False, 0.1)
    assert (layer.k_proj.weight.requires_grad, layer.out_proj.weight.requires_grad) == (True, False)
    for parameter in source.parameters():
        nn.init.zeros_(parameter)
    assert_close(layer(*inputs), expected)
    assert_close(layer.attention_weights(*inputs[:2]), weights)


@pytest.mark.parametrize("option", ["add_bias_kv", "add_zero_attn"])
def test_from_torch_refuses_what_it_would_lose(option):
    with pytest.raises(ValueError, match="compat"):
        hw.MultiHeadAttention.from_torch(nn.MultiheadAttention(8, 2, **{option: True}))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"num_heads": 0}, ValueError, "num_heads must be at least 1"),
        ({"num_heads": 2.0}, TypeError, "num_heads must be an int"),
        ({"num_kv_heads": 3}, ValueError, "multiple of num_kv_heads"),
        ({"dropout": 1.5}, ValueError, "probability"),
        ({"softcap": 0}, ValueError, "positive"),
        ({"scoring": "cosine"}, ValueError, "additive"),
        ({"scoring": "additive", "scale": 1.0}, ValueError, 'scoring="dot"'),
        ({"alibi": True}, TypeError, "a slope for each head"),
        ({"alibi": [1.0]}, ValueError, "expected 2 alibi slopes"),
        ({"rotary": True}, TypeError, "Rotary"),
        ({"rotary": hw.Rotary(6)}, ValueError, "at most the head size, 4"),
    ],
)
def test_bad_settings(options, error, words):
    with pytest.raises(error, match=words):
        hw.MultiHeadAttention(**{"dim": 8, "num_heads": 2, **options})


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"query": torch.ones(2, 3, 7)}, ValueError, r"last axis of 8; got \[2, 3, 7\]"),
        ({"query": torch.ones(8)}, ValueError, "length axis"),
        ({"query": [[1.0] * 8]}, TypeError, "torch.Tensor"),
        ({"key": torch.ones(2, 3, 8, dtype=torch.float64)}, TypeError, "key in the layer's dtype"),
        ({"key": torch.ones(2, 3, 8, device="meta")}, ValueError, "device"),
        ({"key": torch.ones(3, 3, 8)}, ValueError, "batch"),
        ({"key": torch.ones(3, 8)}, ValueError, r"same batch axes.*got \[2, 3, 8\], \[3, 8\]"),
        ({"key": masks.causal()}, TypeError, "as mask="),
        ({"value": torch.ones(2, 4, 8)}, ValueError, "as many values as keys"),
        ({"mask": torch.ones(3, 3, dtype=torch.bool)}, TypeError, "masks.allow"),
        ({"positions": [0, 1, 2]}, ValueError, "has none"),
        ({"cache": {}}, TypeError, "KVCache"),
    ],
)
def test_bad_calls(arguments, error, words):
    with pytest.raises(error, match=words):
        hw.MultiHeadAttention(8, 2)(**{"query": torch.ones(2, 3, 8), **arguments})


def test_additive_scoring_refuses_a_score_bias():
    with pytest.raises(ValueError, match="score_bias"):
        hw.MultiHeadAttention(8, 2, scoring="additive")(torch.ones(3, 8), score_bias=torch.ones(3, 3))


@pytest.mark.parametrize("kind", [masks.allow, masks.block])
def test_zeros_and_ones_are_not_sent_to_score_bias(kind):
    seen = torch.ones(3, 3).tril()
    for flags in (seen, seen.long(), seen.numpy(), seen.tolist(), seen.to("meta")):
        with pytest.raises(TypeError, match=r"\.bool\(\)") as caught:
            kind(flags)
        assert "score_bias" not in str(caught.value)
    with pytest.raises(TypeError, match="as score_bias"):
        kind(seen.log())


@torch.no_grad()
@pytest.mark.parametrize("seed", range(20))
def test_self_attention_in_inference_matches_the_formula(seed):
    rng = random.Random(seed)
    draws = {"num_kv_heads": 2, "value_head_dim": 5, "bias": False, "scale": 0.7, "softcap": 0.5, "gated": True}
    draws |= {"alibi": [0.5, 0.2, 0.1, 0.0], "dropout": 0.5}
    layer = hw.MultiHeadAttention(12, 4, **{name: v for name, v in draws.items() if rng.random() < 0.3}).eval()
    x = torch.randn(rng.choice((1, 7)), rng.choice((0, 1, 3)), 12).transpose(0, 1)
    visible = torch.ones(x.shape[1], x.shape[1]).tril().bool()
    assert_close(layer(x, mask=masks.causal()), layer_by_hand(layer, x, visible=visible)[0])
    for wrong, message in ((x[..., :5], "last axis of 12"), (torch.ones(1, 2, 12).double(), "layer's dtype")):
        with pytest.raises((ValueError, TypeError), match=message):
            layer(wrong)


@torch.no_grad()
@pytest.mark.parametrize("route", ["hook", "global hook", "forward", "class"])
def test_a_changed_projection_is_called_in_inference(route, monkeypatch, request):
    layer, x = hw.MultiHeadAttention(8, 2).eval(), torch.randn(1, 3, 8)

    def silence(module, _, output):
        return output * (module is not layer.v_proj)

    if route == "forward":
        layer.v_proj.forward = torch.zeros_like
    elif route == "class":
        monkeypatch.setattr(nn.Linear, "forward", lambda own, x: silence(own, x, x @ own.weight.T + own.bias))
    else:
        add = layer.v_proj.register_forward_hook if route == "hook" else nn.modules.module.register_module_forward_hook
        request.addfinalizer(add(silence).remove)
    assert_close(layer(x), layer.out_proj.bias.expand(1, 3, 8))
