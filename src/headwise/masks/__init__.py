"""Which keys each query sees.

Combine masks with `&` and `|`. Query i stands at key position p = i + offset, and padding never shifts positions.

>>> causal() & (window(255) | lengths(4))
(causal() & (window(255, 0) | lengths(4)))
"""

from numbers import Integral

from headwise.masks.kinds import Both, Dense, Documents, Either, KeyLengths, Mask, Padding, QueryLengths, Window
from headwise.masks.shapes import Array, Numbers, element_kind, is_integer

__all__ = ["Mask", "allow", "block", "causal", "documents", "lengths", "padding", "window"]

# A reach this long is unbounded in effect, and adding an index to it cannot overflow 64 bits.
_FARTHEST = 2**62

# Pickles and exported programs name the classes as members of this module.
for _kind in (Mask, Window, KeyLengths, QueryLengths, Padding, Documents, Dense, Both, Either):
    _kind.__module__ = __name__


def causal() -> Mask:
    """Keys up to the query's position."""
    return Window(None, 0)


def window(before: int | None, after: int | None = 0) -> Mask:
    """The query's own position, `before` keys back and `after` keys ahead. None is unbounded."""
    return Window(_reach(before, "before"), _reach(after, "after"))


def lengths(keys: int | Numbers | None, queries: int | Numbers | None = None) -> Mask:
    """The first `keys` keys: an int, [B] or [B, Q].

    With `queries` [B], later rows see nothing and cost nothing; `keys` may then be None.
    """
    if queries is None:
        return KeyLengths(_counts(keys, "lengths"))
    rows = QueryLengths(_counts(queries, "query lengths"))
    return rows if keys is None else lengths(keys) & rows


def padding(keep: Numbers) -> Mask:
    """The keys where `keep` [B, K] is True or 1, as in a tokenizer's attention mask."""
    return Padding(_held(keep, "padding", "booleans or 0/1 integers", ("bool", "int")))


def documents(ids: Numbers) -> Mask:
    """The keys whose id in `ids` [B, K] equals the id at the query's position."""
    return Documents(_held(ids, "documents", "integer ids", ("int",)))


def allow(t: Numbers) -> Mask:
    """The pairs where `t` is True. It is [Q, K], or has the scores' full rank with 1s to broadcast."""
    return Dense(_flags(t, "allow"), False)


def block(t: Numbers) -> Mask:
    """The pairs where `t` is False. It is [Q, K], or has the scores' full rank with 1s to broadcast."""
    return Dense(_flags(t, "block"), True)


def _reach(value: object, name: str) -> int | None:
    if value is None:
        return None
    if not is_integer(value):
        raise TypeError(f"a window's `{name}` must be an int or None; got {type(value).__name__}")
    if value < 0:
        raise ValueError(f"a window's `{name}` must not be negative (None is unbounded); got {value}")
    return min(int(value), _FARTHEST)


def _counts(value: object, name: str) -> object:
    if not is_integer(value):
        return _held(value, name, "integers", ("int",))
    if value < 0:
        raise ValueError(f"{name} must not be negative; got {value}")
    return min(int(value), _FARTHEST) if isinstance(value, Integral) else value


def _flags(value: object, name: str) -> object:
    cure = "pass numbers to add as score_bias"
    if element_kind(value) in ("int", "float") and _is_zeros_and_ones(value):  # as a bias they would hide nothing
        cure = "convert zeros and ones with .bool(), or with != 0"
    return _held(value, name, f"booleans ({cure})", ("bool",))


def _is_zeros_and_ones(value: Array) -> bool:
    if isinstance(value, (list, tuple, range)):
        return all(map(_is_zeros_and_ones, value))
    fits = (value == 0) | (value == 1)
    try:
        return bool(fits if isinstance(fits, bool) else fits.all())
    except (RuntimeError, ValueError):  # a trace has no values, and this advice is the harmless one
        return True


def _held(value: object, name: str, expected: str, kinds: tuple[str, ...]) -> object:
    kind = element_kind(value)
    if kind != "empty" and kind not in kinds:
        raise TypeError(f"{name} takes {expected}; got {getattr(value, 'dtype', kind)}")
    return _frozen(value)


def _frozen(value: object) -> object:
    return tuple(_frozen(item) for item in value) if isinstance(value, (list, tuple)) else value
