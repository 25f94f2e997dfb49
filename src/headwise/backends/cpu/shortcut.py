"""The way into the core for an eager call whose arguments need no conversion, such as a decoding step.

Checking and routing in Python take longer than such a call does, and the core checks every shape and type anyway.
Whatever it refuses takes the usual way, which converts the arguments or explains the error.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from headwise.backends.call import is_eager, is_transformed
from headwise.backends.cpu import core, launch, program
from headwise.masks import Both, Dense, Padding, Window


def attend(q: Any, k: Any, v: Any, mask: Any, offset: Any, scale: Any, bias: Any) -> Tensor | None:
    """The output, or None if the call must take the usual way."""
    if not is_eager(q) or core.native is None or is_transformed() or torch._C._is_any_autocast_enabled():
        return None
    tracks_gradients = torch.is_grad_enabled()
    for tensor in (q, k, v) if bias is None else (q, k, v, bias):
        if type(tensor) is not Tensor or not tensor.is_cpu or tensor.is_neg():
            return None
        if tracks_gradients and tensor.requires_grad:
            return None
    dtype = q.dtype
    if k.dtype is not dtype or v.dtype is not dtype:
        return None
    try:
        batch, heads, queries, width = q.shape
        _, _, keys, value_width = v.shape
        offset = keys - queries if offset is None else offset
        scale = width**-0.5 if scale is None else scale
        if type(offset) is not int or type(scale) is not float or not math.isfinite(scale):
            return None
        if dtype in core.matrix_unit_dtypes and queries >= core.MATRIX_UNITS_PAY_FROM:
            return None
        words: list[int] = []
        operands: list[Tensor] = []
        if mask is not None:
            if not _is_ready(mask, keys):
                return None
            program.encode(mask, words, operands)
        inputs = [
            to_dlpack(q),
            to_dlpack(k),
            to_dlpack(v),
            None if bias is None else to_dlpack(bias),
            None,
            None,
            None,
            None,
        ]
        output = launch.empty_like(q, batch, heads, queries, value_width, dtype)
        capsules = operands and [to_dlpack(operand) for operand in operands]
        core.native.run(launch.FORWARD, inputs, words, capsules, offset, scale, 0.0, 0.0, 0, [to_dlpack(output), None])
    except (ValueError, TypeError, RuntimeError, BufferError, ZeroDivisionError):
        return None
    return output


def _is_ready(mask: Any, keys: int) -> bool:
    """Whether the core can take `mask` unbound, provided that it accepts its arrays."""
    kind = type(mask)
    if kind is Both:
        return _is_ready(mask.left, keys) and _is_ready(mask.right, keys)
    if kind is Padding:
        return type(mask.keep) is Tensor and mask.keep.dtype is torch.bool and mask.keep.shape[1:] == (keys,)
    return kind is Window or (kind is Dense and type(mask.flags) is Tensor)
