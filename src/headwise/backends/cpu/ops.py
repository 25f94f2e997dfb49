"""The core as PyTorch operators, for autograd, torch.compile and torch.export.

Exported programs name these operators, so their schemas must stay as they are.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from headwise.backends import reference
from headwise.backends.call import Call, is_eager, is_transformed
from headwise.backends.cpu import flops, launch, program
from headwise.backends.cpu.launch import Job

_JOB = (
    "Tensor q, Tensor k, Tensor v, Tensor? score_bias, Tensor? alibi, Tensor? sink_logits, Tensor? score_weight, "
    "Tensor? offsets, Tensor? seed, Tensor[] mask_operands, SymInt[] mask_program, SymInt offset, float scale, "
    "float softcap, float dropout"
)
_JOB_SIZE = len(Job._fields)
_JOB_TENSORS = Job._fields.index("mask_operands")
_DIFFERENTIABLE = Job._fields.index("offsets")
_BIAS = Job._fields.index("score_bias")
_READABLE = frozenset((Tensor, torch.nn.Parameter, type(None)))


def _define(
    name: str, signature: str, real: Callable[..., object], fake: Callable[..., object]
) -> torch._ops.OpOverload:
    """`real` and `fake` take a Job, then the operator's further arguments."""

    def taking_job(function: Callable[..., object]) -> Callable[..., object]:
        return lambda *arguments: function(Job(*arguments[:_JOB_SIZE]), *arguments[_JOB_SIZE:])

    torch.library.define(
        f"headwise::{name}", signature, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
    )
    torch.library.impl(f"headwise::{name}", "cpu", taking_job(real))
    torch.library.register_fake(f"headwise::{name}", taking_job(fake))
    return getattr(torch.ops.headwise, name).default


def _as_tensors(output: Tensor, softmax: Tensor | None) -> tuple[Tensor, Tensor]:
    return output, output.new_empty(0) if softmax is None else softmax


def _fake_backward(job: Job, output: Tensor, softmax: Tensor, d_output: Tensor, bias_needs_grad: bool) -> list[Tensor]:
    others = (job.score_bias if bias_needs_grad else None, job.alibi, job.sink_logits, job.score_weight)
    return [launch.gradient_like(t, t.dtype) for t in job[:3]] + [t.new_empty(t.shape) for t in others if t is not None]


attention = _define(
    "attention",
    f"({_JOB}, bool saves) -> (Tensor, Tensor)",
    lambda job, saves: _as_tensors(*launch.forward(job, saves)),
    lambda job, saves: _as_tensors(*launch.forward_arrays(job, saves)),
)
attention_backward = _define(
    "attention_backward",
    f"({_JOB}, Tensor output, Tensor softmax, Tensor d_output, bool bias_needs_grad) -> Tensor[]",
    launch.backward,
    _fake_backward,
)
attention_stats = _define("attention_stats", f"({_JOB}) -> (Tensor, Tensor, Tensor)", launch.stats, launch.stats_arrays)
flops.register(attention, 1, 1)
flops.register(attention_backward, 3, 2)
flops.register(attention_stats, 1, 0)


def attend(job: Job, saves: bool) -> Tensor:
    """The output, in float32 if `saves`. Eager calls go around the dispatcher, which costs more than a small one."""
    if not _is_direct(job):
        flops.tell_open_counters()
        return attention(*job, saves)[0]
    return _Direct.apply(job, *job[:_DIFFERENTIABLE]) if saves else launch.forward(job, False)[0]


def _is_direct(job: Job) -> bool:
    """Whether the core can read every tensor's memory, and nothing needs to see the call."""
    return is_eager(job.q) and _READABLE.issuperset(map(type, (*job[:_JOB_TENSORS], *job.mask_operands)))


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Job, *inputs: Tensor | None) -> Tensor:
        output, softmax = launch.forward(job, True)
        _save(ctx, job, output, softmax)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, d_output, ctx.needs_input_grad[1:])


def _save(ctx: Any, job: Job, output: Tensor, softmax: Tensor | None) -> None:
    ctx.save_for_backward(output, softmax, *job[:_JOB_TENSORS], *job.mask_operands)
    ctx.numbers = job[_JOB_TENSORS + 1 :]
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, d_output: Tensor | None, needed: Sequence[bool]) -> list[Tensor | None]:
    gradients: list[Tensor | None] = [None] * _DIFFERENTIABLE
    if d_output is None:
        return gradients
    output, softmax, *tensors = ctx.saved_tensors
    job = Job._make([*tensors[:_JOB_TENSORS], tensors[_JOB_TENSORS:], *ctx.numbers])
    if torch.is_grad_enabled() or is_transformed() or torch._C._functorch.is_legacy_batchedtensor(d_output):
        keep = launch.dropout_mask(job) if job.dropout else None
        return reference.gradients(_as_call(job), d_output, needed, keep)
    if softmax is None:  # the program was exported from inputs that needed no gradient
        output, softmax = attention(*job, True)
    arguments = (output, softmax, d_output, bool(needed[_BIAS]))
    if _is_direct(job) and is_eager(d_output) and not (d_output.is_neg() or d_output._is_zerotensor()):
        found = launch.backward(job, *arguments)
    else:
        found = attention_backward(*job, *arguments)
    places = [i for i in range(_DIFFERENTIABLE) if job[i] is not None and (i != _BIAS or needed[_BIAS])]
    for place, gradient in zip(places, found, strict=True):
        gradients[place] = gradient if needed[place] else None
    return gradients


def _save_for_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    job = Job(*inputs[:_JOB_SIZE])
    _save(ctx, job, output[0], output[1] if inputs[_JOB_SIZE] else None)
    ctx.mark_non_differentiable(output[1])
    # Gradients must mirror the arguments, and torch takes any empty list for a list of tensors.
    ctx.no_gradients = (None, None, [None] * len(job.mask_operands), None if job.mask_program else [], *[None] * 5)


def _differentiate_operator(ctx: Any, d_output: Tensor | None, _: Tensor | None) -> tuple[object, ...]:
    return *_gradients(ctx, d_output, ctx.needs_input_grad[:_DIFFERENTIABLE]), *ctx.no_gradients


def _as_call(job: Job) -> Call:
    return Call(
        **dict(zip(Job._fields[:_DIFFERENTIABLE], job, strict=False)),  # type: ignore[arg-type]
        mask=program.decode(job.mask_program, job.mask_operands),
        offset=job.offset if job.offsets is None else job.offsets,
        scale=job.scale,
        softcap=job.softcap or None,
        dropout=job.dropout,
        leading=(job.q.shape[0],),
    )


torch.library.register_autograd("headwise::attention", _differentiate_operator, setup_context=_save_for_operator)
