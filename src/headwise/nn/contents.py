"""What a `KVCache` holds, and the ways to make new contents from old. None changes what the old ones read."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from headwise.backends.call import is_eager, is_transformed
from headwise.masks.shapes import Numbers
from headwise.nn.rotary import counted

_FIRST_CAPACITY = 16


class Tokens(NamedTuple):
    """Keys or values."""

    held: Tensor  # [..., G, K, D]
    buffer: Tensor | None = None  # [..., G, capacity, D], whose start is `held`; it has no gradient


class Contents(NamedTuple):
    """A layer stores new contents only once its call has succeeded."""

    keys: Tokens
    values: Tokens
    memory: tuple[Tensor, ...]  # the `key` and `value` that a fixed cache was made from; empty if it grows
    positions: Tensor | None = None  # [K] or [B, K], where the keys were turned to; None if they were just counted
    dropped: Tensor | None = None  # under a window, how many earlier keys are gone; a tensor, so that traces follow it


def count_of(contents: Contents) -> int:
    return contents.keys.held.shape[-2]


def first_of(contents: Contents) -> int | Tensor:
    """The place of the first key in the whole sequence. Only a trace gets a tensor."""
    dropped = contents.dropped
    return 0 if dropped is None else int(dropped) if is_eager(dropped) else dropped


def positions_of(contents: Contents) -> Tensor:
    if contents.positions is not None:
        return contents.positions
    return counted(first_of(contents), count_of(contents), contents.keys.held.device)


def next_position(contents: Contents) -> int | Tensor:
    if contents.positions is None:
        return first_of(contents) + count_of(contents)
    return contents.positions[..., -1:] + 1


def given_positions(positions: Numbers | None, k: Tensor) -> Tensor | None:
    """Those worth remembering. A rotary module of the user's own may take positions of any other shape."""
    if positions is None or k.shape[-2] == 0:
        return None
    found = torch.as_tensor(positions, device=k.device).detach()
    fits = found.ndim == 1 or (found.ndim == 2 and (found.shape[0] == 1 or found.shape[0] == k.shape[0]))
    return found.clone() if fits and found.shape[-1] == k.shape[-2] else None


def extended(old: Contents, k: Tensor, v: Tensor, positions: Tensor | None) -> Contents:
    in_place = is_eager(k) and not is_transformed()
    keys, values = _appended(old.keys, k, in_place), _appended(old.values, v, in_place)
    return Contents(keys, values, (), _positions_with(old, k.shape[-2], positions), old.dropped)


def lengthened(old: Contents, count: int, positions: Tensor | None) -> Contents:
    """With `count` more tokens, which the caller has yet to write. No gradient reaches the old ones."""
    end = count_of(old) + count
    keys, values = _buffer_for(old.keys, end), _buffer_for(old.values, end)
    both = Tokens(keys.narrow(-2, 0, end), keys), Tokens(values.narrow(-2, 0, end), values)
    return Contents(*both, (), _positions_with(old, count, positions), old.dropped)


def latest(old: Contents, most: int, *, copy: bool = False) -> Contents:
    """The last `most` tokens. Without `copy` they slide along their buffer, until it is full and is replaced."""
    assert old.dropped is not None
    count = torch.sym_min(count_of(old), most)
    start = count_of(old) - count

    def cut(tokens: Tokens) -> Tokens:
        if not is_eager(tokens.held):  # a slice would tie a trace to one side of the moment when the window fills
            return Tokens(tokens.held.index_select(-2, counted(0, count, tokens.held.device) + start))
        held = tokens.held[..., start:, :]
        if copy or tokens.buffer is None:
            return Tokens(held.clone(memory_format=torch.contiguous_format) if copy else held)
        return Tokens(held, tokens.buffer[..., start:, :])

    places = old.positions
    positions = None if places is None else places.index_select(-1, counted(0, count, places.device) + start)
    return Contents(cut(old.keys), cut(old.values), (), positions, old.dropped + start)


