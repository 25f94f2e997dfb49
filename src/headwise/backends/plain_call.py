"""Send an eager call straight to the C++ core if its arguments need no conversion, as in a decoding step.

Checking in Python takes longer than such a call does, and the core checks every shape and type anyway.
Whatever it refuses goes through `check_call`, which converts the arguments or explains the error.
"""

import math

import torch
from torch import Tensor

from headwise.backends.call import extremes_of, is_eager
from headwise.backends.cpu import core, launch, program
from headwise.backends.routing import goes_to_core
from headwise.masks.kinds import (
    Both,
    Dense,
    Documents,
    Either,
    KeyLengths,
    Mask,
    Padding,
    QueryLengths,
    Window,
    check_counts,
)
from headwise.masks.shapes import Numbers, Offset

_is_autocasting = torch._C._is_any_autocast_enabled


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask | None, offset: Offset, scale: float | None, bias: Numbers | None
) -> Tensor | None:
    """The output, or None if the call must be checked and routed."""
    if not is_eager(q) or _is_autocasting():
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
        if not goes_to_core(q):
            return None
        words: list[int] = []
        operands: list[Tensor] = []
        if mask is not None:
            if not _is_ready(mask, queries, keys):
                return None
            program.encode(mask, words, operands)
            if operands and any(map(Tensor.is_neg, operands)):
                return None
        output = launch.empty_like(q, batch, heads, queries, value_width, dtype)
        inputs, scale = (q, k, v, bias, None, None, None, None), width**-0.5 if scale is None else scale
        core.native.run(launch.FORWARD, inputs, words, tuple(operands), offset, scale, 0.0, 0.0, 0, (output, None))
    except (ValueError, TypeError, RuntimeError, BufferError, ZeroDivisionError):
        return None
    return output


def _is_ready(mask: Mask, queries: int, keys: int) -> bool:
    """Whether the core can take `mask` unbound, provided that it accepts its arrays. It would clamp a wrong length."""
    if type(mask) is Window:
        return True
    if type(mask) is Both or type(mask) is Either:
        return _is_ready(mask.left, queries, keys) and _is_ready(mask.right, queries, keys)
    if type(mask) is Padding or type(mask) is Documents:
        per_key = mask.keep if type(mask) is Padding else mask.ids  # type: ignore[union-attr]
        return type(per_key) is Tensor and per_key.shape[-1:] == (keys,)  # the core would broadcast a size of 1
    if type(mask) is KeyLengths or type(mask) is QueryLengths:
        counts, of_keys = mask.counts, type(mask) is KeyLengths
        if type(counts) is Tensor and counts.ndim == 1 and counts.is_cpu:
            extremes = extremes_of(counts)
        elif type(counts) is int and of_keys:
            extremes = counts, counts
        else:
            return False
        check_counts(extremes, "keys" if of_keys else "queries", keys if of_keys else queries)
        return True
    return type(mask) is Dense and type(mask.flags) is Tensor
