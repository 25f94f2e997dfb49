"""Which keys each query sees.

Combine masks with `&` and `|`. Query i stands at key position p = i + offset, and padding never shifts positions.

>>> causal() & (window(255) | lengths(4))
(causal() & (window(255, 0) | lengths(4)))
"""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

from headwise.masks.shapes import Array, Framework, Sizes, element_kind, is_integer, per_sample, per_score

__all__ = ["Mask", "allow", "block", "causal", "documents", "lengths", "padding", "window"]

# A reach this long is unbounded in effect, and adding an index to it cannot overflow 64 bits.
_FARTHEST = 2**62


class Place(NamedTuple):
    """Integer arrays that broadcast against each other; `offset` is the sample's, and may be an int."""

    sample: Array
    head: Array
    query: Array
    key: Array
    offset: Any


class Mask:
    """The type of every mask. Make one with the functions of `headwise.masks`."""

    def __and__(self, other: Mask) -> Mask:
        return Both(self, check_mask(other))

    def __or__(self, other: Mask) -> Mask:
        return Either(self, check_mask(other))

    def __rand__(self, other: Any) -> Mask:
        return check_mask(other) & self

    def __ror__(self, other: Any) -> Mask:
        return check_mask(other) | self

    def __bool__(self) -> bool:
        raise TypeError("a mask has no truth value: combine masks with & and |, and test for one with `is not None`")

    def _bind(self, sizes: Sizes, framework: Framework) -> Mask:
        """Check this mask against a call, and return it with the framework's arrays over the flattened batch."""
        raise NotImplementedError

    def _sees(self, at: Place) -> Array:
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

    def _sees(self, at: Place) -> Array:
        # The offset stands alone on its side, since it may be as large as 64 bits allow.
        ahead = at.key - at.query
        if self.before is None:
            return at.key >= 0 if self.after is None else ahead - self.after <= at.offset
        recent = ahead + self.before >= at.offset
        return recent if self.after is None else recent & (ahead - self.after <= at.offset)


@dataclass(frozen=True, eq=False, repr=False)
class KeyLengths(Mask):
    counts: Any  # once bound: an int, or [batch or 1, Q or 1]

    def __repr__(self) -> str:
        return f"lengths({_brief(self.counts)})"

    def _bind(self, sizes: Sizes, framework: Framework) -> Mask:
        if is_integer(self.counts):
            if isinstance(self.counts, int):
                _check_counts((self.counts, self.counts), "keys", sizes.keys)
            return self
        counts = framework.convert(self.counts, "lengths")
        _check_counts(framework.extremes(counts), "keys", sizes.keys)
        if counts.ndim < 2:
            return KeyLengths(per_sample(counts.reshape((-1,)), "lengths", sizes, framework)[:, None])
        return KeyLengths(per_sample(counts, "lengths for each query", sizes, framework, sizes.queries))

    def _sees(self, at: Place) -> Array:
        return at.key < (self.counts if is_integer(self.counts) else _pick(self.counts, at.sample, at.query))


@dataclass(frozen=True, eq=False, repr=False)
class QueryLengths(Mask):
    counts: Any  # once bound: [batch or 1]

    def __repr__(self) -> str:
        return f"lengths(None, queries={_brief(self.counts)})"

    def _bind(self, sizes: Sizes, framework: Framework) -> Mask:
        counts = framework.convert(self.counts, "query lengths")
        _check_counts(framework.extremes(counts), "queries", sizes.queries)
        return QueryLengths(per_sample(counts[None] if counts.ndim == 0 else counts, "query lengths", sizes, framework))

    def _sees(self, at: Place) -> Array:
        return at.query < _pick(self.counts, at.sample)


