"""The formula in plain PyTorch. It serves every call, on any device and under any transform."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from headwise.backends.call import Call, Stats, is_eager, is_readable, sum_dtype
from headwise.backends.dropout import dropped
from headwise.masks.kinds import ScoreIndices
from headwise.masks.terms import booleans

NAME = "reference"

_ELEMENTS_AT_ONCE = 2**24


def refusal(call: Call) -> str | None:
    return None


def linear_memory(call: Call) -> bool:
    return False


def attend(call: Call, keep: Tensor | None = None) -> Tensor:
    """`keep` [B, H, Q, K] replays a dropout mask in place of drawing one."""
    with without_autocast(call.q):
        scores, visible = _scores(call, None, None)
        weights, empty = _normalise(scores, call.sink_logits)
        if keep is not None:
            weights = weights * keep * (1 / (1 - call.dropout) if call.dropout < 1 else 0)
        else:
            weights = dropped(weights, call.dropout)
        v = _for_query_heads(call.v, call, None, visible)
        return (weights @ v).masked_fill(empty, 0).to(call.q.dtype)


def gradients(call: Call, upstream: Tensor, needed: Sequence[bool], keep: Tensor | None = None) -> list[Tensor | None]:
    """The gradients of `call.inputs`, for a fused backward pass whose result must itself be differentiable."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh views keep the gradients apart where one tensor is q, k and v.
        inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in call.inputs]
        output = attend(call.with_inputs(inputs), keep)
        wanted = [tensor for tensor, need in zip(inputs, needed, strict=True) if need and tensor is not None]
        found = iter(torch.autograd.grad(output, wanted, upstream.to(output.dtype), create_graph=differentiable))
    return [next(found) if need else None for need in needed]


def weights(call: Call, heads: Tensor | None = None, rows: Tensor | None = None) -> Tensor:
    """The weights of the given heads and rows alone: nothing else is computed."""
    with without_autocast(call.q):
        scores, _ = _scores(call, heads, rows)
        sink_logits = None if call.sink_logits is None else _select(call.sink_logits, 0, heads)
        return _normalise(scores, sink_logits)[0].to(call.q.dtype)


def masked_scores(call: Call, heads: Tensor | None = None) -> Tensor:
    """What the softmax is given, with -inf where the mask hides a key. They stay in float32 or wider."""
    with without_autocast(call.q):
        return _scores(call, heads, None)[0]


