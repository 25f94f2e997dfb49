"""One checked attention call, in the form that every backend takes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headwise.masks import Mask, check_mask, shapes

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class Call(NamedTuple):
    q: Tensor  # [B, H, Q, D]
    k: Tensor  # [B, G, K, D]
    v: Tensor  # [B, G, K, Dv]; k again where only weights are wanted
    mask: Mask | None  # bound to this call
    offset: int | Tensor  # a tensor is int64 [B or 1]
    scale: float
    softcap: float | None
    score_bias: Tensor | None  # [B or 1, H or 1, Q or 1, K or 1]
    alibi: Tensor | None  # [H], in the type that sums run in, like the next two
    sink_logits: Tensor | None  # [H]
    score_weight: Tensor | None  # [H, D]; its presence makes the scoring additive
    dropout: float
    leading: tuple[int, ...]  # the caller's axes that B stands for

    @property
    def inputs(self) -> tuple[Tensor | None, ...]:
        """Everything that can have a gradient."""
        return self.q, self.k, self.v, *self.extras()

    def extras(self) -> tuple[Tensor | None, ...]:
        return self.score_bias, self.alibi, self.sink_logits, self.score_weight

    def with_inputs(self, inputs: Sequence[Any]) -> "Call":
        q, k, v, score_bias, alibi, sink_logits, score_weight = inputs
        return self._replace(
            q=q, k=k, v=v, score_bias=score_bias, alibi=alibi, sink_logits=sink_logits, score_weight=score_weight
        )

    def needs_grad(self) -> bool:  # torch 2.10 cannot compile a named tuple's properties
        if torch.is_grad_enabled():
            for tensor in (self.q, self.k, self.v, *self.extras()):
                if tensor is not None and tensor.requires_grad:
                    return True
        return False

    def unflatten(self, result: Tensor) -> Tensor:
        return result if len(self.leading) == 1 else result.reshape((*self.leading, *result.shape[1:]))


class Stats(NamedTuple):
    """Summaries of attention weights. `key_totals` is [..., H, K] and the others are [..., H, Q]."""

    logsumexp: Tensor
    entropy: Tensor
    distance: Tensor
    top_key: Tensor
    key_totals: Tensor


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def is_transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is at work, which only plain PyTorch operations follow."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def is_eager(tensor: Tensor) -> bool:
    """Whether `tensor` holds real values, and nothing is recording the operations on it."""
    return (
        not torch.compiler.is_compiling()
        and type(tensor) in _PLAIN_TYPES
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._is_tracing()
    )


def is_readable(tensor: Tensor) -> bool:
    """Whether Python can look at the values of `tensor` without stalling a device, or breaking a trace or transform."""
    return is_eager(tensor) and tensor.is_cpu and not is_transformed()


class TorchFramework:
    def __init__(self, q: Tensor) -> None:
        self.q = q

    def convert(self, value: Any, name: str) -> Tensor:
        tensor = self._tensor(value, name, None)
        return tensor if tensor.dtype in (torch.bool, torch.int64) else tensor.long()

    def floats(self, value: Any, name: str) -> Tensor:
        if shapes.element_kind(value) == "bool":
            raise TypeError(f"{name} takes numbers; got booleans, which belong in masks.allow or masks.block")
        tensor = self._tensor(value, name, sum_dtype(self.q.dtype))
        if tensor.dtype not in _DTYPES:
            raise TypeError(f"{name} must have a floating-point dtype; got {tensor.dtype}")
        return tensor

    def broadcast_to(self, array: Tensor, shape: Sequence[int]) -> Tensor:
        return array.expand(shape)

    def extremes(self, array: Tensor) -> tuple[int, int] | None:
        if not (is_readable(array) and array.numel()):
            return None
        least, greatest = torch.aminmax(array)
        return int(least), int(greatest)

    def _tensor(self, value: Any, name: str, dtype: torch.dtype | None) -> Tensor:
        if isinstance(value, Tensor):
            _check_placement(value, name, self.q)
            return value
        if hasattr(value, "strides"):
            value = value.copy()  # torch refuses NumPy's negative strides
        try:
            return torch.tensor(value, dtype=dtype, device=self.q.device)
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise ValueError(f"{name} must be a tensor, or lists of numbers of one shape: {error}") from None


def check_call(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    mask: Mask | None,
    offset: Any,
    scale: float | None = None,
    softcap: float | None = None,
    score_bias: Any = None,
    alibi: Any = None,
    sink_logits: Any = None,
    dropout: float = 0.0,
    score_weight: Any = None,
) -> Call:
    q, k, values = _check_tensors(q, k, k if v is None else v)
    q_shape, k_shape, v_shape = q.shape, k.shape, values.shape
    sizes = shapes.check_sizes(q_shape, k_shape, None if v is None else v_shape)
    leading = sizes.leading
    if len(leading) != 1 or not q_shape[0] == k_shape[0] == v_shape[0]:
        q, k, values = (_flatten_leading(tensor, leading) for tensor in (q, k, values))
    framework = TorchFramework(q)
    if score_bias is not None:
        score_bias = shapes.per_score(framework.floats(score_bias, "score_bias"), "score_bias", sizes, framework)
        if score_bias.dtype == torch.float64 != q.dtype:  # narrowing it could turn a finite bias into a mask
            raise TypeError(f"score_bias must be float32 or narrower when q is {q.dtype}; got torch.float64")
    return Call(
        q,
        k,
        values,
        None if mask is None else check_mask(mask)._bind(sizes, framework),
        shapes.check_offset(offset, sizes, framework),
        shapes.check_scale(scale, sizes.head_dim),
        None if softcap is None else shapes.check_softcap(softcap),
        score_bias,
        None if alibi is None else _per_head(alibi, "alibi", framework, sizes.heads),
        None if sink_logits is None else _per_head(sink_logits, "sink_logits", framework, sizes.heads),
        None if score_weight is None else _per_head(score_weight, "w", framework, sizes.heads, sizes.head_dim),
        0.0 if type(dropout) is float and dropout == 0.0 else shapes.check_probability(dropout, "dropout"),
        leading,
    )


def _check_tensors(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    _check_placement(q, "q", q)
    _check_placement(k, "k", q)
    _check_placement(v, "v", q)
    if torch._C._is_any_autocast_enabled():
        q, k, v = _autocast(q), _autocast(k), _autocast(v)
    dtype = q.dtype
    if dtype not in _DTYPES or k.dtype != dtype or v.dtype != dtype:
        raise TypeError(
            "q, k and v must share one dtype of float32, bfloat16, float16 and float64; "
            f"got {q.dtype}, {k.dtype} and {v.dtype}"
        )
    return q, k, v


def _check_placement(tensor: Tensor, name: str, q: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor; got {type(tensor).__name__}")
    if tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor; got a {'nested' if tensor.is_nested else tensor.layout} one")
    if not (tensor.is_cpu and q.is_cpu) and tensor.device != q.device:
        raise ValueError(f"{name} must be on q's device, {q.device}; got {tensor.device}")


def _autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    if tensor.dtype in _DTYPES[:3] and torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def _flatten_leading(tensor: Tensor, leading: tuple[int, ...]) -> Tensor:
    trailing = tensor.shape[-3:]
    return tensor.expand((*leading, *trailing)).reshape((math.prod(leading), *trailing))


def _per_head(value: Any, name: str, framework: TorchFramework, *shape: int) -> Tensor:
    return shapes.per_head(framework.floats(value, name), name, *shape).to(sum_dtype(framework.q.dtype))
