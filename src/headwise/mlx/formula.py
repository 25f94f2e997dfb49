"""The formula in plain MLX operations, for weights and for the calls that `mx.fast` cannot honour."""

import math

import mlx.core as mx

from headwise.masks.kinds import ScoreIndices
from headwise.masks.terms import terms_of, unpadded_keys
from headwise.mlx.call import Call, on_cpu, sum_dtype


def attend(call: Call) -> mx.array:
    shares, empty = weights(call)
    output = dropped(shares, call.dropout) @ _for_query_heads(call.v, call, None).astype(shares.dtype)
    return mx.where(empty, 0, output).astype(call.q.dtype)


def with_zero_padding(call: Call) -> Call:
    """Zeros at padded keys and values, as 0 x NaN is NaN. On a GPU, copying a cache would slow each token."""
    terms = terms_of(call.mask, call.offset, call.q.shape[2], call.k.shape[2])
    if not (terms and call.q.size and call.k.size and on_cpu()):
        return call
    real = unpadded_keys(terms, score_indices(call))
    return call if real is None else call._replace(k=mx.where(real, call.k, 0), v=mx.where(real, call.v, 0))


def dropped(array: mx.array, share: float) -> mx.array:
    """Dropout that, unlike MLX's own, takes a share of 1."""
    if not share:
        return array
    return array * mx.random.bernoulli(1 - share, array.shape) * (1 / (1 - share) if share < 1 else 0)


def weights(call: Call, heads: mx.array | None = None, rows: mx.array | None = None) -> tuple[mx.array, mx.array]:
    """The weights of the given heads and rows, in the type that sums run in, and which of those rows see no key."""
    scores = masked_scores(call, heads, rows)
    empty = (scores == -math.inf).all(-1, keepdims=True)
    if call.sink_logits is not None:
        sinks = mx.broadcast_to(_select(call.sink_logits, 0, heads)[:, None, None], (*scores.shape[:3], 1))
        scores = mx.concatenate([scores, sinks], -1)
    shares = mx.softmax(mx.where(empty, 0, scores), axis=-1)
    return mx.where(empty, 0, shares[..., : call.k.shape[2]]), empty


def score_indices(call: Call, heads: mx.array | None = None, rows: mx.array | None = None) -> ScoreIndices:
    """The indices of the scores, each along its own one of the four axes."""
    batch, head_count, queries, _ = call.q.shape
    return ScoreIndices(
        mx.arange(batch)[:, None, None, None],
        (mx.arange(head_count) if heads is None else heads)[None, :, None, None],
        (mx.arange(queries, dtype=mx.int64) if rows is None else rows)[None, None, :, None],
        mx.arange(call.k.shape[2], dtype=mx.int64)[None, None, None],
        call.offset if isinstance(call.offset, int) else call.offset[:, None, None, None],
    )


def bias(call: Call, at: ScoreIndices, heads: mx.array | None = None, rows: mx.array | None = None) -> mx.array | None:
    """What `score_bias` and `alibi` add to the scores."""
    added = call.score_bias
    for axis, indices in ((1, heads), (2, rows)):
        if added is not None and added.shape[axis] != 1:
            added = _select(added, axis, indices)
    if call.alibi is None:
        return added
    # In two parts, so that no offset overflows and nearby keys keep exact distances.
    offset = mx.array(at.offset, dtype=mx.int64)
    near = mx.clip(offset, -(2**62), 2**62)
    steps = [mx.abs(part).astype(call.alibi.dtype) for part in (near + at.query - at.key, offset - near)]
    penalty = _select(call.alibi, 0, heads)[:, None, None] * (steps[0] + steps[1])
    return -penalty if added is None else added - penalty


def masked_scores(call: Call, heads: mx.array | None, rows: mx.array | None) -> mx.array:
    dtype = sum_dtype(call.q.dtype)
    q = _select(_select(call.q, 1, heads), 2, rows).astype(dtype)
    k = _for_query_heads(call.k, call, heads).astype(dtype)
    if call.score_weight is None:
        scores = (q * call.scale) @ k.swapaxes(2, 3)
    else:
        w = _select(call.score_weight, 0, heads)
        scores = (mx.tanh(q[:, :, :, None] + k[:, :, None]) * w[:, None, None]).sum(-1)
    if scores.size == 0:  # MLX will not index a mask's empty array
        return scores
    if call.softcap is not None:
        scores = call.softcap * mx.tanh(scores / call.softcap)
    at = score_indices(call, heads, rows)
    if (added := bias(call, at, heads, rows)) is not None:
        scores = scores + added
    return scores if call.mask is None else mx.where(call.mask._sees(at), scores, -math.inf)


def _for_query_heads(array: mx.array, call: Call, heads: mx.array | None) -> mx.array:
    head_count, kv_heads = call.q.shape[1], array.shape[1]
    if head_count == kv_heads:
        return _select(array, 1, heads)
    return _select(array, 1, (mx.arange(head_count) if heads is None else heads) // max(1, head_count // kv_heads))


def _select(array: mx.array, axis: int, indices: mx.array | None) -> mx.array:
    return array if indices is None else mx.take(array, indices, axis)
