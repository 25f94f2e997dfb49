"""Checks on a call's shapes and numbers, shared by every framework.

Axis letters: B samples, H query heads, G key-value heads, Q queries, K keys, D head size, Dv value head size.
Backends see one batch axis: the caller's leading axes, flattened.
"""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeGuard

Array = Any  # a torch tensor or an MLX array: they share their operators, but no type


class Shaped(Protocol):
    """A torch tensor, or a NumPy or MLX array, as a caller passes it."""

    @property
    def shape(self) -> Sequence[int]: ...


Numbers: TypeAlias = Shaped | Sequence["float | Numbers"]
Offset: TypeAlias = int | Numbers | None
Selection: TypeAlias = int | slice | Numbers | None


class Framework(Protocol):
    """The little that the checks need from torch or MLX, for a call with one device and dtype."""

    def convert(self, value: object, name: str) -> Array:
        """`value` as an array on the call's device, with any integer type widened to a signed one."""

    def floats(self, value: object, name: str) -> Array:
        """`value` as a floating-point array on the call's device."""

    def for_sums(self, array: Array) -> Array:
        """`array` in the type that the call's sums run in."""

    def is_float64(self, array: Array) -> bool: ...

    def broadcast_to(self, array: Array, shape: Sequence[int]) -> Array: ...

    def extremes(self, array: Array) -> tuple[int, int] | None:
        """The least and greatest element, or None where reading them would stall a device or break a trace."""


class Sizes(NamedTuple):
    leading: tuple[int, ...]
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head_dim: int

    def samples(self) -> int:
        return self.leading[0] if self.leading else 1


def check_sizes(q: Sequence[int], k: Sequence[int], v: Sequence[int] | None) -> Sizes:
    """Check the shapes of q, k and v against each other. Leading axes of size 1 broadcast."""
    value = k if v is None else v
    if len(q) < 3 or len(k) != len(q) or len(value) != len(q):
        raise _mismatch("q [..., H, Q, D], k [..., G, K, D] and v [..., G, K, Dv] of one rank, at least 3", q, k, v)
    *leading, heads, queries, head_dim = q
    *key_leading, kv_heads, keys, key_dim = k
    *value_leading, value_heads, values, _ = value
    if key_dim != head_dim:
        raise _mismatch("q and k with the same head size (last axis)", q, k, v)
    if value_heads != kv_heads or values != keys:
        raise _mismatch("k and v with the same number of heads and of keys", q, k, v)
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads):
        raise _mismatch(f"the {heads} query heads to be a multiple of the {kv_heads} key-value heads", q, k, v)
    if key_leading != leading or value_leading != leading:
        for axis, others in enumerate(zip(key_leading, value_leading, strict=True)):
            for size in others:
                if leading[axis] == 1:
                    leading[axis] = size
                elif size != 1 and size != leading[axis]:
                    raise _mismatch("leading (batch) axes that are equal or 1", q, k, v)
    return Sizes(tuple(leading), heads, kv_heads, queries, keys, head_dim)


def _mismatch(expected: str, q: Sequence[int], k: Sequence[int], v: Sequence[int] | None) -> ValueError:
    return ValueError(f"expected {expected}; got q {list(q)}, k {list(k)}" + ("" if v is None else f", v {list(v)}"))


def element_kind(value: object) -> str:
    """What an array, a number or nested lists hold: "bool", "int", "float", "empty", or else a type's name."""
    if isinstance(value, (list, tuple, range)):
        kinds = {element_kind(item) for item in value} - {"empty"}
        widest = sorted(kinds - {"bool", "int"}) or sorted(kinds, reverse=True)
        return widest[0] if widest else "empty"
    if isinstance(value, (int, float)):
        return "bool" if isinstance(value, bool) else "int" if isinstance(value, int) else "float"
    name = str(value.dtype) if hasattr(value, "dtype") else type(value).__name__
    lowered = name.lower()
    return "bool" if "bool" in lowered else "int" if "int" in lowered else "float" if "float" in lowered else name


def is_integer(value: object) -> TypeGuard[int]:
    """Whether `value` is one whole number, concrete or symbolic (as in torch.export)."""
    kind = type(value)
    return kind is int or kind.__name__ == "SymInt" or (kind is not bool and isinstance(value, Integral))


def check_number(value: float, name: str) -> float:
    if isinstance(value, bool) or not (isinstance(value, Real) or type(value).__name__ == "SymFloat"):
        raise TypeError(f"{name} must be a number; got {type(value).__name__}")
    number = float(value)
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} must be finite; got {value}")
    return number