@dataclass(frozen=True, eq=False, repr=False)
class Padding(Mask):
    keep: Any  # once bound: booleans [batch or 1, K]

    def __repr__(self) -> str:
        return f"padding({_brief(self.keep)})"

    def _bind(self, sizes: Sizes, framework: Framework) -> Mask:
        keep = _per_key(self.keep, "padding", sizes, framework)
        if element_kind(keep) == "bool":
            return Padding(keep)
        extremes = framework.extremes(keep)
        if extremes is not None and (extremes[0] < 0 or extremes[1] > 1):
            raise ValueError(f"padding takes 1 to keep a key and 0 to hide it; got {extremes[0]} to {extremes[1]}")
        return Padding(keep != 0)

    def _sees(self, at: Place) -> Array:
        return _pick(self.keep, at.sample, at.key)


@dataclass(frozen=True, eq=False, repr=False)
class Documents(Mask):
    ids: Any  # once bound: integers [batch or 1, K]

    def __repr__(self) -> str:
        return f"documents({_brief(self.ids)})"

    def _bind(self, sizes: Sizes, framework: Framework) -> Mask:
        ids = _per_key(self.ids, "documents", sizes, framework)
        return KeyLengths(0) if sizes.keys == 0 else Documents(ids)

    def _sees(self, at: Place) -> Array:
        position = at.query + at.offset
        placed = (position >= 0) & (position < self.ids.shape[1])
        return placed & (_pick(self.ids, at.sample, position * placed) == _pick(self.ids, at.sample, at.key))


@dataclass(frozen=True, eq=False, repr=False)
class Dense(Mask):
    flags: Any  # once bound: booleans [batch or 1, H or 1, Q or 1, K or 1]
    true_blocks: bool

    @property
    def name(self) -> str:
        return "block" if self.true_blocks else "allow"

    def __repr__(self) -> str:
        return f"{self.name}({_brief(self.flags)})"

    def _bind(self, sizes: Sizes, framework: Framework) -> Mask:
        name = f"the argument of {self.name}"
        flags = framework.convert(self.flags, name)
        if element_kind(flags) != "bool":  # an empty list has no type of its own
            flags = flags != 0
        return Dense(per_score(flags, name, sizes, framework), self.true_blocks)

    def _sees(self, at: Place) -> Array:
        flags = _pick(self.flags, at.sample, at.head, at.query, at.key)
        return ~flags if self.true_blocks else flags


@dataclass(frozen=True, eq=False, repr=False)
class Both(Mask):
    left: Mask
    right: Mask

    def __repr__(self) -> str:
        return f"({self.left!r} & {self.right!r})"

    def _bind(self, sizes: Sizes, framework: Framework) -> Mask:
        return Both(self.left._bind(sizes, framework), self.right._bind(sizes, framework))

    def _sees(self, at: Place) -> Array:
        return self.left._sees(at) & self.right._sees(at)


@dataclass(frozen=True, eq=False, repr=False)
class Either(Mask):
    left: Mask
    right: Mask

    def __repr__(self) -> str:
        return f"({self.left!r} | {self.right!r})"

    def _bind(self, sizes: Sizes, framework: Framework) -> Mask:
        return Either(_bind_alternative(self.left, sizes, framework), _bind_alternative(self.right, sizes, framework))

    def _sees(self, at: Place) -> Array:
        return self.left._sees(at) | self.right._sees(at)


def causal() -> Mask:
    """Keys up to the query's position."""
    return Window(None, 0)


def window(before: int | None, after: int | None = 0) -> Mask:
    """The query's own position, `before` keys back and `after` keys ahead. None is unbounded."""
    return Window(_reach(before, "before"), _reach(after, "after"))


def lengths(keys: Any, queries: Any = None) -> Mask:
    """The first `keys` keys: an int, [B] or [B, Q].

    With `queries` [B], later rows see nothing and cost nothing; `keys` may then be None.
    """
    if queries is None:
        return KeyLengths(_counts(keys, "lengths"))
    rows = QueryLengths(_counts(queries, "query lengths"))
    return rows if keys is None else lengths(keys) & rows


