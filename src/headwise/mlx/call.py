"""The checks on a call that are MLX's own."""

import reprlib
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import mlx.core as mx
import numpy as np

from headwise.masks import shapes
from headwise.masks.call import Call as GenericCall
from headwise.masks.call import bind_call

Call: TypeAlias = GenericCall[mx.array]

_DTYPES = (mx.float32, mx.bfloat16, mx.float16, mx.float64)


def sum_dtype(dtype: mx.Dtype) -> mx.Dtype:
    return mx.float64 if dtype == mx.float64 else mx.float32


def on_cpu() -> bool:
    return mx.default_device().type == mx.cpu


class MlxFramework:
    def __init__(self, q: mx.array) -> None:
        self.q = q

    def convert(self, value: object, name: str) -> mx.array:
        array = _array(value, name, None)
        return array if array.dtype in (mx.bool_, mx.int32, mx.int64) else array.astype(mx.int64)

    def floats(self, value: object, name: str) -> mx.array:
        shapes.check_not_boolean(value, name)
        array = _array(value, name, sum_dtype(self.q.dtype))
        if array.dtype not in _DTYPES:
            raise TypeError(f"{name} must have a floating-point dtype; got {array.dtype}")
        return array

    def for_sums(self, array: mx.array) -> mx.array:
        return array.astype(sum_dtype(self.q.dtype))

    def is_float64(self, array: mx.array) -> bool:
        return array.dtype == mx.float64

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


def _check_array(value: object, name: str) -> mx.array:
    if not isinstance(value, mx.array):
        raise TypeError(f"{name} must be an mlx.core.array; got {type(value).__name__}")
    return value


def _check_arrays(q: mx.array, k: mx.array, v: Any) -> tuple[MlxFramework, mx.array, mx.array, mx.array]:
    dtypes = _check_array(q, "q").dtype, _check_array(k, "k").dtype, _check_array(v, "v").dtype
    if not dtypes[0] == dtypes[1] == dtypes[2] or dtypes[0] not in _DTYPES:
        raise TypeError(f"q, k and v must share one floating-point dtype; got {', '.join(map(str, dtypes))}")
    return MlxFramework(q), q, k, v


check_call = partial(bind_call, _check_arrays)


def _array(value: object, name: str, dtype: mx.Dtype | None) -> mx.array:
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
