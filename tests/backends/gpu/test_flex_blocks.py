import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from headwise import masks
from headwise.backends import flex, flex_blocks
from headwise.backends.call import check_call
from tests import cases
from tests.backends.gpu.devices import qkv


def by_block(visible, size):
    """Whether any, and whether all, of each block's pairs are seen."""
    spread = visible.float()
    return (sign * torch.nn.functional.max_pool2d(sign * spread, size, ceil_mode=True) > 0 for sign in (1, -1))


def test_no_seen_pair_is_skipped_and_no_hidden_pair_is_waved_through(monkeypatch):
    monkeypatch.setattr(flex_blocks, "BLOCK", 4)
    for seed in range(400):
        case = cases.random_case(seed, lengths=cases.LENGTHS[:-3], head_sizes=(1,), extras=0)
        if case.mask is None:
            continue
        call = check_call(case.q, case.k, case.v, case.mask, case.options.get("offset"))
        queries, keys = case.q.shape[2], case.k.shape[2]
        cover = flex_blocks.cover(call.mask, torch.as_tensor(call.offset).reshape(-1), queries, keys)
        some, every = by_block(case.visible.expand(*case.q.shape[:3], keys), 4)
        assert not (some & ~cover.some).any(), case
        assert not (cover.every & ~every).any(), case


IDS = (torch.arange(1024) // 300)[None]


@pytest.mark.parametrize(
    ("mask", "sees"),
    [
        (masks.window(255) | masks.lengths(4), lambda b, h, i, j: (j <= i) & (i - j <= 255) | (j < 4)),
        (masks.causal() & masks.documents(IDS), lambda b, h, i, j: (j <= i) & (i // 300 == j // 300)),
        (masks.causal() & masks.padding(IDS > 0), lambda b, h, i, j: (j <= i) & (j >= 300)),
    ],
    ids=["window", "documents", "padding"],
)
@pytest.mark.slow
def test_common_masks_get_the_blocks_that_pytorch_finds(mask, sees):
    q, k, v = qkv("cpu", 1024, 1024, batch=1)
    blocks = flex._layout(check_call(q.requires_grad_(), k, v, mask, None)).blocks
    theirs = create_block_mask(sees, 1, 1, 1024, 1024, device="cpu")
    for name, ours in zip(flex._BLOCK_LISTS, blocks, strict=True):
        torch.testing.assert_close(ours, getattr(theirs, name))


def test_equal_masks_share_a_layout_and_others_do_not():
    def layout(mask, offset=None, keys=300):
        return flex._layout(check_call(*qkv("cpu", 300, keys), mask, offset))

    with torch.inference_mode():
        first = layout(masks.window(9) | masks.lengths(4))
    assert not first.offset.is_inference()
    assert layout(masks.window(9) | masks.lengths(4)) is first
    assert layout(masks.window(9) & masks.lengths(4)) is not first
    assert layout(masks.window(8) | masks.lengths(4)) is not first
    assert layout(masks.window(9) | masks.lengths(4), offset=1) is not first
    assert layout(masks.window(9) | masks.lengths(4), offset=0, keys=301) is not first
