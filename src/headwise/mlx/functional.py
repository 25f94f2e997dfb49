"""Attention as functions of MLX arrays. Shapes, arguments and rules are those of `headwise.functional`."""

from typing import Any

import mlx.core as mx

from headwise.masks import Mask
from headwise.masks.shapes import Numbers, Offset, Selection, check_selection
from headwise.mlx import fast, formula
from headwise.mlx.call import check_call


def attention(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    mask: Mask | None = None,
    *,
    offset: Offset = None,
    scale: float | None = None,
    softcap: float | None = None,
    score_bias: Numbers | None = None,
    alibi: Numbers | None = None,
    sink_logits: Numbers | None = None,
    dropout: float = 0.0,
) -> mx.array:
    """Scaled dot-product attention, [..., H, Q, Dv], as in `headwise.attention`. Dropout follows `mx.random.seed`."""
    plain = offset is softcap is score_bias is alibi is sink_logits is None and type(dropout) is float and dropout == 0
    if plain and (output := fast.attend_plain(q, k, v, mask, scale)) is not None:
        return output
    call = check_call(q, k, v, mask, offset, scale, softcap, score_bias, alibi, sink_logits, dropout)
    call = formula.with_zero_padding(call)
    return call.unflatten(fast.attend(call) if fast.serves(call) else formula.attend(call))


def additive_attention(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    w: mx.array,
    mask: Mask | None = None,
    *,
    offset: Offset = None,
    dropout: float = 0.0,
) -> mx.array:
    """Attention with the unscaled score w . tanh(q + k), where w is [H, D]."""
    if w is None:
        raise TypeError("w must be an mlx.core.array; got None")
    call = check_call(q, k, v, mask, offset, dropout=dropout, score_weight=w)
    return call.unflatten(formula.attend(formula.with_zero_padding(call)))


def attention_weights(
    q: mx.array,
    k: mx.array,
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
    w: mx.array | None = None,
) -> mx.array:
    """The weights [..., H, Q, K] before dropout, or the `heads` and `rows` asked for. `w` makes scores additive."""
    if w is not None and scale is not None:
        raise ValueError("additive scores are unscaled: pass w or scale, not both")
    call = check_call(q, k, k, mask, offset, scale, softcap, score_bias, alibi, sink_logits, score_weight=w)
    shares, _ = formula.weights(call, _indices(heads, "heads", q.shape[-3]), _indices(rows, "rows", q.shape[-2]))
    return call.unflatten(shares.astype(q.dtype))


def attention_scores(
    q: mx.array, k: mx.array, mask: Mask | None, *, heads: Selection = None, w: mx.array | None = None, **options: Any
) -> mx.array:
    """What `attention_weights` normalises, [..., H, Q, K]. It takes the same `options`."""
    call = check_call(q, k, k, mask, score_weight=w, **options)
    return call.unflatten(formula.masked_scores(call, _indices(heads, "heads", q.shape[-3]), None))


def _indices(chosen: Selection, name: str, count: int) -> mx.array | None:
    return None if chosen is None else mx.array(check_selection(chosen, name, count), dtype=mx.int64)