def padding(keep: Any) -> Mask:
    """The keys where `keep` [B, K] is True or 1, as in a tokenizer's attention mask."""
    return Padding(_held(keep, "padding", "booleans or 0/1 integers", ("bool", "int")))


def documents(ids: Any) -> Mask:
    """The keys whose id in `ids` [B, K] equals the id at the query's position."""
    return Documents(_held(ids, "documents", "integer ids", ("int",)))


def allow(t: Any) -> Mask:
    """The pairs where `t` is True. It is [Q, K], or has the scores' full rank with 1s to broadcast."""
    return Dense(_held(t, "allow", "booleans (pass numbers to add as score_bias)", ("bool",)), False)


def block(t: Any) -> Mask:
    """The pairs where `t` is False. It is [Q, K], or has the scores' full rank with 1s to broadcast."""
    return Dense(_held(t, "block", "booleans (pass numbers to add as score_bias)", ("bool",)), True)


def check_mask(mask: Any) -> Mask:
    if not isinstance(mask, Mask):
        raise TypeError(
            f"expected a mask from headwise.masks; got {type(mask).__name__}. Wrap booleans in masks.allow "
            "(True is seen) or masks.block (True is hidden), and pass numbers to add as score_bias"
        )
    return mask


def _bind_alternative(mask: Mask, sizes: Sizes, framework: Framework) -> Mask:
    """Bind a side of `|`. There lengths(n) means "the first n keys", which a young cache may not hold yet."""
    if isinstance(mask, Both):
        return Both(_bind_alternative(mask.left, sizes, framework), _bind_alternative(mask.right, sizes, framework))
    return mask if isinstance(mask, KeyLengths) and is_integer(mask.counts) else mask._bind(sizes, framework)


def _reach(value: Any, name: str) -> int | None:
    if value is None:
        return None
    if not is_integer(value):
        raise TypeError(f"a window's `{name}` must be an int or None; got {type(value).__name__}")
    if value < 0:
        raise ValueError(f"a window's `{name}` must not be negative (None is unbounded); got {value}")
    return min(int(value), _FARTHEST)


def _counts(value: Any, name: str) -> Any:
    if not is_integer(value):
        return _held(value, name, "integers", ("int",))
    if value < 0:
        raise ValueError(f"{name} must not be negative; got {value}")
    return min(int(value), _FARTHEST) if isinstance(value, Integral) else value


def _check_counts(extremes: tuple[int, int] | None, what: str, most: int) -> None:
    if extremes is not None and (extremes[0] < 0 or extremes[1] > most):
        wrong = extremes[0] if extremes[0] < 0 else extremes[1]
        raise ValueError(f"lengths must be from 0 to the number of {what}, {most}; got {wrong}")


def _held(value: Any, name: str, expected: str, kinds: tuple[str, ...]) -> Any:
    kind = element_kind(value)
    if kind != "empty" and kind not in kinds:
        raise TypeError(f"{name} takes {expected}; got {getattr(value, 'dtype', kind)}")
    return _frozen(value)


def _frozen(value: Any) -> Any:
    return tuple(_frozen(item) for item in value) if isinstance(value, (list, tuple)) else value


def _per_key(value: Any, name: str, sizes: Sizes, framework: Framework) -> Array:
    array = framework.convert(value, name)
    if array.ndim == 1 and not sizes.leading:
        array = array[None]
    return per_sample(array, name, sizes, framework, sizes.keys)


def _pick(array: Array, *indices: Array) -> Array:
    """Index `array`, where an axis of size 1 serves every index and adds nothing to the result's size."""
    return array[tuple(0 if size == 1 else index for size, index in zip(array.shape, indices, strict=True))]


def _brief(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"<{' x '.join(map(str, value.shape))} {element_kind(value)}>"
    text = repr(value)
    return text if len(text) <= 40 else text[:37] + "..."
