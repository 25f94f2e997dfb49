"""The C++ core: fused kernels for the CPU, in memory that is linear in the length."""

import torch
from torch import Tensor

from headwise.backends import reference
from headwise.backends.call import Call, Stats, is_eager, is_transformed, needs_grad
from headwise.backends.cpu import core, flops, ops, program
from headwise.backends.cpu.launch import Job
from headwise.backends.dropout import replayable
from headwise.masks.kinds import leaves

NAME = "cpu"


def tensor_refusal(q: Tensor) -> str | None:
    """The part of `refusal` that holds for any call with these queries."""
    if core.absence is not None:
        return core.absence
    if not q.is_cpu:
        return f"the tensors are on {q.device}"
    if q.dtype is torch.float64:
        return "it has no float64 kernels"
    if is_transformed():
        return "its kernels do not follow torch.func or forward-mode differentiation"
    return None


def refusal(call: Call) -> str | None:
    if (reason := tensor_refusal(call.q)) is not None:
        return reason
    if not is_eager(call.q) and (torch.onnx.is_in_onnx_export() or torch.jit.is_tracing()):
        return "ONNX and torch.jit.trace need PyTorch's own operators"
    if call.mask is not None and len(leaves(call.mask)) > program.MOST_LEAVES:
        return f"the mask has more than {program.MOST_LEAVES} parts"
    return None


def linear_memory(call: Call) -> bool:
    return True


def attend(call: Call) -> Tensor:
    if not (call.q.numel() and call.v.numel()):
        return reference.attend(call)
    saves = needs_grad(call)
    output = ops.attend(_job(call), saves)
    return output.to(call.q.dtype) if saves else output


def stats(call: Call) -> Stats:
    if not (call.q.numel() and call.k.numel()):
        return reference.stats(call)
    flops.tell_open_counters()
    rows, top_key, key_totals = ops.attention_stats(*_job(call))
    logsumexp, entropy, distance = rows.movedim(-1, 0).contiguous()
    return Stats(logsumexp, entropy, distance, top_key, key_totals)


def _job(call: Call) -> Job:
    q, k, v, mask, offset, scale, softcap, score_bias, alibi, sink_logits, score_weight, dropout, _ = call
    mask_program: list[int] = []
    mask_operands: list[Tensor] = []
    if mask is not None:
        program.encode(mask, mask_program, mask_operands)
    offsets, offset = (offset, 0) if isinstance(offset, Tensor) else (None, offset)
    seed = replayable(_new_seed) if dropout else None
    return Job(
        q, k, v, score_bias, alibi, sink_logits, score_weight, offsets, seed, mask_operands, mask_program, offset,
        scale, softcap or 0.0, dropout,
    )  # fmt: skip


def _new_seed() -> Tensor:
    """As `randint`, which inductor would replace with a draw of its own that it does not replay."""
    return torch.ops.aten.random.to(torch.zeros((), dtype=torch.int64, device="cpu"), 2**62)
