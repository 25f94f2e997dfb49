import copy
import pickle

import pytest
import torch

import headwise as hw
from headwise import masks
from tests.nn.by_hand import assert_close, layer_by_hand, rotated

LAYERS = {
    "plain": {},
    "grouped rotary": {"num_kv_heads": 2, "rotary": hw.Rotary()},
    "partial rotary": {"rotary": hw.Rotary(2, interleaved=True), "value_head_dim": 3},
    "alibi": {"alibi": [0.5, 0.25, 0.125, 0.0625], "softcap": 1.0},
    "additive": {"scoring": "additive", "num_kv_heads": 1},
}


def decode(layer, x, steps, cache, options=lambda start, end: {"mask": masks.causal()}):
    outputs, start = [], len(cache)
    for part in x.split(steps, -2):
        end = start + part.shape[-2]
        outputs.append(layer(part, cache=cache, **options(start, end)))
        start = end
    return torch.cat(outputs, -2)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("kind", LAYERS)
def test_steps_equal_one_pass_with_left_padding(kind, mode):
    layer, x = hw.MultiHeadAttention(16, 4, **LAYERS[kind]), torch.randn(3, 30, 16)
    starts = [0, 2, 7]
    keep = torch.arange(30) >= torch.tensor(starts)[:, None]
    positions = (keep.cumsum(1) - 1).clamp(min=0)

    def options(start, end):
        placed = {} if layer.rotary is None else {"positions": positions[:, start:end]}
        return {"mask": masks.causal() & masks.padding(keep[:, :end]), **placed}

    with mode():
        stepped = decode(layer, x, [5, 1, 1, 12, 0, *[1] * 11], hw.KVCache(), options)
    assert_close(stepped, layer(x, **options(0, 30)))
    for sample, start in enumerate(starts):
        causal = torch.ones(30 - start, 30 - start).tril().bool()
        assert_close(stepped[sample, start:], layer_by_hand(layer, x[None, sample, start:], visible=causal)[0][0])


@torch.no_grad()
@pytest.mark.parametrize(
    "mask",
    [masks.causal() & (masks.window(3) | masks.lengths(2)), masks.window(3) | (masks.causal() & masks.lengths(2))],
    ids=repr,
)
def test_unbatched_steps_with_a_window_and_leading_tokens(mask):
    layer, x = hw.MultiHeadAttention(8, 2, rotary=hw.Rotary()), torch.randn(12, 8)
    assert_close(decode(layer, x, 1, hw.KVCache(), lambda *_: {"mask": mask}), layer(x, mask=mask))


@pytest.mark.parametrize("frozen_keys", [False, True])
def test_gradients_flow_through_steps(frozen_keys):
    layer, x = hw.MultiHeadAttention(8, 2, rotary=hw.Rotary()), torch.randn(2, 6, 8)
    layer.k_proj.requires_grad_(not frozen_keys)
    learned = [p for p in layer.parameters() if p.requires_grad]
    cache = hw.KVCache()
    loss = decode(layer, x, 1, cache).square().sum()
    with torch.no_grad():
        layer(x[:, :0], cache=cache)
        layer(x, cache=cache)
    whole = torch.autograd.grad(layer(x, mask=masks.causal()).square().sum(), learned)
    for found, expected in zip(torch.autograd.grad(loss, learned), whole, strict=True):
        assert_close(found, expected)


def test_second_gradients_flow_through_steps_and_beams():
    layer, cache = hw.MultiHeadAttention(8, 2), hw.KVCache()
    x, beams = torch.randn(2, 22, 8, requires_grad=True), [1, 1, 0]
    early = decode(layer, x[:, :3], 1, cache)
    cache.reorder(beams)
    stepped = torch.cat([early[beams], decode(layer, x[beams, 3:], 1, cache)], 1)
    found = []
    for output in (stepped, layer_by_hand(layer, x[beams], visible=torch.ones(22, 22).tril().bool())[0]):
        (first,) = torch.autograd.grad(output.sin().sum(), x, create_graph=True)
        found.append(torch.stack([first, *torch.autograd.grad(first.square().sum(), x)]))
    assert_close(*found, 1e-4)


def test_a_cache_survives_changes_of_grad_mode():
    layer, x, cache = hw.MultiHeadAttention(8, 2), torch.randn(2, 8, 8), hw.KVCache()
    outputs = []
    modes = (torch.inference_mode, torch.no_grad, torch.enable_grad, torch.no_grad)
    for mode, part in zip(modes, x.split(2, 1), strict=True):
        with mode():
            outputs.append(decode(layer, part, 1, cache))
    assert_close(torch.cat(outputs, 1), layer(x, mask=masks.causal()))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_growth_is_amortised(mode):
    layer, cache, seen = hw.MultiHeadAttention(4, 1), hw.KVCache(), []
    for _ in range(300):
        with mode():
            layer(torch.ones(1, 1, 4), cache=cache)
        seen.append(cache.keys)
    assert len(cache) == 300
    assert len({keys.data_ptr() for keys in seen}) < 12


