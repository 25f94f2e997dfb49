"""Which blocks of scores FlexAttention visits.

PyTorch's `create_block_mask` evaluates a mask at every query and key. Here each kind of mask answers for whole blocks,
so no Q x K tensor is made and nothing is read back from the device.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from headwise.masks.kinds import Both, Dense, Documents, Either, KeyLengths, Mask, Padding, QueryLengths, Window
from headwise.masks.shapes import is_integer

BLOCK = 128


class Cover(NamedTuple):
    """Booleans that broadcast to [B, H, query blocks, key blocks]. Uncertain blocks are masked pair by pair."""

    some: Tensor  # False only where no pair of the block is seen
    every: Tensor  # True only where all are


class _Grid(NamedTuple):
    """Each block's indices, with the last index repeated to fill the last block."""

    queries: Tensor  # [query blocks, BLOCK]
    keys: Tensor  # [key blocks, BLOCK]
    offset: Tensor  # [B or 1]


def block_lists(mask: Mask, offset: Tensor, queries: int, keys: int, backward: bool) -> tuple[Tensor | None, ...]:
    """The counts and indices of partly and wholly seen blocks, by query and then by key, in `BlockMask`'s order."""
    some, every = cover(mask, offset, queries, keys)
    kinds = torch.stack([some & ~every, every]).to(torch.int32)
    return *_listed(kinds), *(_listed(kinds.mT) if backward else [None] * 4)


def cover(mask: Mask, offset: Tensor, queries: int, keys: int) -> Cover:
    grid = _Grid(_blocked(queries, offset.device), _blocked(keys, offset.device), offset)
    some, every = _cover(mask, grid)
    shape = torch.broadcast_shapes(some.shape, every.shape, (1, 1, grid.queries.shape[0], grid.keys.shape[0]))
    return Cover(some.expand(shape), every.expand(shape))


def _listed(kinds: Tensor) -> list[Tensor]:
    counts = kinds.sum(-1, dtype=torch.int32).contiguous()
    order = kinds.argsort(dim=-1, descending=True, stable=True).to(torch.int32).contiguous()
    # The compiled kernel is specialised on each argument's alignment, which a view into the pair need not have.
    return [counts[0], order[0], counts[1].clone(), order[1].clone()]


def _blocked(length: int, device: torch.device) -> Tensor:
    blocks = (length + BLOCK - 1) // BLOCK
    return torch.arange(blocks * BLOCK, device=device).clamp(max=length - 1).view(blocks, BLOCK)


def _cover(mask: Mask, grid: _Grid) -> Cover:
    if isinstance(mask, Both):
        left, right = _cover(mask.left, grid), _cover(mask.right, grid)
        return Cover(left.some & right.some, left.every & right.every)
    if isinstance(mask, Either):
        left, right = _cover(mask.left, grid), _cover(mask.right, grid)
        return Cover(left.some | right.some, left.every | right.every)
    if isinstance(mask, Window):
        return _window(mask, grid)
    if isinstance(mask, KeyLengths):
        least, most = (mask.counts,) * 2 if is_integer(mask.counts) else _by_query_block(mask.counts, grid)
        return Cover(grid.keys[:, 0] < most, grid.keys[:, -1] < least)
    if isinstance(mask, QueryLengths):
        counts = mask.counts[:, None, None, None]
        return Cover(grid.queries[:, :1] < counts, grid.queries[:, -1:] < counts)
    if isinstance(mask, Documents):
        return _documents(mask.ids, grid)
    if isinstance(mask, Padding):
        return _flags(mask.keep[:, None, None], grid)
    if isinstance(mask, Dense):
        some, every = _flags(mask.flags, grid)
        return Cover(~every, ~some) if mask.true_blocks else Cover(some, every)
    raise TypeError(f"FlexAttention cannot take a mask of type {type(mask).__name__}")


def _window(mask: Window, grid: _Grid) -> Cover:
    offset = grid.offset[:, None, None, None]
    least, most = grid.keys[:, 0] - grid.queries[:, -1:], grid.keys[:, -1] - grid.queries[:, :1]  # of key - query
    some = every = torch.ones((), dtype=torch.bool, device=offset.device)
    if mask.before is not None:
        some, every = most + mask.before >= offset, least + mask.before >= offset
    if mask.after is not None:
        some, every = some & (least - mask.after <= offset), every & (most - mask.after <= offset)
    return Cover(some, every)


def _documents(ids: Tensor, grid: _Grid) -> Cover:
    position = grid.queries + grid.offset[:, None, None]
    placed = ((position >= 0) & (position < ids.shape[1]))[:, None]
    samples = torch.arange(ids.shape[0], device=ids.device)[:, None, None]
    asked, held = ids[samples, position.clamp(0, ids.shape[1] - 1)][:, None], ids[:, grid.keys][:, None, None]
    lowest, highest = asked.amin(-1, keepdim=True), asked.amax(-1, keepdim=True)
    first, last = held.amin(-1), held.amax(-1)
    return Cover(
        placed.any(-1, keepdim=True) & (lowest <= last) & (first <= highest),
        placed.all(-1, keepdim=True) & (lowest == last) & (first == highest),
    )


def _by_query_block(counts: Tensor, grid: _Grid) -> tuple[Tensor, Tensor]:
    grouped = _grouped(counts, 1, grid.queries)[:, None]
    return grouped.amin(-1, keepdim=True), grouped.amax(-1, keepdim=True)


def _flags(flags: Tensor, grid: _Grid) -> Cover:
    by_key = _grouped(flags, 3, grid.keys)
    return Cover(_grouped(by_key.any(4), 2, grid.queries).any(3), _grouped(by_key.all(4), 2, grid.queries).all(3))


def _grouped(tensor: Tensor, axis: int, indices: Tensor) -> Tensor:
    """Split an axis into blocks and their members. One that broadcasts stays of size 1."""
    if tensor.shape[axis] == 1:
        return tensor.unsqueeze(axis)
    return tensor.index_select(axis, indices.flatten()).unflatten(axis, indices.shape)
