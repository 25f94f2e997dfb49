"""One checked attention call on MLX arrays."""

import math
import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from headwise.masks import Mask, check_mask, shapes

_DTYPES = (mx.float32, mx.bfloat16, mx.float16, mx.float64)


class Call(NamedTuple):
    """The arguments with one batch axis. Shapes are as in `headwise.backends.call.Call`."""

    q: mx.array
    k: mx.array
    v: mx.array
    mask: Mask | None
    offset: int | mx.array
    scale: float
    softcap: float | None
    score_bias: mx.array | None
    alibi: mx.array | None
    sink_logits: mx.array | None
    score_weight: mx.array | None
    dropout: float
    leading: tuple[int, ...]

    def unflatten(self, result: mx.array) -> mx.array:
        return result if len(self.leading) == 1 else result.reshape((*self.leading, *result.shape[1:]))


def sum_dtype(dtype: mx.Dtype) -> mx.Dtype:
    return mx.float64 if dtype == mx.float64 else mx.float32


def on_cpu() -> bool:
    return mx.default_device().type == mx.cpu


class MlxFramework:
    def convert(self, value: Any, name: str) -> mx.array:
        array = _array(value, name, None)
        return array if array.dtype in (mx.bool_, mx.int32, mx.int64) else array.astype(mx.int64)

    def broadcast_to(self, array: mx.array, shape: Sequence[int]) -> mx.array:
        return mx.broadcast_to(array, shape)

    def extremes(self, array: mx.array) -> tuple[int, int] | None:
        if not (array.size and on_cpu()):
            return None
        try:
            values = np.asarray(array.tolist())
        except ValueError:  # mx.compile or mx.vmap is tracing, so there are no values yet
            return None
        return int(values.min()), int(values.max())


_FRAMEWORK = MlxFramework()


def _check_array(value: Any, name: str) -> mx.array:
    if not isinstance(value, mx.array):
        raise TypeError(f"{name} must be an mlx.core.array; got {type(value).__name__}")
    return value


def check_call(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    mask: Mask | None,
    offset: Any,
    scale: float | None = None,
    softcap: float | None = None,
    score_bias: Any = None,
    alibi: Any = None,
    sink_logits: Any = None,
    dropout: float = 0.0,
    score_weight: Any = None,
) -> Call:
    dtypes = _check_array(q, "q").dtype, _check_array(k, "k").dtype, _check_array(v, "v").dtype
    if not dtypes[0] == dtypes[1] == dtypes[2] or dtypes[0] not in _DTYPES:
        raise TypeError(f"q, k and v must share one floating-point dtype; got {', '.join(map(str, dtypes))}")
    given = q.shape, k.shape, v.shape
    sizes = shapes.check_sizes(*given)
    if len(sizes.leading) != 1 or not given[0][0] == given[1][0] == given[2][0]:
        q, k, v = (_with_one_batch_axis(array, sizes.leading) for array in (q, k, v))
    if score_bias is not None:
        score_bias = shapes.per_score(_floats(score_bias, "score_bias", q), "score_bias", sizes, _FRAMEWORK)
        if score_bias.dtype == mx.float64 != q.dtype:
            raise TypeError(f"score_bias must be float32 or narrower when q is {q.dtype}; got float64")
    return Call(
        q,
        k,
        v,
        None if mask is None else check_mask(mask)._bind(sizes, _FRAMEWORK),
        shapes.check_offset(offset, sizes, _FRAMEWORK),
        shapes.check_scale(scale, sizes.head_dim),
        None if softcap is None else shapes.check_softcap(softcap),
        score_bias,
        None if alibi is None else _per_head(alibi, "alibi", q, sizes.heads),
        None if sink_logits is None else _per_head(sink_logits, "sink_logits", q, sizes.heads),
        None if score_weight is None else _per_head(score_weight, "w", q, sizes.heads, sizes.head_dim),
        0.0 if type(dropout) is float and dropout == 0.0 else shapes.check_probability(dropout, "dropout"),
        sizes.leading,
    )


def _array(value: Any, name: str, dtype: mx.Dtype | None) -> mx.array:
    if isinstance(value, mx.array):
        return value
    if hasattr(value, "requires_grad"):
        raise TypeError(f"{name} must be an MLX array, a NumPy array or lists; got a torch tensor")
    try:
        array = np.array(value, order="C")  # NumPy keeps 64-bit integers whole
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} must be an array, or lists of numbers of one shape: {error}") from None
    if array.dtype.kind not in "biuf" or (array.dtype.kind == "u" and (array >= 2**63).any()):
        raise ValueError(f"{name} must hold numbers that fit in 64 bits; got {reprlib.repr(value)}")
    return mx.array(array, dtype=dtype)


def _floats(value: Any, name: str, q: mx.array) -> mx.array:
    if shapes.element_kind(value) == "bool":
        raise TypeError(f"{name} takes numbers; got booleans, which belong in masks.allow or masks.block")
    array = _array(value, name, sum_dtype(q.dtype))
    if array.dtype not in _DTYPES:
        raise TypeError(f"{name} must have a floating-point dtype; got {array.dtype}")
    return array


def _per_head(value: Any, name: str, q: mx.array, *shape: int) -> mx.array:
    return shapes.per_head(_floats(value, name, q), name, *shape).astype(sum_dtype(q.dtype))


def _with_one_batch_axis(array: mx.array, leading: tuple[int, ...]) -> mx.array:
    trailing = array.shape[-3:]
    return mx.broadcast_to(array, (*leading, *trailing)).reshape((math.prod(leading), *trailing))