@torch.no_grad()
def test_reorder_follows_beams():
    layer, x, cache = hw.MultiHeadAttention(8, 2, rotary=hw.Rotary()), torch.randn(2, 3, 8), hw.KVCache()
    decode(layer, x, 1, cache)
    for beams in ([1, 1, 0, 0], torch.tensor([3, 0, 0])):
        cache.reorder(beams)
        x = torch.cat([x[beams], torch.randn(len(beams), 1, 8)], 1)
        assert_close(layer(x[:, -1:], cache=cache), layer(x)[:, -1:])
    for beams, error in (([3], ValueError), ([-1], ValueError), ([[0]], ValueError), ([0.0], TypeError)):
        with pytest.raises(error):
            cache.reorder(beams)


@torch.no_grad()
@pytest.mark.parametrize("fixed", [None, True])
def test_a_fixed_memory_is_projected_once(fixed):
    layer, x = hw.MultiHeadAttention(8, 2, key_dim=5, value_dim=3), torch.randn(2, 4, 8)
    key, value, mask = torch.randn(2, 6, 5), torch.randn(2, 6, 3), masks.lengths([6, 2])
    expected, cache, calls = layer(x, key, value, mask=mask), hw.KVCache(fixed=fixed), []
    layer.k_proj.register_forward_hook(lambda *_: calls.append(1))
    for step, memory in enumerate([(key, value), (key, value), (), (key.clone(), value.clone())]):
        assert_close(layer(x[:, step, None], *memory, mask=mask, cache=cache)[:, 0], expected[:, step])
    cache.reorder([1, 0])
    assert_close(
        layer(x.flip(0), key.flip(0), value.flip(0), mask=masks.lengths([2, 6]), cache=cache), expected.flip(0)
    )
    assert (len(calls), len(cache)) == (1, 6)
    for changed in ((key, value.flip(0)), (key.flip(0), value)):
        with pytest.raises(ValueError, match="fixed memory"):
            layer(x, *changed, cache=cache)
    cache.reset()
    assert_close(layer(x, key * 2, value, cache=cache), layer(x, key * 2, value))


@torch.no_grad()
@pytest.mark.parametrize("fixed", [None, True])
@pytest.mark.parametrize(
    ("settings", "mask"),
    [
        ({"rotary": hw.Rotary()}, None),
        ({"alibi": [0.5, 0.25]}, None),
        ({}, masks.lengths([6, 5]) & masks.window(1)),
        ({}, masks.documents([[0, 0, 1, 1, 2, 2]] * 2)),
    ],
)
def test_steps_over_a_fixed_memory_must_say_where_they_stand(settings, mask, fixed):
    layer, x, memory = hw.MultiHeadAttention(8, 2, **settings), torch.randn(2, 4, 8), torch.randn(2, 6, 8)
    cache = hw.KVCache(fixed=fixed)
    steps = [layer(x[:, step, None], memory, mask=mask, offset=step, cache=cache) for step in range(4)]
    assert_close(torch.cat(steps, 1), layer(x, memory, mask=mask, offset=0))
    with pytest.raises(ValueError, match="pass offset"):
        layer(x[:, :1], mask=mask, cache=cache)


@torch.no_grad()
def test_separate_keys_can_be_appended():
    layer, cache = hw.MultiHeadAttention(8, 2), hw.KVCache(fixed=False)
    q, k, v = torch.randn(3, 2, 5, 8)
    steps = [layer(q[:, t, None], k[:, t, None], v[:, t, None], cache=cache) for t in range(5)]
    assert_close(torch.cat(steps, 1), layer(q, k, v, mask=masks.causal()))


@torch.no_grad()
def test_equal_slices_count_as_self_attention():
    layer, x, cache = hw.MultiHeadAttention(8, 2), torch.randn(2, 5, 8), hw.KVCache()
    steps = [layer(x[:, t, None], x[:, t, None], x[:, t, None], cache=cache) for t in range(5)]
    assert_close(torch.cat(steps, 1), layer(x, mask=masks.causal()))