def check_scale(scale: float | None, head_dim: int) -> float:
    if scale is None:
        return head_dim**-0.5 if head_dim else 1.0
    return check_number(scale, "scale")


def check_softcap(softcap: float) -> float:
    cap = check_number(softcap, "softcap")
    if cap <= 0:
        raise ValueError(f"softcap must be positive, or None for no cap; got {softcap}")
    if not 1e-37 <= cap <= 1e38:  # kernels hold the cap and its inverse in float32
        raise ValueError(f"softcap must be from 1e-37 to 1e38, or None for no cap; got {softcap}")
    return cap


def check_probability(value: float, name: str) -> float:
    probability = check_number(value, name)
    if not 0 <= probability <= 1:
        raise ValueError(f"{name} must be a probability from 0 to 1; got {value}")
    return probability


def check_offset(offset: Offset, sizes: Sizes, framework: Framework) -> int | Array:
    """The position of query 0 among the keys: an int, or an array [batch or 1]."""
    if offset is None:
        start: Array = sizes.keys - sizes.queries
        return start if isinstance(start, int) or is_integer(start) else start[None]  # torch.jit.trace gives tensors
    if is_integer(offset):
        if not isinstance(offset, Integral):
            return offset
        if not -(2**63) <= int(offset) < 2**63:
            raise ValueError(f"offset must fit in 64 bits; got {offset}")
        return offset if isinstance(offset, int) else int(offset)
    if element_kind(offset) not in ("int", "empty"):
        raise TypeError(f"offset must be an int or [B] integers; got {element_kind(offset)}")
    array = framework.convert(offset, "offset")
    return per_sample(array[None] if array.ndim == 0 else array, "offset", sizes, framework)


def per_sample(array: Array, name: str, sizes: Sizes, framework: Framework, *trailing: int) -> Array:
    """Check that `array` is [B or 1, *trailing], and repeat it over the other leading axes."""
    shape = list(array.shape)
    if len(shape) != 1 + len(trailing) or shape[1:] != list(trailing) or not _fits(shape[0], sizes.samples()):
        raise ValueError(f"expected {name} of shape {[sizes.samples(), *trailing]}; got {shape}")
    if len(sizes.leading) < 2:
        return array
    spread = array.reshape((shape[0], *[1] * (len(sizes.leading) - 1), *trailing))
    return _flatten_leading(spread, sizes, framework)


def per_score(array: Array, name: str, sizes: Sizes, framework: Framework) -> Array:
    """Check a mask or bias against the scores, and give it their four axes; any of these may be 1."""
    full = [*sizes.leading, sizes.heads, sizes.queries, sizes.keys]
    shape = list(array.shape)
    if len(shape) not in (2, len(full)) or not all(map(_fits, shape, full[-len(shape) :])):
        raise ValueError(
            f"expected {name} of shape [Q, K] = {full[-2:]}, or the scores' full shape {full} with 1 for any axis "
            f"to broadcast; got {shape}"
        )
    if len(shape) < 4:
        return array[None, None] if len(shape) == 2 else array[None]
    return array if len(shape) == 4 else _flatten_leading(array, sizes, framework)


def check_not_boolean(value: object, name: str) -> None:
    if element_kind(value) == "bool":
        raise TypeError(f"{name} takes numbers; got booleans, which belong in masks.allow or masks.block")


def per_head(array: Array, name: str, *shape: int) -> Array:
    if list(array.shape) != list(shape):
        raise ValueError(f"expected {name} of shape {list(shape)}, one for each query head; got {list(array.shape)}")
    return array


def _fits(size: int, wanted: int) -> bool:
    return size == wanted or size == 1


def _flatten_leading(array: Array, sizes: Sizes, framework: Framework) -> Array:
    rank = len(sizes.leading)
    trailing = tuple(array.shape[rank:])
    if all(size == 1 for size in array.shape[:rank]):
        return array.reshape((1, *trailing))
    return framework.broadcast_to(array, (*sizes.leading, *trailing)).reshape((math.prod(sizes.leading), *trailing))


def check_selection(chosen: Selection, name: str, count: int) -> list[int]:
    """The indices that an int, a slice, or a list or array of integers picks along an axis of `count`."""
    if isinstance(chosen, slice):
        return list(range(count)[chosen])
    picked = getattr(chosen, "tolist", lambda: chosen)()
    indices: list = list(picked) if isinstance(picked, Sequence) else [picked]
    for index in indices:
        if not is_integer(index):
            raise TypeError(f"{name} takes an int, a slice or a list of ints; got {index!r}")
        if not -count <= index < count:
            raise ValueError(f"{name} has the index {index}, but there are only {count}")
    return [int(index) % count for index in indices]
