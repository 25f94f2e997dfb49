"""The way into the core for an eager call whose arguments need no conversion, such as a decoding step.

Checking and routing in Python take longer than such a call does, and the core checks every shape and type anyway.
Whatever it refuses takes the usual way, which converts the arguments or explains the error.
"""

import math
from typing import Any

import torch
from torch import Tensor

from headwise.backends.call import is_eager, is_transformed
from headwise.backends.cpu import core, launch, program
from headwise.masks import Both, Dense, Documents, Either, KeyLengths, Padding, QueryLengths, Window

_is_autocasting = torch._C._is_any_autocast_enabled


def attend(q: Any, k: Any, v: Any, mask: Any, offset: Any, scale: Any, bias: Any) -> Tensor | None:
    """The output, or None if the call must take the usual way."""
    if not (is_eager(q) and q.is_cpu) or core.native is None or is_transformed() or _is_autocasting():
        return None
    tracks_gradients = torch.is_grad_enabled()
    for tensor in (q, k, v) if bias is None else (q, k, v, bias):
        if type(tensor) is not Tensor or tensor.is_neg() or (tracks_gradients and tensor.requires_grad):
            return None
    dtype = q.dtype
    if k.dtype is not dtype or v.dtype is not dtype:
        return None
    try:
        batch, heads, queries, width = q.shape
        _, _, keys, value_width = v.shape
        offset = keys - queries if offset is None else offset
        if type(offset) is not int or not (scale is None or (type(scale) is float and math.isfinite(scale))):
            return None
        if dtype in core.matrix_unit_dtypes and queries >= core.MATRIX_UNITS_PAY_FROM:
            return None
        words: list[int] = []
        operands: list[Tensor] = []
        if mask is not None:
            if not _is_ready(mask, queries, keys):
                return None
            program.encode(mask, words, operands)
            if operands and any(map(Tensor.is_neg, operands)):
                return None
        per_sample, per_head, per_query, step = q.stride()
        if step == 1 and value_width == width <= per_head <= per_sample and width <= per_query <= per_sample:
            output = torch.empty_like(q)  # the same layout as below, in half the time
        else:
            output = launch.empty_like(q, batch, heads, queries, value_width, dtype)
        inputs, scale = (q, k, v, bias, None, None, None, None), width**-0.5 if scale is None else scale
        core.native.run(launch.FORWARD, inputs, words, tuple(operands), offset, scale, 0.0, 0.0, 0, (output, None))
    except (ValueError, TypeError, RuntimeError, BufferError, ZeroDivisionError):
        return None
    return output


def _is_ready(mask: Any, queries: int, keys: int) -> bool:
    """Whether the core can take `mask` unbound, provided that it accepts its arrays."""
    kind = type(mask)
    if kind is Window:
        return True
    if kind is Both or kind is Either:
        return _is_ready(mask.left, queries, keys) and _is_ready(mask.right, queries, keys)
    if kind is Padding or kind is Documents:
        per_key = mask.keep if kind is Padding else mask.ids
        return type(per_key) is Tensor and per_key.shape[-1:] == (keys,)  # the core would broadcast a size of 1
    if kind is KeyLengths:
        return mask.counts <= keys if type(mask.counts) is int else _are_counts(mask.counts, keys)
    if kind is QueryLengths:
        return _are_counts(mask.counts, queries)
    return kind is Dense and type(mask.flags) is Tensor


def _are_counts(counts: Any, most: int) -> bool:
    if type(counts) is not Tensor or counts.ndim != 1 or not counts.is_cpu:
        return False
    values = counts.tolist()
    return min(values) >= 0 and max(values) <= most