def earliest(old: Contents, count: int) -> Contents:
    """The first `count` tokens, with no spare room: a copy of the cache or a backward pass may still read the rest."""
    keys, values = (Tokens(tokens.held[..., :count, :]) for tokens in (old.keys, old.values))
    positions = None if old.positions is None or count == 0 else old.positions[..., :count]
    return Contents(keys, values, (), positions, old.dropped)


def chosen(old: Contents, index: Tensor, dropped: int) -> Contents:
    """The tokens at `index`, which then follow `dropped` that are gone."""
    keys, values = (Tokens(tokens.held.index_select(-2, index)) for tokens in (old.keys, old.values))
    gone = None if old.dropped is None else torch.full_like(old.dropped, dropped)
    return Contents(keys, values, (), positions_of(old).index_select(-1, index), gone)


def reordered(old: Contents, index: Tensor) -> Contents:
    memory, positions = tuple(source.index_select(0, index) for source in old.memory), old.positions
    if positions is not None and positions.ndim == 2 and len(positions) > 1:
        positions = positions.index_select(0, index)
    return Contents(_reordered(old.keys, index), _reordered(old.values, index), memory, positions, old.dropped)


def without_spare_room(old: Contents) -> Contents:
    return old._replace(keys=Tokens(old.keys.held), values=Tokens(old.values.held))


def _positions_with(old: Contents, count: int, positions: Tensor | None) -> Tensor | None:
    if positions is None:
        if old.positions is None:
            return None
        positions = counted(next_position(old), count, old.positions.device)
    parts = positions_of(old), positions
    if parts[0].shape[:-1] == parts[1].shape[:-1]:
        return torch.cat(parts, -1)
    samples = torch.broadcast_shapes(parts[0].shape[:-1], parts[1].shape[:-1])
    return torch.cat([part.expand(*samples, -1) for part in parts], -1)


def _buffer_for(tokens: Tokens, end: int) -> Tensor:
    """Its own, or a larger one that starts with the same tokens."""
    held, buffer = tokens
    if buffer is None or end > buffer.shape[-2] or (buffer.is_inference() and not torch.is_inference_mode_enabled()):
        *leading, length, width = held.shape
        buffer = held.new_empty((*leading, max(end + end // 2, _FIRST_CAPACITY), width))
        buffer[..., :length, :] = held.detach()
    return buffer


def _appended(tokens: Tokens, new: Tensor, in_place: bool) -> Tokens:
    held = tokens.held
    *leading, length, width = held.shape
    *new_leading, count, new_width = new.shape
    if new_leading != leading or new_width != width or new.device != held.device:
        raise ValueError(
            f"the cache holds {list(held.shape)} on {held.device}, which {list(new.shape)} on {new.device} cannot "
            "extend: reorder() changes the batch, and reset() starts again"
        )
    if new.dtype != held.dtype:
        raise TypeError(f"the cache holds {held.dtype}; got {new.dtype}")
    if not in_place:
        return Tokens(torch.cat([held, new], -2))
    end = length + count
    buffer = _buffer_for(tokens, end)
    if torch.is_grad_enabled():
        return Tokens(_AppendInPlace.apply(held, new, buffer), buffer)
    buffer[..., length:end, :] = new
    return Tokens(buffer[..., :end, :], buffer)


class _AppendInPlace(torch.autograd.Function):
    """`cat([held, new], -2)` inside `buffer`. With a copy for each step, the graph would take quadratic memory."""

    @staticmethod
    def forward(ctx: Any, held: Tensor, new: Tensor, buffer: Tensor) -> Tensor:
        ctx.counts = length, count = held.shape[-2], new.shape[-2]
        buffer[..., length : length + count, :] = new
        # Later steps write only beyond this part. Through `data`, autograd does not take that for a change to it.
        return buffer[..., : length + count, :].data

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        held, new = upstream.split(ctx.counts, -2)
        return held, new.clone(), None  # a view would keep all of `upstream` alive


def _reordered(tokens: Tokens, index: Tensor) -> Tokens:
    if tokens.buffer is None or torch.is_grad_enabled():
        return Tokens(tokens.held.index_select(0, index))
    buffer = tokens.buffer.index_select(0, index)  # with its spare room, or the next step would copy it again
    return Tokens(buffer[..., : tokens.held.shape[-2], :], buffer)
