"""Masks as csrc/attention/mask.h reads them: a tree in prefix order, three integers a node, and its arrays."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from headwise.masks.kinds import Both, Dense, Documents, Either, KeyLengths, Mask, Padding, QueryLengths, Window

MOST_LEAVES = 128  # the core takes 255 nodes, counting those that join them

_BOTH, _EITHER, _WINDOW, _KEY_COUNT, _KEY_COUNTS, _QUERY_COUNTS, _PADDING, _DOCUMENTS, _DENSE = range(9)


def encode(mask: Mask, program: list[int], operands: list[Tensor]) -> None:
    """Append `mask` to the two lists."""
    if isinstance(mask, Window):
        program += (_WINDOW, -1 if mask.before is None else mask.before, -1 if mask.after is None else mask.after)
    elif isinstance(mask, (Both, Either)):
        program += (_BOTH if isinstance(mask, Both) else _EITHER, 0, 0)
        encode(mask.left, program, operands)
        encode(mask.right, program, operands)
    elif isinstance(mask, KeyLengths) and not isinstance(mask.counts, Tensor):
        program += (_KEY_COUNT, mask.counts, 0)
    else:
        kind, operand = _array_node(mask)
        program += (kind, len(operands), int(isinstance(mask, Dense) and mask.true_blocks))
        operands.append(operand)


def decode(program: Sequence[int], operands: Sequence[Tensor]) -> Mask | None:
    def read(words: Iterator[int]) -> Mask:
        kind, a, b = next(words), next(words), next(words)
        if kind in (_BOTH, _EITHER):
            return (Both if kind == _BOTH else Either)(read(words), read(words))
        if kind == _WINDOW:
            return Window(None if a < 0 else a, None if b < 0 else b)
        if kind == _KEY_COUNT:
            return KeyLengths(a)
        if kind == _DENSE:
            return Dense(operands[a], bool(b))
        holder = {_KEY_COUNTS: KeyLengths, _QUERY_COUNTS: QueryLengths, _PADDING: Padding, _DOCUMENTS: Documents}[kind]
        return holder(operands[a])

    return read(iter(program)) if program else None


def _array_node(mask: Mask) -> tuple[int, Tensor]:
    if isinstance(mask, Padding):
        return _PADDING, mask.keep
    if isinstance(mask, KeyLengths):
        return _KEY_COUNTS, mask.counts
    if isinstance(mask, QueryLengths):
        return _QUERY_COUNTS, mask.counts
    if isinstance(mask, Documents):
        return _DOCUMENTS, mask.ids
    assert isinstance(mask, Dense)
    return _DENSE, mask.flags
