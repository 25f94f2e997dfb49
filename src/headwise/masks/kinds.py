"""The kinds of mask: what each one holds, how it is checked against a call, and which keys it shows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from headwise.masks.shapes import Array, Framework, Sizes, element_kind, is_integer, per_sample, per_score


class ScoreIndices(NamedTuple):
    """Which scores are meant, as integer arrays that broadcast. `offset` is the sample's, and may be an int."""

    sample: Array
    head: Array
    query: Array
    key: Array
    offset: Array


class Mask:
    """The type of every mask. Make one with the functions of `headwise.masks`."""

    def __and__(self, other: Mask) -> Mask:
        return Both(self, check_mask(other))

    def __or__(self, other: Mask) -> Mask:
        return Either(self, check_mask(other))

    def __rand__(self, other: object) -> Mask:
        return check_mask(other) & self

    def __ror__(self, other: object) -> Mask:
        return check_mask(other) | self

    def __bool__(self) -> bool:
        raise TypeError("a mask has no truth value: combine masks with & and |, and test for one with `is not None`")

    def _bind(self, sizes: Sizes, framework: Framework) -> Mask:
        """Check this mask against a call, and return it with the framework's arrays over the flattened batch."""
        raise NotImplementedError

    def _sees(self, at: ScoreIndices) -> Array:
        """The definition of a bound mask: booleans that broadcast against the arrays of `at`."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False, repr=False)
class Window(Mask):
    before: int | None
    after: int | None

    def __repr__(self) -> str:
        return "causal()" if self.before is None and self.after == 0 else f"window({self.before}, {self.after})"

    def _bind(self, sizes: Sizes, framework: Framework) -> Mask:
        return self

    def _sees(self, at: ScoreIndices) -> Array:
        # The offset stands alone on its side, since it may be as large as 64 bits allow.
        ahead = at.key - at.query
        if self.before is None:
            return at.key >= 0 if self.after is None else ahead - self.after <= at.offset
        recent = ahead + self.before >= at.offset
        return recent if self.after is None else recent & (ahead - self.after <= at.offset)


@dataclass(frozen=True, eq=False, repr=False)
class KeyLengths(Mask):
    counts: Array  # once bound: an int, or [batch or 1, Q or 1]

    def __repr__(self) -> str:
        return f"lengths({_summary(self.counts)})"

    def _bind(self, sizes: Sizes, framework: Framework) -> Mask:
        if is_integer(self.counts):
            if isinstance(self.counts, int):
                check_counts((self.counts, self.counts), "keys", sizes.keys)
            return self
        counts = framework.convert(self.counts, "lengths")
        check_counts(framework.extremes(counts), "keys", sizes.keys)
        if counts.ndim < 2:
            return KeyLengths(per_sample(counts.reshape((-1,)), "lengths", sizes, framework)[:, None])
        return KeyLengths(per_sample(counts, "lengths for each query", sizes, framework, sizes.queries))

    def _sees(self, at: ScoreIndices) -> Array:
        return at.key < (self.counts if is_integer(self.counts) else pick(self.counts, at.sample, at.query))


@dataclass(frozen=True, eq=False, repr=False)
class QueryLengths(Mask):
    counts: Array  # once bound: [batch or 1]

    def __repr__(self) -> str:
        return f"lengths(None, queries={_summary(self.counts)})"

    def _bind(self, sizes: Sizes, framework: Framework) -> Mask:
        counts = framework.convert(self.counts, "query lengths")
        check_counts(framework.extremes(counts), "queries", sizes.queries)
        return QueryLengths(per_sample(counts[None] if counts.ndim == 0 else counts, "query lengths", sizes, framework))

    def _sees(self, at: ScoreIndices) -> Array:
        return at.query < pick(self.counts, at.sample)


@dataclass(frozen=True, eq=False, repr=False)
class Padding(Mask):
    keep: Array  # once bound: booleans [batch or 1, K]

    def __repr__(self) -> str:
        return f"padding({_summary(self.keep)})"

    def _bind(self, sizes: Sizes, framework: Framework) -> Mask:
        keep = _per_key(self.keep, "padding", sizes, framework)
        if element_kind(keep) == "bool":
            return Padding(keep)
        extremes = framework.extremes(keep)
        if extremes is not None and (extremes[0] < 0 or extremes[1] > 1):
            raise ValueError(f"padding takes 1 to keep a key and 0 to hide it; got {extremes[0]} to {extremes[1]}")
        return Padding(keep != 0)

    def _sees(self, at: ScoreIndices) -> Array:
        return pick(self.keep, at.sample, at.key)


@dataclass(frozen=True, eq=False, repr=False)
class Documents(Mask):
    ids: Array  # once bound: integers [batch or 1, K]

    def __repr__(self) -> str:
        return f"documents({_summary(self.ids)})"

    def _bind(self, sizes: Sizes, framework: Framework) -> Mask:
        ids = _per_key(self.ids, "documents", sizes, framework)
        return KeyLengths(0) if sizes.keys == 0 else Documents(ids)

    def _sees(self, at: ScoreIndices) -> Array:
        position = at.query + at.offset
        placed = (position >= 0) & (position < self.ids.shape[1])
        return placed & (pick(self.ids, at.sample, position * placed) == pick(self.ids, at.sample, at.key))


@dataclass(frozen=True, eq=False, repr=False)
class Dense(Mask):
    flags: Array  # once bound: booleans [batch or 1, H or 1, Q or 1, K or 1]
    true_blocks: bool

    @property
    def name(self) -> str:
        return "block" if self.true_blocks else "allow"

    def __repr__(self) -> str:
        return f"{self.name}({_summary(self.flags)})"

    def _bind(self, sizes: Sizes, framework: Framework) -> Mask:
        name = f"the argument of {self.name}"
        flags = framework.convert(self.flags, name)
        if element_kind(flags) != "bool":  # an empty list has no type of its own
            flags = flags != 0
        return Dense(per_score(flags, name, sizes, framework), self.true_blocks)

    def _sees(self, at: ScoreIndices) -> Array:
        flags = pick(self.flags, at.sample, at.head, at.query, at.key)
        return ~flags if self.true_blocks else flags


@dataclass(frozen=True, eq=False, repr=False)
class Both(Mask):
    left: Mask
    right: Mask

    def __repr__(self) -> str:
        return f"({self.left!r} & {self.right!r})"

    def _bind(self, sizes: Sizes, framework: Framework) -> Mask:
        return Both(self.left._bind(sizes, framework), self.right._bind(sizes, framework))

    def _sees(self, at: ScoreIndices) -> Array:
        return self.left._sees(at) & self.right._sees(at)


@dataclass(frozen=True, eq=False, repr=False)
class Either(Mask):
    left: Mask
    right: Mask

    def __repr__(self) -> str:
        return f"({self.left!r} | {self.right!r})"

    def _bind(self, sizes: Sizes, framework: Framework) -> Mask:
        return Either(_bind_alternative(self.left, sizes, framework), _bind_alternative(self.right, sizes, framework))

    def _sees(self, at: ScoreIndices) -> Array:
        return self.left._sees(at) | self.right._sees(at)


def check_mask(mask: object) -> Mask:
    if not isinstance(mask, Mask):
        raise TypeError(
            f"expected a mask from headwise.masks; got {type(mask).__name__}. Wrap booleans in masks.allow "
            "(True is seen) or masks.block (True is hidden), after .bool() for zeros and ones. Pass other numbers, "
            "which are to be added, as score_bias"
        )
    return mask


def leaves(mask: Mask) -> list[Mask]:
    """The masks that `mask` joins with `&` and `|`."""
    return leaves(mask.left) + leaves(mask.right) if isinstance(mask, (Both, Either)) else [mask]


def _bind_alternative(mask: Mask, sizes: Sizes, framework: Framework) -> Mask:
    """Bind a side of `|`. There lengths(n) may exceed the number of keys, as early in decoding."""
    if isinstance(mask, Both):
        return Both(_bind_alternative(mask.left, sizes, framework), _bind_alternative(mask.right, sizes, framework))
    return mask if isinstance(mask, KeyLengths) and is_integer(mask.counts) else mask._bind(sizes, framework)


def check_counts(extremes: tuple[int, int] | None, what: str, most: int) -> None:
    if extremes is not None and (extremes[0] < 0 or extremes[1] > most):
        wrong = extremes[0] if extremes[0] < 0 else extremes[1]
        raise ValueError(f"lengths must be from 0 to the number of {what}, {most}; got {wrong}")


def _per_key(value: Array, name: str, sizes: Sizes, framework: Framework) -> Array:
    array = framework.convert(value, name)
    if array.ndim == 1 and not sizes.leading:
        array = array[None]
    return per_sample(array, name, sizes, framework, sizes.keys)


def pick(array: Array, *indices: Array) -> Array:
    """Index `array`, where an axis of size 1 serves every index and adds nothing to the result's size."""
    return array[tuple(0 if size == 1 else index for size, index in zip(array.shape, indices, strict=True))]


def _summary(value: object) -> str:
    if hasattr(value, "shape"):
        return f"<{' x '.join(map(str, value.shape))} {element_kind(value)}>"
    text = repr(value)
    return text if len(text) <= 40 else text[:37] + "..."
