"""`mx.fast.scaled_dot_product_attention`, with what it lacks for empty rows and huge biases."""

import math
from functools import partial

import mlx.core as mx

from headwise import mask_terms
from headwise.masks import Mask, Window
from headwise.mlx import formula
from headwise.mlx.call import Call, on_cpu


def serves(call: Call) -> bool:
    if call.dropout or call.softcap is not None or call.score_weight is not None or not (call.q.size and call.v.size):
        return False
    if call.q.dtype == mx.float64:  # MLX rounds the scale to float32
        return False
    # A head has one sink logit for all its rows, so it cannot move with each row's bias, as a GPU needs.
    return call.sink_logits is None or not _is_biased(call) or on_cpu()


def attend(call: Call) -> mx.array:
    if call.q.dtype == mx.float32 or not on_cpu():
        return _attend(call)
    # On a CPU, MLX keeps the scores in the inputs' type. In float16 they overflow, and hidden keys can then win.
    q, k, v = (array.astype(mx.float32) for array in (call.q, call.k, call.v))
    return _attend(call._replace(q=q, k=k, v=v)).astype(call.q.dtype)


def _attend(call: Call) -> mx.array:
    q, k, v = call.q, call.k, call.v
    sinks = None if call.sink_logits is None else call.sink_logits.astype(q.dtype)
    kernel = partial(mx.fast.scaled_dot_product_attention, scale=call.scale, sinks=sinks)
    queries, keys = q.shape[2], k.shape[2]
    mask = mask_terms.joined(mask_terms.terms_of(call.mask, call.offset, queries, keys))
    if _is_biased(call):
        q, bias, empty = _bias(call, mask)
        return mx.where(empty, 0, kernel(q, k, v, mask=bias))
    if mask is None:
        return kernel(q, k, v)
    if isinstance(mask, Window) and isinstance(call.offset, int) and mask.after is not None:
        # MLX's own causal mask and window put the last query at the last key; then no row is empty.
        span = -1 if mask.before is None else mask.before + mask.after + 1
        if call.offset + mask.after == keys - queries >= 0:
            return kernel(q, k, v, mask="causal", window_size=span)
    visible = mask_terms.booleans(mask, formula.place(call))
    visible = visible if visible.ndim else visible[None]
    empty = ~visible.any(-1, keepdims=True)
    return mx.where(empty, 0, kernel(q, k, v, mask=visible | empty))


def _is_biased(call: Call) -> bool:
    return call.score_bias is not None or call.alibi is not None


def _bias(call: Call, mask: Mask | None) -> tuple[mx.array, mx.array, mx.array]:
    """The queries and the additive mask to pass, and the rows that see no key."""
    q, at = call.q, formula.place(call)
    added = formula.bias(call, at)
    assert added is not None
    bias = added.astype(mx.float32)
    if mask is not None:
        bias = mx.where(mask_terms.booleans(mask, at), bias, -math.inf)
    top = mx.stop_gradient(bias).max(-1, keepdims=True)
    empty = top == -math.inf
    if not on_cpu():  # the lowest float would overflow in half precision, or when the kernel scales it by log2(e)
        bias = bias - top
        q = q * (mx.abs(top) <= 1 / mx.finfo(mx.float32).eps)  # a larger bias would have left nothing of q . k
    return q, mx.where(empty, 0, bias).astype(q.dtype), empty
