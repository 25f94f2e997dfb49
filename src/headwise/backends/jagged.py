"""Jagged nested tensors. Each text is a call of its own, over its rows where they lie, so nothing is padded."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from headwise import masks
from headwise.masks.kinds import KeyLengths, Mask, Window, check_mask, leaves
from headwise.masks.shapes import Offset, is_integer


class Texts(NamedTuple):
    """A batch, laid end to end."""

    rows: Tensor  # [tokens, width] or [H, tokens, D]
    lengths: list[int]

    def each(self) -> tuple[Tensor, ...]:
        """The texts, as batches of one."""
        return self.rows[None].split(self.lengths, -2)

    def with_rows(self, rows: Tensor) -> "Texts":
        return Texts(rows, self.lengths)

    def positions(self, starts: list[int]) -> Tensor:
        """Of each row, where each text counts from its own start."""
        pairs = zip(starts, self.lengths, strict=True)
        return torch.cat([torch.arange(start, start + length) for start, length in pairs]).to(self.rows.device)

    def padded(self) -> Tensor:
        return pad_sequence(list(self.rows.movedim(-2, 0).split(self.lengths)), batch_first=True).movedim(1, -2)


def any_jagged(*inputs: object) -> bool:
    for x in inputs:  # noqa: SIM110, as a generator would slow each decoding step
        if isinstance(x, Tensor) and x.layout is torch.jagged:
            return True
    return False


def unpack(rank: int, **inputs: Tensor) -> list[Texts]:
    """The texts of a call's queries, keys and any values, in that order. Some of them may be dense."""
    batches = [_texts(x, name, rank) for name, x in inputs.items()]
    counts = [len(texts.lengths) for texts in batches]
    if len(set(counts)) > 1 or not counts[0]:
        raise ValueError(f"expected {', '.join(inputs)} with the same number of texts, at least 1; got {counts}")
    for text, lengths in enumerate(zip(*(texts.lengths for texts in batches[1:]), strict=True)):
        if lengths[0] != lengths[-1]:
            raise ValueError(f"expected as many values as keys in text {text}; got {lengths[-1]} and {lengths[0]}")
    return batches


def pack(texts: Texts, like: Tensor) -> Tensor:
    """`texts` in the form of the queries `like`. It shares their offsets, without which torch cannot add the two."""
    rows, lengths = texts
    if not like.is_nested:
        return rows.unflatten(-2, (len(lengths), lengths[0])).movedim(-3, 0)
    if (places := _places(like)[1]) is not None:
        if len(places.unique()) < len(places):
            raise ValueError("the texts of jagged queries must not overlap, as their outputs would share rows")
        tokens = rows.movedim(-2, 0)
        rows = tokens.new_zeros(like.values().shape[-2], *tokens.shape[1:]).index_copy(0, places, tokens).movedim(0, -2)
    offsets, held_lengths = like.offsets(), like.lengths()  # type: ignore[attr-defined]
    return torch.nested.nested_tensor_from_jagged(
        rows, offsets, held_lengths, rows.ndim - 1, min(lengths), max(lengths)
    )


def check_options(mask: Mask | None, offset: Offset, **refused: object) -> None:
    """Refuse whatever is sized for a padded batch."""
    if mask is not None and not all(map(_suits_any_text, leaves(check_mask(mask)))):
        raise ValueError(f"with jagged tensors, a mask may hold causal, window and lengths of an int; got {mask}")
    if not (offset is None or is_integer(offset)):
        raise TypeError(f"with jagged tensors, offset must be an int or None; got {type(offset).__name__}")
    for name, value in refused.items():
        if value is not None:
            raise ValueError(f"{name} cannot go with jagged tensors: pad them, and pass masks.lengths")


def attend(function: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, **options: object) -> Tensor:
    queries, keys, values = unpack(4, q=q, k=k, v=v)
    return pack(attend_each(function, queries, keys, values, **options), q)


def attend_each(function: Callable[..., Tensor], q: Texts, k: Texts, v: Texts, **options: object) -> Texts:
    """In the result heads lie inside tokens in memory, so that merging them afterwards costs nothing."""
    outputs = [function(*text, **options).transpose(1, 2) for text in zip(q.each(), k.each(), v.each(), strict=True)]
    return Texts(torch.cat(outputs, 1).squeeze(0).transpose(0, 1), q.lengths)


def as_padded(q: Texts, k: Texts, mask: Mask | None, offset: Offset) -> tuple[Tensor, Tensor, Mask, list[int]]:
    """q, k, the mask and the offset of a padded call with the same weights, which no jagged tensor could hold."""
    real = masks.lengths(k.lengths, q.lengths)
    return q.padded(), k.padded(), real if mask is None else real & mask, offsets_of(q, k, offset)


def offsets_of(q: Texts, k: Texts, offset: Offset) -> list[int]:
    pairs = zip(q.lengths, k.lengths, strict=True)
    return [offset if is_integer(offset) else keys - queries for queries, keys in pairs]


def _texts(x: Tensor, name: str, rank: int) -> Texts:
    if not isinstance(x, Tensor) or (x.layout is not torch.jagged and (x.is_nested or x.layout is not torch.strided)):
        raise TypeError(f"{name} must be a jagged or a dense torch.Tensor; got {_kind(x)}")
    if x.ndim != rank or (x.is_nested and x._ragged_idx != rank - 2):  # type: ignore[attr-defined]
        expected = "[B, H, length, D]" if rank == 4 else "[B, length, width]"
        raise ValueError(f"expected {name} of shape {expected}, where only the length is jagged; got {list(x.shape)}")
    if not x.is_nested:
        return Texts(x.movedim(0, -3).flatten(-3, -2), [x.shape[-2]] * x.shape[0])
    lengths, places = _places(x)
    return Texts(x.values() if places is None else x.values().index_select(-2, places), lengths)


def _places(x: Tensor) -> tuple[list[int], Tensor | None]:
    """The lengths; and which rows of the buffer the texts take, unless that is all of them in order."""
    offsets, held_lengths, rows = x.offsets().tolist(), x.lengths(), x.values().shape[-2]  # type: ignore[attr-defined]
    lengths = [b - a for a, b in itertools.pairwise(offsets)] if held_lengths is None else held_lengths.tolist()
    spans = [(start, start + length) for start, length in zip(offsets, lengths, strict=False)]
    for start, end in spans:
        if not 0 <= start <= end <= rows:
            raise ValueError(f"expected each text within a jagged tensor's {rows} rows; got rows {start} to {end}")
    if [0, *(end for _, end in spans)] == [*(start for start, _ in spans), rows] or not spans:
        return lengths, None
    return lengths, torch.cat([torch.arange(*span) for span in spans]).to(x.device)


def _kind(x: object) -> str:
    return type(x).__name__ if not isinstance(x, Tensor) else "a strided nested one" if x.is_nested else f"{x.layout}"


def _suits_any_text(mask: Mask) -> bool:
    return isinstance(mask, Window) or (isinstance(mask, KeyLengths) and is_integer(mask.counts))