@torch.no_grad()
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_copies_go_their_own_way(duplicate):
    layer, x, other, cache = hw.MultiHeadAttention(8, 2), torch.randn(1, 5, 8), torch.randn(1, 1, 8), hw.KVCache()
    decode(layer, x[:, :3], 1, cache)
    fork = duplicate(cache)
    layer(x[:, 3:4], cache=cache)
    assert_close(layer(other, cache=fork), layer(torch.cat([x[:, :3], other], 1))[:, 3:])
    assert_close(layer(x[:, 4:], cache=cache), layer(x)[:, 4:])


@torch.no_grad()
def test_a_refused_call_leaves_the_cache_as_it_was():
    layer, x, cache = hw.MultiHeadAttention(8, 2), torch.randn(2, 4, 8), hw.KVCache()
    decode(layer, x[:, :3], 1, cache)
    with pytest.raises(ValueError, match="padding"):
        layer(x[:, :1], mask=masks.padding([[1], [1]]), cache=cache)
    with pytest.raises(ValueError, match="cannot extend"):
        layer(x[:1], cache=cache)
    for key, value in ((x[:, :3], x[:, :1]), (x[:, :1], x[:, :3])):
        with pytest.raises(ValueError, match="as many values as keys"):
            layer(x[:, :1], key, value, cache=cache)
    with pytest.raises(ValueError, match="a KVCache of its own"):
        hw.MultiHeadAttention(8, 2)(x, cache=cache)
    assert_close(layer(x[:, 3:], cache=cache), layer(x)[:, 3:])


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("dim", [None, 4])
@pytest.mark.parametrize("positions", [None, range(4, 7), [5, 0, 10**7], [[0, 1, 2], [0.5, 7, 8]]])
def test_rotary_matches_complex_multiplication(positions, dim, interleaved):
    rotary, x = hw.Rotary(dim, base=500, interleaved=interleaved), torch.randn(2, 3, 3, 10)
    assert_close(rotary(x, positions), rotated(x.double(), positions or range(3), rotary), 1e-6)
    assert rotary(x.bfloat16(), positions).dtype == torch.bfloat16


@pytest.mark.parametrize("length", [1, 70])
def test_rotary_settings_and_modes_do_not_mix(length):
    x, rotary = torch.randn(2, 3, length, 4), hw.Rotary()
    positions = torch.arange(length) + 1234
    with torch.inference_mode():
        rotary(x, positions)
    rotary(x.requires_grad_(), positions).sum().backward()
    for rotary in (hw.Rotary(), hw.Rotary(base=3), hw.Rotary(interleaved=True), hw.Rotary(2)):
        for placed in (positions, positions + 1, torch.stack([positions, 2 * positions])):
            expected = rotated(x.double(), placed, rotary)
            assert_close(rotary(x, placed), expected, 1e-6)
            assert_close(rotary(x.double(), placed), expected, 1e-11)
            assert_close(rotary(x[:, None], placed), expected[:, None], 1e-6)


@pytest.mark.slow
def test_rotary_follows_llama_and_gptj():
    from transformers.models.gptj import modeling_gptj as gptj
    from transformers.models.llama import modeling_llama as llama

    x, positions = torch.randn(1, 2, 9, 8), torch.arange(9)[None]
    cos, sin = llama.LlamaRotaryEmbedding(llama.LlamaConfig(hidden_size=16, num_attention_heads=2))(x, positions)
    assert_close(hw.Rotary()(x), llama.apply_rotary_pos_emb(x, x, cos, sin)[0])
    sin, cos = gptj.create_sinusoidal_positions(9, 8)[None].chunk(2, -1)
    assert_close(hw.Rotary(interleaved=True)(x), gptj.apply_rotary_pos_emb(x.transpose(1, 2), sin, cos).transpose(1, 2))


def test_only_relative_positions_matter():
    layer, x, memory = hw.MultiHeadAttention(8, 2, rotary=hw.Rotary()), torch.randn(2, 3, 8), torch.randn(2, 5, 8)
    assert_close(layer(x, positions=torch.arange(3) + 10**6), layer(x))
    assert (layer(x, positions=[0, 4, 8]) - layer(x)).abs().max() > 1e-3
    with pytest.raises(ValueError, match="place the queries with offset"):
        layer(x, memory, positions=[0, 1, 2])


def test_rotary_refuses_bad_input():
    with pytest.raises(ValueError, match="even"):
        hw.Rotary(3)
    with pytest.raises(ValueError, match="positive"):
        hw.Rotary(base=0)
    with pytest.raises(ValueError, match=r"\[3\] or \[2, 3\]; got \[3, 3\]"):
        hw.Rotary()(torch.ones(2, 1, 3, 4), torch.zeros(3, 3))
    with pytest.raises(TypeError, match="numbers"):
        hw.Rotary()(torch.ones(2, 1, 3, 4), [True] * 3)
