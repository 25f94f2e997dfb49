"""Attention as functions: check the call once, then route it.

q is [..., H, Q, D], k is [..., G, K, D] and v is [..., G, K, Dv], with any strides. Query head h uses key-value head
h // (H / G). They may also be jagged nested tensors [B, H, length, D].
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from headwise.backends import jagged, plain_call, reference
from headwise.backends.call import Call, Stats, check_call
from headwise.backends.routing import route
from headwise.masks import Mask
from headwise.masks.shapes import Numbers, Offset, Selection, check_selection


class Explanation(NamedTuple):
    backend: str
    reason: str
    linear_memory: bool


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None = None,
    *,
    offset: Offset = None,
    scale: float | None = None,
    softcap: float | None = None,
    score_bias: Numbers | None = None,
    alibi: Numbers | None = None,
    sink_logits: Numbers | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Scaled dot-product attention, [..., H, Q, Dv]. A query that sees no key gives zeros.

    Args:
        mask: which keys each query sees, from `headwise.masks`.
        offset: query i stands at key position i + offset; an int or [B]. The default, K - Q, suits a KV cache.
        scale: multiplies q . k; the default is 1 / sqrt(D).
        softcap: bounds each scaled score s, as softcap * tanh(s / softcap).
        score_bias: added to the capped scores; [Q, K], or their full rank with 1s to broadcast.
        alibi: [H] slopes; adds -slope * |position - key|.
        sink_logits: [H]; one more logit in each softmax, with no value.
        dropout: the share of weights to drop. It always applies: pass 0 outside training.
    """
    plain = softcap is None and alibi is None and sink_logits is None and type(dropout) is float and dropout == 0
    if plain and (output := plain_call.attend(q, k, v, mask, offset, scale, score_bias)) is not None:
        return output
    if jagged.any_jagged(q, k, v):
        jagged.check_options(mask, offset, score_bias=score_bias)
        scoring = {"scale": scale, "softcap": softcap, "alibi": alibi, "sink_logits": sink_logits}
        return jagged.attend(attention, q, k, v, mask=mask, offset=offset, dropout=dropout, **scoring)
    call = check_call(q, k, _given(v, "v"), mask, offset, scale, softcap, score_bias, alibi, sink_logits, dropout)
    return call.unflatten(route(call)[0].attend(call))


def additive_attention(
    q: Tensor, k: Tensor, v: Tensor, w: Tensor, mask: Mask | None = None, *, offset: Offset = None, dropout: float = 0.0
) -> Tensor:
    """Attention with the unscaled score w . tanh(q + k), where w is [H, D]. The rest is as in `attention`."""
    if jagged.any_jagged(q, k, v):
        jagged.check_options(mask, offset)
        return jagged.attend(additive_attention, q, k, v, w=w, mask=mask, offset=offset, dropout=dropout)
    call = check_call(q, k, _given(v, "v"), mask, offset, scale=1.0, dropout=dropout, score_weight=_given(w, "w"))
    return call.unflatten(route(call)[0].attend(call))


def attention_weights(
    q: Tensor,
    k: Tensor,
    mask: Mask | None = None,
    *,
    heads: Selection = None,
    rows: Selection = None,
    offset: Offset = None,
    scale: float | None = None,
    softcap: float | None = None,
    score_bias: Numbers | None = None,
    alibi: Numbers | None = None,
    sink_logits: Numbers | None = None,
    w: Tensor | None = None,
) -> Tensor:
    """The weights [..., H, Q, K] before dropout. They are differentiable, and the same on every backend.

    `heads` and `rows` (an int, a slice or a list) pick the part to compute; their axes stay. With `w`, the scores are
    those of `additive_attention`. The rest is as in `attention`.
    """
    call = _scores_call(q, k, mask, offset, scale, softcap, score_bias, alibi, sink_logits, w)
    return call.unflatten(reference.weights(call, _indices(heads, "heads", call, 1), _indices(rows, "rows", call, 2)))


def attention_scores(q: Tensor, k: Tensor, mask: Mask | None, *, heads: Selection = None, **options: Any) -> Tensor:
    """What `attention_weights` normalises, [..., H, Q, K], without the sinks. It takes the same `options`."""
    call = _scores_call(q, k, mask, **options)
    return call.unflatten(reference.masked_scores(call, _indices(heads, "heads", call, 1)))


def attention_stats(
    q: Tensor,
    k: Tensor,
    mask: Mask | None = None,
    *,
    offset: Offset = None,
    scale: float | None = None,
    softcap: float | None = None,
    score_bias: Numbers | None = None,
    alibi: Numbers | None = None,
    sink_logits: Numbers | None = None,
    w: Tensor | None = None,
) -> Stats:
    """Summaries of the weights, in linear memory and without gradients.

    For each query, [..., H, Q]: `logsumexp` of its scores and sink, `entropy` in nats, `distance` (the mean of
    |position - key|) and `top_key`. For each key, [..., H, K]: `key_totals`, the weight that it gets from all queries.
    """
    with torch.no_grad():
        call = _scores_call(q, k, mask, offset, scale, softcap, score_bias, alibi, sink_logits, w)
        summarise = getattr(route(call)[0], "stats", reference.stats)
        return Stats(*(call.unflatten(part) for part in summarise(call)))


def explain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None = None,
    *,
    offset: Offset = None,
    scale: float | None = None,
    softcap: float | None = None,
    score_bias: Numbers | None = None,
    alibi: Numbers | None = None,
    sink_logits: Numbers | None = None,
    dropout: float = 0.0,
    w: Tensor | None = None,
) -> Explanation:
    """Which backend would take this call and why, without running it. With `w`, the call is `additive_attention`."""
    if jagged.any_jagged(q, k, v):  # each text is a call: this speaks for the one with the most pairs
        jagged.check_options(mask, offset, score_bias=score_bias)
        calls = zip(*(texts.each() for texts in jagged.unpack(4, q=q, k=k, v=v)), strict=True)
        q, k, v = max(calls, key=lambda text: text[0].shape[2] * text[1].shape[2])
    call = check_call(q, k, _given(v, "v"), mask, offset, scale, softcap, score_bias, alibi, sink_logits, dropout, w)
    backend, reason = route(call)
    return Explanation(backend.NAME, reason, backend.linear_memory(call))


def _given(tensor: Tensor, name: str) -> Tensor:
    if tensor is None:
        raise TypeError(f"{name} must be a torch.Tensor; got None")
    return tensor


def _scores_call(
    q: Tensor,
    k: Tensor,
    mask: Mask | None,
    offset: Offset = None,
    scale: float | None = None,
    softcap: float | None = None,
    score_bias: Numbers | None = None,
    alibi: Numbers | None = None,
    sink_logits: Numbers | None = None,
    w: Tensor | None = None,
) -> Call:
    if w is not None:
        if scale is not None:
            raise ValueError("additive scores are unscaled: pass w or scale, not both")
        scale = 1.0
    if jagged.any_jagged(q, k):
        jagged.check_options(mask, offset, score_bias=score_bias)
        queries, keys = jagged.unpack(4, q=q, k=k)
        q, k, mask, offset = jagged.as_padded(queries, keys, mask, offset)
    return check_call(q, k, None, mask, offset, scale, softcap, score_bias, alibi, sink_logits, score_weight=w)


def _indices(chosen: Selection, name: str, call: Call, axis: int) -> Tensor | None:
    if chosen is None:
        return None
    return torch.tensor(check_selection(chosen, name, call.q.shape[axis]), dtype=torch.int64, device=call.q.device)
