"""PyTorch's `scaled_dot_product_attention`, with each call put in a form that its fused kernels get right."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import pad, scaled_dot_product_attention

from headwise.backends import reference
from headwise.backends.call import Call, is_eager, is_readable, is_transformed, needs_grad, sum_dtype
from headwise.backends.dropout import replayable
from headwise.backends.torch_kernels import GRID_LIMIT, has_empty_axis, is_grouped, surely, widen
from headwise.masks import Mask
from headwise.masks.terms import (
    booleans,
    diagonal_of,
    joined,
    split_query_lengths,
    terms_of,
    unpadded_keys,
    varies_by_query,
)

NAME = "sdpa"

_ALIGNMENT = 8  # elements, for the head size and every stride of the GPU kernels
_CPU_LANES = 16  # given fewer keys than this and no attn_mask, the CPU kernel turns a row of NaN into zeros


class _Form(NamedTuple):
    causal: bool  # is_causal=True expresses the whole mask
    biased: bool  # there is an attn_mask
    mask: Mask | None  # what must go in it
    rows: Mask | None  # what blanks whole rows


def refusal(call: Call) -> str | None:
    if call.score_weight is not None:
        return "it has no additive scoring"
    if call.softcap is not None:
        return "it has no soft-capping"
    if is_transformed() or torch.jit.is_tracing():
        return "its kernels do not follow torch.func, forward-mode differentiation or torch.jit.trace"
    if call.q.is_cuda:
        if surely(call.q.shape[0] > GRID_LIMIT) or surely(call.q.shape[1] > GRID_LIMIT):
            return f"its CUDA kernels take at most {GRID_LIMIT} samples or heads"
        if call.dropout == 1:
            return "its CUDA kernels need a dropout below 1"
    if call.q.is_mps and call.dropout:
        return "on Apple GPUs it ignores dropout or raises, by version"
    bias_alone = needs_grad(call) and not (call.q.requires_grad or call.k.requires_grad or call.v.requires_grad)
    if bias_alone and (call.q.is_cuda or call.q.is_mps):
        return "its GPU kernels give a bias a gradient only if q, k or v has one too"
    return None


def needs_dense_mask(call: Call) -> bool:
    """Whether `attn_mask` would have an element for each query and key."""
    if surely(call.q.shape[2] == 1) or surely(call.k.shape[2] == 1):
        return False
    mask = _form(call).mask
    return (
        call.alibi is not None
        or (call.score_bias is not None and call.score_bias.shape[2] != 1)
        or (mask is not None and varies_by_query(mask))
    )


def linear_memory(call: Call) -> bool:
    if has_empty_axis(call) or needs_dense_mask(call) or call.q.device.type not in ("cpu", "cuda", "xpu"):
        return False
    with reference.without_autocast(call.q):
        return torch._fused_sdp_choice(**_arguments(call)[0]) != SDPBackend.MATH.value


def attend(call: Call) -> Tensor:
    if has_empty_axis(call):
        return reference.attend(call)
    with reference.without_autocast(call.q):
        arguments, empty = _arguments(call)
        run = functools.partial(scaled_dot_product_attention, **arguments)
        output = replayable(run) if call.dropout else run()
        if output.shape[1] != call.q.shape[1]:
            output = output.reshape(*call.q.shape[:3], output.shape[3])
        if output.shape[3] != call.v.shape[3]:
            output = output[..., : call.v.shape[3]]
        if empty is not None:
            output = output.masked_fill(empty, 0)
    if needs_grad(call) and not call.dropout and is_eager(call.q):
        return _TwiceDifferentiable.apply(output, call, *call.inputs)
    return output


def _terms(call: Call) -> list[Mask]:
    return terms_of(call.mask, call.offset, call.q.shape[2], call.k.shape[2], surely)


def _form(call: Call) -> _Form:
    rows, terms = split_query_lengths(_terms(call))
    diagonal = diagonal_of(terms, call.offset)
    biased = _adds_to_scores(call) or (call.q.is_cpu and surely(call.k.shape[2] < _CPU_LANES))
    if not biased and diagonal is not None and surely(diagonal == 0):
        return _Form(True, False, None, joined(rows))
    return _Form(False, biased or len(terms) > 0, joined(terms), joined(rows))


def _arguments(call: Call) -> tuple[dict[str, Any], Tensor | None]:
    """The keywords for PyTorch, and the rows of its result to zero."""
    form = _form(call)
    bias, empty, bias_only = _bias(call, form)
    q, k, v, scale = call.q, call.k, call.v, call.scale
    if k.is_cpu and (real := unpadded_keys(_terms(call), reference.score_indices(call))) is not None:
        k, v = k.where(real, 0), v.where(real, 0)  # 0 x NaN is NaN. On a GPU, copying a cache would slow each token
    if empty is not None:  # a NaN in such a query would spoil the keys' gradients
        q = q.masked_fill(empty, 0)
    if bias_only is not None:  # multiplied and not filled, since a NaN here must reach the output
        q = q * ~bias_only
    if scale <= 0:  # the kernels scale after masking, which would turn -inf into inf or NaN
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)
    if call.sink_logits is not None:  # a sink is one more key, of zeros, whose bias is its logit
        k, v = pad(k, (0, 0, 0, 1)), pad(v, (0, 0, 0, 1))
    q, k, v = _for_fused_kernels(q, k, v)
    grouped = is_grouped(call.q, call.k)
    if grouped and not form.causal and (bias is None or bias.shape[1] == bias.shape[2] == 1):
        # The heads of a group are just more queries, which any kernel takes and none copies keys for.
        q, grouped = q.reshape(*k.shape[:2], -1, q.shape[3]), False
    if grouped and not _fuses_groups(q, k, v, bias, call.dropout, form.causal):
        k, v = (tensor.repeat_interleave(q.shape[1] // tensor.shape[1], 1) for tensor in (k, v))
        grouped = False
    options = {"dropout_p": call.dropout, "is_causal": form.causal, "scale": scale, "enable_gqa": grouped}
    return {"query": q, "key": k, "value": v, "attn_mask": bias, **options}, empty


def _bias(call: Call, form: _Form) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """`attn_mask`, the rows that see no key, and the rows whose bias is so large that q . k counts for nothing.

    The mask is made of numbers, as cuDNN reads False as -65504. Kernels differ on empty rows, so none is given one.
    """
    if not form.biased and form.rows is None:
        return None, None, None
    at = reference.score_indices(call)
    blank = None if form.rows is None else ~form.rows._sees(at)
    if not form.biased:
        return None, blank, None
    dtype = sum_dtype(call.q.dtype)
    bias = call.q.new_zeros((1, 1, 1, 1), dtype=dtype) if call.score_bias is None else call.score_bias.to(dtype)
    if call.alibi is not None:
        bias = bias - call.alibi[:, None, None] * reference.distances(at, dtype)
    if form.mask is not None:
        bias = torch.where(booleans(form.mask, at), bias, -math.inf)
    bias = bias.expand(-1, -1, -1, call.k.shape[2])
    top = bias.detach().amax(-1, keepdim=True)
    empty = top == -math.inf
    if call.sink_logits is not None:
        shape = (bias.shape[0], call.q.shape[1], bias.shape[2], -1)
        bias = torch.cat([bias.expand(shape), call.sink_logits[:, None, None].expand(shape)], -1)
        top = bias.detach().amax(-1, keepdim=True)
    # Starting each row at 0 keeps the lowest float from overflowing in a kernel or in a half-precision mask, and from
    # swallowing the log-sum-exp that gradients are rebuilt from. A bias that large leaves nothing of q . k in a sum.
    bias = (bias - top).masked_fill_(empty, 0).to(call.q.dtype).contiguous()
    bias_only = top.abs() > 1 / torch.finfo(dtype).eps if _adds_to_scores(call) else None
    return bias, _if_any(empty if blank is None else empty | blank), _if_any(bias_only)


def _adds_to_scores(call: Call) -> bool:
    return call.score_bias is not None or call.alibi is not None or call.sink_logits is not None


def _if_any(rows: Tensor | None) -> Tensor | None:
    """`rows`, or None if it marks no row. On a GPU, looking would stall it."""
    return None if rows is None or (is_readable(rows) and not rows.any()) else rows


def _for_fused_kernels(*tensors: Tensor) -> list[Tensor]:
    """q, k and v with one head size, laid out so that PyTorch neither falls back to its unfused formula nor raises."""
    width = max(tensors[0].shape[3], tensors[2].shape[3])
    if tensors[0].is_cpu:
        return [_copied(widen(tensor, width), tensor.stride(3) != 1) for tensor in tensors]
    widened = [widen(tensor, width + -width % _ALIGNMENT) for tensor in tensors]
    return [_copied(tensor, not _is_aligned(tensor)) for tensor in widened]


def _is_aligned(tensor: Tensor) -> bool:
    steps = [*tensor.stride()[:3], 0 if torch.compiler.is_compiling() else tensor.storage_offset()]
    return tensor.stride(3) == 1 and all(surely(step % _ALIGNMENT == 0) for step in steps)


def _copied(tensor: Tensor, needed: bool) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format) if needed else tensor


def _fuses_groups(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, dropout: float, causal: bool) -> bool:
    if q.is_cuda:  # the memory-efficient kernel does not, and the unfused formula would take its place
        cuda = torch.backends.cuda
        return cuda.can_use_flash_attention(cuda.SDPAParams(q, k, v, bias, dropout, causal, True))
    return q.is_cpu


class _TwiceDifferentiable(torch.autograd.Function):
    """Passes the output on. A gradient that is itself to be differentiated comes from the reference instead."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, call: Call, *inputs: Tensor | None) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.call = call.with_inputs([None] * len(inputs))
        return output.detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[2:]
        if not torch.is_grad_enabled():
            return upstream, None, *[None] * len(needed)
        return None, None, *reference.gradients(ctx.call.with_inputs(ctx.saved_tensors), upstream, needed)
