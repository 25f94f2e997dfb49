"""Allocates what the core writes, runs it, and sums its threads' partial results."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from headwise.backends.cpu import core

FORWARD, _BACKWARD, _STATS, _DROPOUT_MASK = range(4)


class Job(NamedTuple):
    """A call in the types that an operator can take. No axis is empty."""

    q: Tensor
    k: Tensor
    v: Tensor
    score_bias: Tensor | None
    alibi: Tensor | None
    sink_logits: Tensor | None
    score_weight: Tensor | None
    offsets: Tensor | None  # replaces `offset`
    seed: Tensor | None
    mask_operands: list[Tensor]
    mask_program: list[int]
    offset: int
    scale: float
    softcap: float  # 0 is none
    dropout: float


def forward_arrays(job: Job, saves: bool) -> tuple[Tensor, Tensor | None]:
    """The output and, if `saves`, each row's softmax. A saved output is float32, to keep gradients accurate."""
    batch, heads, queries, _ = job.q.shape
    if not saves:
        return empty_like(job.q, batch, heads, queries, job.v.shape[3], job.q.dtype), None
    output = empty_like(job.q, batch, heads, queries, job.v.shape[3], torch.float32)
    return output, output.new_empty((batch, heads, queries, 2))


def forward(job: Job, saves: bool) -> tuple[Tensor, Tensor | None]:
    arrays = forward_arrays(job, saves)
    _run(FORWARD, job, arrays)
    return arrays


def gradient_like(tensor: Tensor, dtype: torch.dtype, copies: int = 1) -> Tensor:
    batch, heads, length, width = tensor.shape
    return empty_like(tensor, copies * batch, heads, length, width, dtype)


def backward(job: Job, output: Tensor, softmax: Tensor, d_output: Tensor, bias_needs_grad: bool) -> list[Tensor]:
    """The gradients of q, k and v, then of each of score_bias (if needed), alibi, sink_logits and w that is given."""
    q, k, v, bias = job[:4]
    parts = _parts(k.shape[0] * k.shape[1])
    d_q = gradient_like(q, q.dtype)
    d_k, d_v = gradient_like(k, torch.float32, parts), gradient_like(v, torch.float32, parts)
    d_bias = d_weight = d_rows = None
    if bias is not None and bias_needs_grad:
        shared = bias.shape[:3] != q.shape[:3]
        copies = min(torch.get_num_threads(), parts * k.shape[0] * k.shape[1]) if shared else 1
        d_bias = output.new_zeros((copies * bias.shape[0], *bias.shape[1:]))
    if job.score_weight is not None:
        d_weight = output.new_empty(q.shape)
    if job.alibi is not None or job.sink_logits is not None:
        d_rows = torch.empty_like(softmax)
    _run(_BACKWARD, job, (output, softmax, d_output, d_q, d_k, d_v, d_bias, d_weight, d_rows))

    gradients = [d_q]
    for stacked, tensor in ((d_k, k), (d_v, v)):
        exact = parts == 1 and tensor.dtype == torch.float32
        gradients.append(stacked if exact else gradient_like(tensor, tensor.dtype).copy_(_add_up(stacked, tensor)))
    if bias is not None and d_bias is not None:
        gradients.append(_add_up(d_bias, bias).to(bias.dtype))
    if job.alibi is not None and d_rows is not None:
        gradients.append(d_rows[..., 1].double().sum((0, 2)).float())
    if job.sink_logits is not None and d_rows is not None:
        peak, share = softmax.double().unbind(-1)
        gradients.append(-((job.sink_logits[:, None] - peak).exp() * share * d_rows[..., 0]).sum((0, 2)).float())
    if d_weight is not None:
        gradients.append(d_weight.sum((0, 2)))
    return gradients


def stats_arrays(job: Job, parts: int = 1) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's (logsumexp, entropy, distance), its top key, and the key totals."""
    batch, heads, queries, _ = job.q.shape
    return (
        job.q.new_empty((batch, heads, queries, 3), dtype=torch.float32),
        job.q.new_empty((batch, heads, queries), dtype=torch.int64),
        job.q.new_empty((parts * batch, heads, job.k.shape[2]), dtype=torch.float32),
    )


def stats(job: Job) -> tuple[Tensor, Tensor, Tensor]:
    rows, top_key, key_totals = arrays = stats_arrays(job, _parts(job.q.shape[0] * job.q.shape[1]))
    _run(_STATS, job, arrays)
    return rows, top_key, _add_up(key_totals, job.q)


def dropout_mask(job: Job) -> Tensor:
    """Which weights [B, H, Q, K] the forward pass keeps."""
    keep = job.q.new_empty((*job.q.shape[:3], job.k.shape[2]), dtype=torch.bool)
    _run(_DROPOUT_MASK, job, (keep,))
    return keep


def _run(task: int, job: Job, arrays: tuple[Tensor | None, ...]) -> None:
    core.native.run(
        task,
        _readable(job[:8]),
        job.mask_program,
        _readable(job.mask_operands),
        job.offset,
        job.scale,
        job.softcap,
        job.dropout,
        0 if job.seed is None else int(job.seed),
        arrays,
    )


def _readable(tensors: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """The core reads raw memory, and would miss torch's lazy negation (the neg bit)."""
    return tuple([t.resolve_neg() if t is not None and t.is_neg() else t for t in tensors])


def empty_like(model: Tensor, batch: int, heads: int, length: int, width: int, dtype: torch.dtype) -> Tensor:
    """Heads lie inside tokens in memory if they do in `model`, so that merging them afterwards costs nothing."""
    own = _, head_stride, token_stride, _ = model.stride()
    shape, per_sample = (batch, heads, length, width), heads * length * width
    strides = (
        (per_sample, width, heads * width, 1) if head_stride < token_stride else (per_sample, length * width, width, 1)
    )
    if type(model) is Tensor and strides == own and shape == model.shape and dtype is model.dtype:
        return torch.empty_like(model)  # the same, in half the time
    return model.new_empty_strided(shape, strides, dtype=dtype)


def _parts(heads: int) -> int:
    """Into how many parts to cut each of `heads` heads, so that the threads get even shares."""
    threads = torch.get_num_threads()
    return min(threads // math.gcd(heads, threads), math.ceil(4 * threads / heads))


def _add_up(copies: Tensor, like: Tensor) -> Tensor:
    return copies if len(copies) == len(like) else copies.unflatten(0, (-1, len(like))).sum(0)
