"""Compiled FlexAttention: any mask, soft-capping and biases in linear memory, skipping the blocks that are hidden."""

import functools
import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from headwise.backends import flex_blocks, reference
from headwise.backends.call import Call, is_eager, is_transformed, needs_grad
from headwise.backends.torch_kernels import GRID_LIMIT, has_empty_axis, is_grouped, surely, widen
from headwise.masks.kinds import Both, Either, KeyLengths, Mask, ScoreIndices, Window, pick
from headwise.masks.shapes import Array, is_integer

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import FlexKernelOptions

NAME = "flex"

T = TypeVar("T")

_HEAD_SIZES = range(16, 257)  # Triton's least matrix side, and the largest that PyTorch has tile sizes for
_SMALL_HEAD, _LARGE_HEAD_BYTES = 128, 160 * 1024  # PyTorch's tiles for larger heads are made for an A100 or an H100
# Each form of mask, dtype and head size compiles once, and dynamo would give up after 8. The scale is a constant.
_COMPILER_SETTINGS = {"recompile_limit": 1024, "accumulated_recompile_limit": 1024, "specialize_float": True}
_HAS_CPU_KERNEL = sys.platform != "darwin" and torch.backends.cpu.get_cpu_capability().startswith("AVX")
_LOW = -(2.0**126)
_BLOCK_LISTS = tuple(
    f"{kind}{axis}_{part}" for axis in ("kv", "q") for kind in ("", "full_") for part in ("num_blocks", "indices")
)


class _Layout(NamedTuple):
    """A mask as the kernel takes it. Its numbers are tensors, so that a new window or offset compiles nothing."""

    mask: Mask | None
    offset: Tensor  # [B or 1]
    blocks: tuple[Tensor | None, ...]


def refusal(call: Call) -> str | None:
    if call.score_weight is not None:
        return "it has no additive scoring"
    if call.dropout:
        return "it has no dropout"
    if call.q.dtype == torch.float64:
        return "it has no float64 kernel"
    traced = torch.compiler.is_exporting() or not (is_eager(call.q) or torch.compiler.is_dynamo_compiling())
    if traced or is_transformed():
        return "it runs eagerly or under torch.compile, but under no other trace or transform"
    if needs_grad(call) and call.score_bias is not None:
        return "its gradients are wrong in rows whose score_bias is near the lowest float"
    if call.q.is_cpu:
        return _cpu_refusal(call)
    if not call.q.is_cuda:
        return f"it has no kernel for {call.q.device.type} tensors"
    head_size = max(call.q.shape[3], call.v.shape[3])
    if head_size > _HEAD_SIZES[-1]:
        return f"its head sizes end at {_HEAD_SIZES[-1]}"
    if head_size > _SMALL_HEAD and _shared_memory(call.q.device) < _LARGE_HEAD_BYTES:
        return f"on this GPU, head sizes over {_SMALL_HEAD} can need more shared memory than there is"
    if surely(call.q.shape[0] * call.q.shape[1] > GRID_LIMIT):
        return f"its CUDA kernels take at most {GRID_LIMIT} samples x heads"
    return None if torch.compiler.is_dynamo_compiling() or _has_triton() else "it needs Triton, and a GPU for it"


def linear_memory(call: Call) -> bool:
    return True


