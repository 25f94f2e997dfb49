"""Attention from its definition, sharing no code with headwise, and the error that the rules allow against it."""

import math

import torch


def positions(q, k, offset=None):
    """Each query's key position, [B or 1, 1, Q, 1]."""
    offset = k.shape[-2] - q.shape[-2] if offset is None else offset
    return torch.as_tensor(offset).reshape(-1, 1, 1, 1) + torch.arange(q.shape[-2]).reshape(1, 1, -1, 1)


def scores_of(q, k, visible=None, *, offset=None, scale=None, softcap=None, score_bias=None, alibi=None, w=None):
    """[B, H, Q, K] in q's dtype, with -inf where `visible` is False."""
    k = k.repeat_interleave(q.shape[1] // max(k.shape[1], 1), 1)
    if w is None:
        scores = q @ k.transpose(2, 3) * (1 / math.sqrt(max(q.shape[3], 1)) if scale is None else scale)
    else:
        scores = torch.einsum("bhqkd,hd->bhqk", torch.tanh(q.unsqueeze(3) + k.unsqueeze(2)), w)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    if score_bias is not None:
        scores = scores + score_bias
    if alibi is not None:
        scores = scores - alibi.reshape(-1, 1, 1) * (positions(q, k, offset) - torch.arange(k.shape[2])).abs()
    return scores if visible is None else scores.masked_fill(~visible, -math.inf)


def weights_of(q, k, visible=None, *, sink_logits=None, **options):
    scores = scores_of(q, k, visible, **options)
    sink = torch.full((q.shape[1],), -math.inf, dtype=q.dtype) if sink_logits is None else sink_logits
    logits = torch.cat([scores, sink.reshape(1, -1, 1, 1).expand(*scores.shape[:3], 1)], 3)
    sees_a_key = (scores != -math.inf).any(3, keepdim=True)
    return torch.where(sees_a_key, torch.where(sees_a_key, logits, 0).softmax(3), 0)[..., :-1]


def attention_of(q, k, v, visible=None, *, kept=1, **options):
    """`kept` multiplies the weights, as dropout does."""
    return (weights_of(q, k, visible, **options) * kept) @ v.repeat_interleave(q.shape[1] // max(k.shape[1], 1), 1)


def largest(tensor):
    finite = tensor.detach()[tensor.isfinite()]
    return finite.abs().max().item() if finite.numel() else 0.0


def allowed_error(exact, plain, *, times, slack):
    """The rules allow `times` the error that plain PyTorch makes against float64 in the same dtype, plus `slack`."""
    return times * largest(plain.double() - exact) + slack


def assert_within(ours, exact, allowed, label=""):
    assert ours.shape == exact.shape, label
    assert ours.isfinite().all(), label
    error = largest(ours.double() - exact)
    assert error <= allowed, f"{label}: error {error:.3g} is over {allowed:.3g}, in values up to {largest(exact):.3g}"
