"""`mx.fast.scaled_dot_product_attention`, with what it lacks for empty rows and huge biases."""

import functools
import math
from typing import Any

import mlx.core as mx

from headwise.masks import shapes
from headwise.masks.kinds import Both, Mask, Window
from headwise.masks.terms import booleans, joined, split_query_lengths, terms_of
from headwise.mlx import formula
from headwise.mlx.call import Call, on_cpu


def attend_plain(q: mx.array, k: mx.array, v: mx.array, mask: Mask | None, scale: float | None) -> mx.array | None:
    """The output of a call that MLX can take as it is, or None. The full checks would slow a small call by 10%."""
    if not (type(q) is type(k) is type(v) is mx.array and (scale is None or type(scale) is float)):
        return None
    dtype = q.dtype
    if not (dtype == k.dtype == v.dtype and _keeps_precision(dtype) and (mask is None or type(mask) is Window)):
        return None
    options = _plain_options(q.shape, k.shape, v.shape, None if mask is None else (mask.before, mask.after), scale)
    return None if options is None else mx.fast.scaled_dot_product_attention(q, k, v, **options)


def serves(call: Call) -> bool:
    if call.dropout or call.softcap is not None or call.score_weight is not None or not (call.q.size and call.v.size):
        return False
    if call.q.dtype == mx.float64:  # MLX rounds the scale to float32
        return False
    # A head has one sink logit for all its rows, so it cannot move with each row's bias, as a GPU needs.
    return call.sink_logits is None or not _is_biased(call) or on_cpu()


def attend(call: Call) -> mx.array:
    if _keeps_precision(call.q.dtype):
        return _attend(call)
    q, k, v = (array.astype(mx.float32) for array in (call.q, call.k, call.v))
    return _attend(call._replace(q=q, k=k, v=v)).astype(call.q.dtype)


def _keeps_precision(dtype: mx.Dtype) -> bool:
    # On a CPU, MLX keeps the scores in the inputs' type. In float16 they overflow, and hidden keys can then win.
    return dtype == mx.float32 or (dtype in (mx.bfloat16, mx.float16) and not on_cpu())


@functools.lru_cache(maxsize=64)
def _plain_options(
    q: tuple[int, ...],
    k: tuple[int, ...],
    v: tuple[int, ...],
    window: tuple[int | None, int | None] | None,
    scale: float | None,
) -> dict[str, Any] | None:
    """MLX's keywords for arrays of these shapes, or None if it cannot take them as they are."""
    sizes = shapes.check_sizes(q, k, v)
    if len(q) != 4 or not q[0] == k[0] == v[0] or 0 in q or 0 in v:
        return None
    queries, keys = sizes.queries, sizes.keys
    terms = terms_of(None if window is None else Window(*window), keys - queries, queries, keys)
    options = _mask_options(terms, keys - queries, keys - queries)
    return None if options is None else {"scale": shapes.check_scale(scale, sizes.head_dim), **options}


def _mask_options(terms: list[Mask], offset: int | mx.array, spare_keys: int) -> dict[str, Any] | None:
    """MLX's keywords for these terms, or None if they must be written out as booleans."""
    if not terms:
        return {}
    window = terms[0]
    if not (len(terms) == 1 and isinstance(window, Window) and isinstance(offset, int) and window.after is not None):
        return None
    # MLX's own causal mask and window put the last query at the last key; then no row is empty.
    if not offset + window.after == spare_keys >= 0:
        return None
    return {"mask": "causal"} | ({} if window.before is None else {"window_size": window.before + window.after + 1})


def _attend(call: Call) -> mx.array:
    q, k, v = call.q, call.k, call.v
    sinks = None if call.sink_logits is None else call.sink_logits.astype(q.dtype)
    kernel = functools.partial(mx.fast.scaled_dot_product_attention, scale=call.scale, sinks=sinks)
    queries, keys = q.shape[2], k.shape[2]
    rows, terms = split_query_lengths(terms_of(call.mask, call.offset, queries, keys))
    if _is_biased(call):
        q, bias, empty = _bias(call, joined(terms))
        output = mx.where(empty, 0, kernel(q, k, v, mask=bias))
    elif (options := _mask_options(terms, call.offset, keys - queries)) is not None:
        output = kernel(q, k, v, **options)
    else:
        visible = booleans(functools.reduce(Both, terms), formula.score_indices(call))
        visible = visible if visible.ndim else visible[None]
        empty = ~visible.any(-1, keepdims=True)
        output = mx.where(empty, 0, kernel(q, k, v, mask=visible | empty))
    for term in rows:
        output = mx.where(term._sees(formula.score_indices(call)), output, 0)
    return output


def _is_biased(call: Call) -> bool:
    return call.score_bias is not None or call.alibi is not None


def _bias(call: Call, mask: Mask | None) -> tuple[mx.array, mx.array, mx.array]:
    """The queries and the additive mask to pass, and the rows that see no key."""
    q, at = call.q, formula.score_indices(call)
    added = formula.bias(call, at)
    assert added is not None
    bias = added.astype(mx.float32)
    if mask is not None:
        bias = mx.where(booleans(mask, at), bias, -math.inf)
    top = mx.stop_gradient(bias).max(-1, keepdims=True)
    empty = top == -math.inf
    if not on_cpu():  # the lowest float would overflow in half precision, or when the kernel scales it by log2(e)
        bias = bias - top
        q = q * (mx.abs(top) <= 1 / mx.finfo(mx.float32).eps)  # a larger bias would have left nothing of q . k
    return q, mx.where(empty, 0, bias).astype(q.dtype), empty
