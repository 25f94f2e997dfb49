"""Windows, `crop` and `keep`, and caches in exported programs."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import headwise as hw
from headwise import masks
from tests.nn.by_hand import assert_close, layer_by_hand

pytestmark = pytest.mark.usefixtures("without_gradients")
CAUSAL = masks.causal()


@pytest.fixture
def layer():
    return hw.MultiHeadAttention(8, 2, num_kv_heads=1, rotary=hw.Rotary(), alibi=[0.5, 0.1], qk_norm="rms").eval()


def by_hand(layer, x, window=None, also=True):
    back = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
    return layer_by_hand(layer, x, visible=(back >= 0) & (back <= (window or x.shape[1])) & also)[0]


def decode(layer, x, steps, cache, mask=CAUSAL):
    return torch.cat([layer(part, mask=mask, cache=cache) for part in x.split(steps, 1)], 1)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(("mask", "reach"), [(CAUSAL, 4), (masks.window(4), 4), (masks.window(2), 2)], ids=str)
def test_steps_under_a_window_equal_one_pass(layer, mask, reach, grad):
    x, cache = torch.randn(2, 120, 8), hw.KVCache(window=4)
    with torch.set_grad_enabled(grad):
        found, expected = decode(layer, x, [2, 1, 9, 0, 70, *[1] * 38], cache, mask), by_hand(layer, x, reach)
        assert_close(found, expected)
        if grad:
            assert_close(*(torch.autograd.grad(y.sin().sum(), layer.k_proj.weight)[0] for y in (found, expected)), 1e-3)
    assert (len(cache), cache.length) == (4, 120)


def test_a_window_frees_memory(layer):
    cache = hw.KVCache(window=16)
    for count in (1000, *[1] * 100, 1000, 1):
        layer(torch.randn(1, count, 8), mask=CAUSAL, cache=cache)
        assert cache.keys.untyped_storage().nbytes() <= 2 * cache.keys.numel() * 4
        assert len(pickle.dumps(cache)) < 4000


def test_masks_and_biases_speak_of_the_whole_sequence_under_a_window(layer):
    x, cache, whole = torch.randn(2, 12, 8), hw.KVCache(window=3), hw.KVCache()
    keep, ids, pairs, bias = (
        torch.rand(2, 12) < 0.8,
        torch.arange(12) // 7,
        torch.rand(12, 12) < 0.8,
        torch.randn(12, 12),
    )
    for start, end in ((0, 5), (5, 6), (6, 9), (9, 10), (10, 12)):
        mask = masks.padding(keep[:, :end]) & masks.documents(ids[None, :end]) & masks.lengths([end, min(end, 8)])
        mask &= masks.window(3) & (masks.allow(pairs[start:end, :end]) | masks.lengths(6))
        options = {"mask": mask, "score_bias": bias[start:end, :end], "offset": start}
        assert_close(*(layer(x[:, start:end], cache=each, **options) for each in (cache, whole)))


def test_a_window_refuses_calls_that_need_what_it_drops(layer):
    x, cache = torch.randn(1, 6, 8), hw.KVCache(window=3)
    layer(x, mask=CAUSAL, cache=cache)
    for options, message in (
        ({"mask": masks.window(4)}, "sees farther back"),
        ({"mask": masks.window(2) | masks.lengths(1)}, "sees farther back"),
        ({"offset": 2}, "leave out offset"),
        ({"mask": masks.padding([[1] * 5])}, "all 7 keys of the sequence, or for the last 4"),
    ):
        with pytest.raises(ValueError, match=message):
            layer(x[:, :1], cache=cache, **options)
    assert cache.length == 6
    with pytest.raises(ValueError, match="fixed=False"):
        layer(x, x + 1, cache=hw.KVCache(window=3))
    with pytest.raises(ValueError, match="not both"):
        hw.KVCache(fixed=True, window=3)


@pytest.mark.parametrize("window", [None, 3])
def test_a_cropped_draft_leaves_no_trace(layer, window):
    x, cache = torch.randn(2, 12, 8), hw.KVCache(window=window)
    with hw.record(layer) as maps:
        decode(layer, x[:, :6], 2, cache)
        draft = torch.cat([x[:, 6:8], torch.randn(2, 3, 8)], 1)
        layer(draft, mask=CAUSAL, cache=cache)
        fork = copy.copy(cache)
        cache.crop(8)
        assert_close(decode(layer, x[:, 8:], 1, cache), by_hand(layer, x, window)[:, 8:])
    assert_close(maps["0.1"], layer.attention_weights(x, mask=masks.window(window))[:, 1])
    forked = torch.cat([x[:, :6], draft, x[:, :1]], 1)
    assert_close(layer(x[:, :1], cache=fork), by_hand(layer, forked, window)[:, -1:])
    cache.crop(0)
    assert_close(decode(layer, x, 5, cache), by_hand(layer, x, window))


@pytest.mark.parametrize("window", [None, 3])
def test_the_accepted_branch_of_a_tree_of_drafts_becomes_the_sequence(layer, window):
    x, cache = torch.randn(2, 10, 8), hw.KVCache(window=window)
    decode(layer, x[:, :5], 5, cache)
    tree = torch.stack([torch.randn(2, 8), x[:, 5], torch.randn(2, 8), x[:, 6], torch.randn(2, 8)], 1)
    layer(tree, positions=[5, 5, 6, 6, 7], cache=cache)
    cache.reorder([1, 0])
    cache.keep([0, 1, 2, 3, 4, 6, 8])
    assert cache.length == 7
    assert_close(decode(layer, x.flip(0)[:, 7:], [2, 1], cache), by_hand(layer, x.flip(0), window)[:, 7:])


def test_kept_tokens_keep_their_rotary_positions():
    layer, x, cache = hw.MultiHeadAttention(8, 2, rotary=hw.Rotary()), torch.randn(2, 10, 8), hw.KVCache()
    with hw.record(layer) as maps:
        decode(layer, x[:, :7], 7, cache)
        cache.keep(torch.tensor([0, 1, 5, 6]))
        steps = [layer(x[:, 7:8], cache=cache), layer(x[:, 8:], mask=CAUSAL, offset=5, cache=cache)]
    kept = (torch.arange(10) < 2) | (torch.arange(10) > 4)
    assert_close(torch.cat(steps, 1), by_hand(layer, x, also=kept)[:, 7:])
    with pytest.raises(RuntimeError, match="cannot follow"):
        maps["0.0"]


def test_steps_follow_each_samples_last_position(layer):
    x, cache, positions = torch.randn(2, 6, 8), hw.KVCache(), torch.tensor([[0, 1, 2, 3, 4, 5], [0, 0, 7, 8, 9, 10]])
    layer(x[:, :4], mask=CAUSAL, positions=positions[:, :4], cache=cache)
    cache.reorder([1, 1, 0])
    assert_close(decode(layer, x[[1, 1, 0], 4:], 1, cache), layer(x, mask=CAUSAL, positions=positions)[[1, 1, 0], 4:])


def test_crop_and_keep_refuse_what_they_cannot_do(layer):
    x, cache, fixed = torch.randn(1, 9, 8), hw.KVCache(window=3), hw.KVCache(fixed=True)
    decode(layer, x[:, :8], 2, cache)
    layer(x, cache=fixed)
    for method, argument, error, message in (
        (cache.crop, 5, ValueError, "has dropped"),
        (cache.keep, [0, 1, 2, 7], ValueError, "has dropped"),
        (cache.crop, 9, ValueError, "from 0 to the 8"),
        (cache.crop, -1, ValueError, "from 0 to the 8"),
        (cache.crop, 2.0, TypeError, "an int"),
        (cache.keep, [8], ValueError, "from 0 to 7"),
        (cache.keep, [7, 6], ValueError, "rising"),
        (cache.keep, [True], TypeError, "integers"),
        (fixed.crop, 1, ValueError, "fixed"),
    ):
        with pytest.raises(error, match=message):
            method(argument)
    assert_close(layer(x[:, 8:], cache=cache), by_hand(layer, x, 3)[:, 8:])


class Step(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, keep, cache):
        return self.layer(x, mask=masks.causal() & masks.padding(keep), cache=cache), cache


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("window", [None, 6])
def test_an_exported_step_decodes(layer, window, strict, tmp_path):
    x, keep, cache = torch.randn(2, 14, 8), torch.rand(2, 14) < 0.8, hw.KVCache(window=window)
    decode(layer, x[:, :3], [2, 1], cache)
    example, shapes = (x[:, 3:4].clone(), keep[:, :4].clone(), cache), torch.export.ShapesCollection()
    shapes[cache.keys] = shapes[cache.values] = {2: torch.export.Dim.DYNAMIC}
    shapes[example[1]] = {1: torch.export.Dim.DYNAMIC}
    torch.export.save(
        torch.export.export(Step(layer), example, dynamic_shapes=shapes, strict=strict), tmp_path / "s.pt2"
    )
    step, expected = torch.export.load(tmp_path / "s.pt2").module(), by_hand(layer, x, window, keep[:, None, None])
    for at in range(3, 13):
        output, cache = step(x[:, at : at + 1], keep[:, : at + 1], cache)
        assert_close(output, expected[:, at : at + 1])
    assert (cache.length, len(cache)) == (13, window or 13)
    assert_close(layer(x[:, 13:], mask=masks.padding(keep), cache=cache), expected[:, 13:])


def test_an_exported_step_reads_a_fixed_memory():
    layer, cache = hw.MultiHeadAttention(8, 2), hw.KVCache()
    x, memory, keep = torch.randn(2, 1, 8), torch.randn(2, 5, 8), torch.ones(2, 5).bool()
    layer(x, memory, cache=cache)
    step = torch.export.export(layer, (x,), {"mask": masks.padding(keep), "cache": cache}).module()
    other = pytree.tree_map(lambda tensor: tensor.flip(0), cache)
    assert_close(step(x, mask=masks.padding(keep), cache=other), layer(x, memory.flip(0)))


@pytest.mark.slow
def test_compiled_steps_slide(layer):
    torch.compiler.reset()
    x, compiled = torch.randn(2, 20, 8), torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_close(decode(compiled, x, 1, hw.KVCache(window=5)), by_hand(layer, x, 5))
