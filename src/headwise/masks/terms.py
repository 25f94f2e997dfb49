"""Inspect a bound mask without reading its arrays, to find the cheapest form in which a kernel can take it."""

from collections.abc import Callable
from functools import reduce
from types import ModuleType

from headwise.masks.kinds import Both, Dense, Either, KeyLengths, Mask, Padding, QueryLengths, ScoreIndices, Window
from headwise.masks.shapes import Array, is_integer


def terms_of(
    mask: Mask | None, offset: int | Array, queries: int, keys: int, surely: Callable[[bool], bool] = bool
) -> list[Mask]:
    """The `&`-ed parts of `mask`, less those that hide nothing. `surely` decides comparisons of symbolic sizes."""
    if mask is None:
        return []
    if isinstance(mask, Both):
        return [term for side in (mask.left, mask.right) for term in terms_of(side, offset, queries, keys, surely)]
    if isinstance(mask, KeyLengths) and is_integer(mask.counts) and surely(mask.counts >= keys):
        return []
    if isinstance(mask, Window) and is_integer(offset):
        before = None if mask.before is None or surely(mask.before >= offset + queries - 1) else mask.before
        after = None if mask.after is None or surely(mask.after + offset >= keys - 1) else mask.after
        return [] if before is None and after is None else [Window(before, after)]
    return [mask]


def joined(terms: list[Mask]) -> Mask | None:
    return reduce(Both, terms) if terms else None


def diagonal_of(terms: list[Mask], offset: int | Array) -> int | None:
    """The d for which the terms say just that key <= query + d, or None."""
    if len(terms) != 1 or not is_integer(offset):
        return None
    term = terms[0]
    if isinstance(term, Window) and term.before is None and term.after is not None:
        return offset + term.after
    return None


def booleans(mask: Mask, at: ScoreIndices) -> Array:
    """`mask._sees` over all the scores, broadcasting its arrays where it can, which is faster than indexing."""
    if isinstance(mask, Both):
        return booleans(mask.left, at) & booleans(mask.right, at)
    if isinstance(mask, Dense):
        return ~mask.flags if mask.true_blocks else mask.flags
    if isinstance(mask, KeyLengths) and not is_integer(mask.counts):
        return at.key < mask.counts[:, None, :, None]
    return mask.keep[:, None, None] if isinstance(mask, Padding) else mask._sees(at)


def unpadded_keys(terms: list[Mask], at: ScoreIndices) -> Array | None:
    """[B or 1, 1, K, 1]: False at the keys that `lengths` or `padding` hides from every query, if one does."""
    padding = joined([term for term in terms if isinstance(term, KeyLengths | Padding)])
    return None if padding is None else booleans(padding, at).any(2)[..., None]


def unpadded_tokens(mask: Mask, length: int, arrays: ModuleType) -> Array | None:
    """Booleans [B, length], False on padding, if an unbound mask says. `arrays` is torch or NumPy."""
    if isinstance(mask, Both):
        left = unpadded_tokens(mask.left, length, arrays)
        return unpadded_tokens(mask.right, length, arrays) if left is None else left
    if isinstance(mask, Padding):
        return arrays.asarray(mask.keep) != 0
    if isinstance(mask, KeyLengths | QueryLengths) and (counts := arrays.asarray(mask.counts)).ndim == 1:
        return arrays.arange(length, device=counts.device) < counts[:, None]
    return None


def varies_by_query(mask: Mask) -> bool:
    if isinstance(mask, Both | Either):
        return varies_by_query(mask.left) or varies_by_query(mask.right)
    if isinstance(mask, KeyLengths):
        return not is_integer(mask.counts) and mask.counts.shape[1] != 1
    if isinstance(mask, Dense):
        return mask.flags.shape[2] != 1
    return not isinstance(mask, Padding)


def split_query_lengths(terms: list[Mask]) -> tuple[list[Mask], list[Mask]]:
    """The terms that blank whole rows, which need not reach a kernel, and the others."""
    return (
        [term for term in terms if isinstance(term, QueryLengths)],
        [term for term in terms if not isinstance(term, QueryLengths)],
    )