def stats(call: Call) -> Stats:
    """Statistics, from a few rows of weights at a time."""
    batch, heads, queries, _ = call.q.shape
    step = max(1, _ELEMENTS_AT_ONCE // max(1, batch * heads * call.k.shape[2]))
    key_totals: Tensor | int = 0
    parts = []
    with without_autocast(call.q):
        for rows in torch.arange(queries, device=call.q.device).split(step):
            *per_query, totals = _row_stats(call, rows)
            parts.append(per_query)
            key_totals = key_totals + totals
    logsumexp, entropy, distance, top_key = (torch.cat(column, 2) for column in zip(*parts, strict=True))
    return Stats(logsumexp, entropy, distance, top_key, torch.as_tensor(key_totals))


def score_indices(call: Call, heads: Tensor | None = None, rows: Tensor | None = None) -> ScoreIndices:
    """The indices of the scores, each along its own one of the four axes."""
    batch, head_count, queries, _ = call.q.shape
    device = call.q.device
    return ScoreIndices(
        torch.arange(batch, device=device).view(-1, 1, 1, 1),
        (torch.arange(head_count, device=device) if heads is None else heads).view(1, -1, 1, 1),
        (torch.arange(queries, device=device) if rows is None else rows).view(1, 1, -1, 1),
        torch.arange(call.k.shape[2], device=device).view(1, 1, 1, -1),
        call.offset[:, None, None, None] if isinstance(call.offset, Tensor) else call.offset,
    )


def _visibility(call: Call, heads: Tensor | None, rows: Tensor | None) -> Tensor | None:
    """The mask as booleans [B or 1, H or 1, Q or 1, K or 1]."""
    if call.mask is None:
        return None
    at = score_indices(call, heads, rows)
    visible = booleans(call.mask, at) if heads is None and rows is None else call.mask._sees(at)
    return visible if visible.ndim else visible.reshape(1, 1, 1, 1)


def distances(at: ScoreIndices, dtype: torch.dtype) -> Tensor:
    """|p - j|, exact wherever `dtype` can hold it."""
    gap = at.key - at.query
    # Beyond this the offset alone decides the rounded result, and the integers could overflow.
    if isinstance(at.offset, Tensor):
        near = at.offset.clamp(-(2**62), 2**62)
        return (near - gap).abs().to(dtype) + (at.offset - near).abs().to(dtype)
    if isinstance(at.offset, int) and abs(at.offset) > 2**62:
        return (float(at.offset) - gap.to(dtype)).abs()
    return (at.offset - gap).abs().to(dtype)


def _scores(call: Call, heads: Tensor | None, rows: Tensor | None) -> tuple[Tensor, Tensor | None]:
    dtype = sum_dtype(call.q.dtype)
    visible = _visibility(call, heads, rows)
    q = _select(_select(call.q, 1, heads), 2, rows).to(dtype)
    k = _for_query_heads(call.k, call, heads, visible)
    if visible is not None:
        q = torch.where(visible.any(-1, keepdim=True), q, 0)
    if call.score_weight is None:
        scores = (q * call.scale) @ k.transpose(-1, -2)
    else:
        scores = _additive_scores(q, k, _select(call.score_weight, 0, heads)[:, None, None])
    if call.softcap is not None:
        scores = call.softcap * torch.tanh(scores / call.softcap)
    if call.score_bias is not None:
        bias = call.score_bias
        bias = bias if heads is None or bias.shape[1] == 1 else bias.index_select(1, heads)
        bias = bias if rows is None or bias.shape[2] == 1 else bias.index_select(2, rows)
        scores = scores + bias.to(dtype)
    if call.alibi is not None:
        at = score_indices(call, heads, rows)
        scores = scores - _select(call.alibi, 0, heads)[:, None, None] * distances(at, dtype)
    return (scores if visible is None else torch.where(visible, scores, -math.inf)), visible


def _additive_scores(q: Tensor, k: Tensor, w: Tensor) -> Tensor:
    """In chunks of rows, as each score needs D temporaries. A trace must suit any length, so it takes one chunk."""
    parts = q.split(max(1, _ELEMENTS_AT_ONCE // max(1, k.numel())), 2) if is_eager(q) else [q]
    return torch.cat([(torch.tanh(part[:, :, :, None] + k[:, :, None]) * w).sum(-1) for part in parts], 2)


def _normalise(scores: Tensor, sink_logits: Tensor | None) -> tuple[Tensor, Tensor]:
    """Softmax, with zeros in place of NaN in the rows that see nothing; and which rows those are."""
    readable = is_readable(scores) and scores.numel() > 0
    if readable:  # a maximum is the quicker test, but an empty axis has none
        empty = scores.detach().amax(-1, keepdim=True) == -math.inf
    else:
        empty = ~(scores != -math.inf).any(-1, keepdim=True)
    fill = not readable or bool(empty.any())  # each fill copies all the scores
    logits = _with_sink(scores, sink_logits)
    weights = (logits.masked_fill(empty, 0) if fill else logits).softmax(-1)
    weights = weights if sink_logits is None else weights[..., :-1].contiguous()
    return (weights.masked_fill(empty, 0) if fill else weights), empty


def _with_sink(scores: Tensor, sink_logits: Tensor | None) -> Tensor:
    if sink_logits is None:
        return scores
    return torch.cat([scores, sink_logits[:, None, None].expand(*scores.shape[:-1], 1)], -1)


def _row_stats(call: Call, rows: Tensor) -> tuple[Tensor, ...]:
    scores, _ = _scores(call, None, rows)
    weights, empty = _normalise(scores, call.sink_logits)
    # The column in front stands for "no key", and gives argmax something to pick when K is 0.
    top_key = torch.nn.functional.pad(scores, (1, 0), value=-math.inf).argmax(-1) - 1
    return (
        _with_sink(scores, call.sink_logits).logsumexp(-1),
        torch.special.entr(weights).sum(-1),
        (weights * distances(score_indices(call, None, rows), weights.dtype)).sum(-1),
        top_key.masked_fill(empty[..., 0], -1),
        weights.sum(-2),
    )


def _for_query_heads(tensor: Tensor, call: Call, heads: Tensor | None, visible: Tensor | None) -> Tensor:
    """Keys or values for each query head, zeroed where no query sees them, as 0 x NaN would be NaN."""
    head_count, kv_heads = call.q.shape[1], tensor.shape[1]
    if heads is None and head_count != kv_heads:
        heads = torch.arange(head_count, device=tensor.device)
    if heads is not None:
        tensor = tensor.index_select(1, heads // max(1, head_count // max(1, kv_heads)))
    tensor = tensor.to(sum_dtype(tensor.dtype))
    return tensor if visible is None else torch.where(visible.any(-2)[..., None], tensor, 0)


def _select(tensor: Tensor, axis: int, indices: Tensor | None) -> Tensor:
    return tensor if indices is None else tensor.index_select(axis, indices)


def without_autocast(q: Tensor) -> AbstractContextManager[object]:
    if torch._C._is_any_autocast_enabled() and torch.amp.is_autocast_available(q.device.type):
        return torch.autocast(q.device.type, enabled=False)
    return nullcontext()