def attend(call: Call) -> Tensor:
    if has_empty_axis(call):
        return reference.attend(call)
    q, k, v = call.q, call.k, call.v
    if not q.is_cpu:
        q, k, v = (widen(tensor, _HEAD_SIZES[0]) for tensor in (q, k, v))
    terms: list[Any] = [q, k, v, call.score_bias, call.alibi, call.sink_logits]
    if not needs_grad(call):  # the CPU kernel refuses whatever is marked for a gradient, even under no_grad
        terms = [None if tensor is None else tensor.detach() for tensor in terms]
    run: Callable[..., Tensor] = _fused
    layout, in_callers_graph = _layout(call), torch.compiler.is_dynamo_compiling()
    if in_callers_graph:
        # Inductor's CPU kernel can neither index a tensor that its graph computes, nor have work fused onto its output.
        layout = _Layout(_stored(layout.mask), _stored(layout.offset), tuple(map(_stored, layout.blocks)))
        terms[3:] = [_stored(tensor) if q.is_cpu else tensor for tensor in terms[3:]]
    else:
        run = _compiled(q.is_cpu)
    with reference.without_autocast(q):
        output = run(*terms, layout, call.scale, call.softcap)
    if in_callers_graph and q.is_cpu:
        output = _stored(output)
    return output if output.shape[3] == call.v.shape[3] else output[..., : call.v.shape[3]]


def _cpu_refusal(call: Call) -> str | None:
    if needs_grad(call):
        return "it has no backward pass on a CPU"
    if call.sink_logits is not None:
        return "on a CPU it does not give the log-sum-exp that sink_logits need"
    return None if _HAS_CPU_KERNEL else "its CPU kernel needs AVX2, and does not run on macOS"


def _shared_memory(device: torch.device) -> int:
    """The bytes that one block of threads may have, or 0 where torch does not say."""
    properties = torch.cuda.get_device_properties(device) if torch.cuda.is_available() else None
    return getattr(properties, "shared_memory_per_block_optin", 0)


def _kernel_options(q: Tensor, k: Tensor) -> "FlexKernelOptions | None":
    """For few queries PyTorch picks its decoding kernel, and raises if a group's queries do not fit one block."""
    if q.is_cuda and is_grouped(q, k) and q.shape[2] * (q.shape[1] // k.shape[1]) > flex_blocks.BLOCK:
        return {"BACKEND": "TRITON"}
    return None


@functools.cache
def _has_triton() -> bool:
    from torch.utils._triton import has_triton

    return has_triton()


@functools.cache
def _compiled(on_cpu: bool) -> Callable[..., Tensor]:
    # With symbolic sizes, the C++ that inductor writes for the CPU does not always compile.
    compiled: Callable[..., Tensor] = torch.compile(_fused, fullgraph=True, dynamic=False if on_cpu else None)

    def run(*arguments: object) -> Tensor:
        with torch._dynamo.config.patch(_COMPILER_SETTINGS):
            return compiled(*arguments)

    return run


def _stored(value: T) -> T:
    """`value`, with each tensor in it copied by an operator that the compiler cannot see into."""
    if isinstance(value, Mask):
        return type(value)(*[_stored(part) for part in vars(value).values()])
    return torch.ops.headwise.stored(value) if isinstance(value, Tensor) else value


torch.library.define("headwise::stored", "(Tensor tensor) -> Tensor")
torch.library.impl("headwise::stored", "default", torch.clone)


def _fused(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_bias: Tensor | None,
    alibi: Tensor | None,
    sink_logits: Tensor | None,
    layout: _Layout,
    scale: float,
    softcap: float | None,
) -> Tensor:
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention  # imports the compiler

    mask, offset, blocks = layout
    on_cpu = q.is_cpu

    def score_indices(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> ScoreIndices:
        return ScoreIndices(sample, head, query.long(), key.long(), pick(offset, sample))

    def sees(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return key >= 0 if mask is None else mask._sees(score_indices(sample, head, query, key))

    def modified(score: Tensor, sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        if softcap is not None:
            score = softcap * torch.tanh(score / softcap)
        if score_bias is not None:
            score = score + pick(score_bias, sample, head, query, key).float()
            # The GPU kernel multiplies scores by log2(e), which would turn the lowest float into a mask.
            score = torch.where(score < _LOW, score / 4 + 0.75 * _LOW, score)
        if alibi is not None:
            score = score - alibi[head] * reference.distances(score_indices(sample, head, query, key), torch.float32)
        # The CPU kernel's maximum can pass over a NaN and leave zeros; it cannot pass over infinity.
        return torch.where(score.isnan(), math.inf, score) if on_cpu else score

    named: dict[str, Any] = dict(zip(_BLOCK_LISTS, blocks, strict=True))
    block = flex_blocks.BLOCK
    block_mask = BlockMask(seq_lengths=(q.shape[2], k.shape[2]), **named, BLOCK_SIZE=(block, block), mask_mod=sees)
    attention = functools.partial(
        flex_attention, q, k, v, modified, block_mask, scale, is_grouped(q, k), kernel_options=_kernel_options(q, k)
    )
    if sink_logits is None:
        return attention()
    output, extra = attention(return_aux=AuxRequest(lse=True))
    # The keys' share of a softmax that includes the sink. An empty row is zero already, and its -inf must stay out.
    logsumexp = extra.lse.masked_fill(extra.lse == -math.inf, 0)
    return (output * torch.sigmoid(logsumexp - sink_logits[:, None])[..., None]).to(output.dtype)


def _layout(call: Call) -> _Layout:
    """Only masks made of plain numbers are cached. A tensor could change unnoticed."""
    device = call.q.device
    sizes = call.q.shape[2], call.k.shape[2], needs_grad(call), device
    # A CUDA graph would go on reading a cached layout after the cache had let it go.
    if is_eager(call.q) and not (call.q.is_cuda and torch.cuda.is_current_stream_capturing()):
        form = _plain_form(call.mask)
        if form is not None and isinstance(call.offset, int):
            stream = torch.cuda.current_stream(device) if call.q.is_cuda else None
            return _cached_layout(form, call.offset, *sizes, stream)
    return _new_layout(call.mask, call.offset, *sizes)


def _new_layout(
    mask: Mask | None, offset: int | Tensor, queries: int, keys: int, backward: bool, device: torch.device
) -> _Layout:
    offset = offset if isinstance(offset, Tensor) else torch.full((1,), offset, dtype=torch.int64, device=device)
    blocks = flex_blocks.block_lists(Window(None, None) if mask is None else mask, offset, queries, keys, backward)
    return _Layout(None if mask is None else _with_tensors(mask, device), offset, blocks)


@functools.lru_cache(maxsize=32)
def _cached_layout(
    form: tuple[Any, ...], offset: int, queries: int, keys: int, backward: bool, device: torch.device, stream: object
) -> _Layout:
    with torch.inference_mode(False):  # a later call may need to save it for a backward pass
        return _new_layout(_from_form(form), offset, queries, keys, backward, device)


def _plain_form(mask: Mask | None) -> tuple[Any, ...] | None:
    """The mask as nested tuples that compare by value, or None if it holds a tensor."""
    if isinstance(mask, Both | Either):
        left, right = _plain_form(mask.left), _plain_form(mask.right)
        return None if left is None or right is None else (type(mask), left, right)
    if isinstance(mask, Window):
        return Window, mask.before, mask.after
    if isinstance(mask, KeyLengths) and isinstance(mask.counts, int):
        return KeyLengths, mask.counts
    return () if mask is None else None


def _from_form(form: tuple[Any, ...]) -> Any:
    return form[0](*(_from_form(part) if isinstance(part, tuple) else part for part in form[1:])) if form else None


def _with_tensors(mask: Mask, device: torch.device) -> Mask:
    def held(number: int | None, *shape: int) -> Array:
        return None if number is None else torch.full(shape, number, dtype=torch.int64, device=device)

    if isinstance(mask, Both | Either):
        return type(mask)(_with_tensors(mask.left, device), _with_tensors(mask.right, device))
    if isinstance(mask, Window):
        return Window(held(mask.before), held(mask.after))
    if isinstance(mask, KeyLengths) and is_integer(mask.counts):
        return KeyLengths(held(mask.counts, 1, 1))
    return mask
