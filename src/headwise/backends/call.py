"""The checks on a call that are torch's own, and what a backend may ask about its tensors."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from headwise.masks import shapes
from headwise.masks.call import Call as GenericCall
from headwise.masks.call import bind_call

Call: TypeAlias = GenericCall[Tensor]

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_MOST_LISTED = 64  # elements; up to here, Python finds the extremes sooner than torch starts to


class Stats(NamedTuple):
    """Summaries of attention weights. `key_totals` is [..., H, K] and the others are [..., H, Q]."""

    logsumexp: Tensor
    entropy: Tensor
    distance: Tensor
    top_key: Tensor
    key_totals: Tensor


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def needs_grad(call: Call) -> bool:
    if torch.is_grad_enabled():
        for tensor in (call.q, call.k, call.v, *call.extras()):  # torch 2.10 cannot compile a named tuple's properties
            if tensor is not None and tensor.requires_grad:
                return True
    return False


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


def extremes_of(integers: Tensor) -> tuple[int, int]:
    if integers.ndim == 1 and integers.numel() <= _MOST_LISTED:
        values = integers.tolist()
        return min(values), max(values)
    least, greatest = torch.aminmax(integers)
    return int(least), int(greatest)


class TorchFramework:
    def __init__(self, q: Tensor) -> None:
        self.q = q

    def convert(self, value: object, name: str) -> Tensor:
        tensor = self._tensor(value, name, None)
        return tensor if tensor.dtype in (torch.bool, torch.int64) else tensor.long()

    def floats(self, value: object, name: str) -> Tensor:
        shapes.check_not_boolean(value, name)
        tensor = self._tensor(value, name, sum_dtype(self.q.dtype))
        if tensor.dtype not in _DTYPES:
            raise TypeError(f"{name} must have a floating-point dtype; got {tensor.dtype}")
        return tensor

    def for_sums(self, array: Tensor) -> Tensor:
        return array.to(sum_dtype(self.q.dtype))

    def is_float64(self, array: Tensor) -> bool:
        return array.dtype == torch.float64

    def broadcast_to(self, array: Tensor, shape: Sequence[int]) -> Tensor:
        return array.expand(shape)

    def extremes(self, array: Tensor) -> tuple[int, int] | None:
        return extremes_of(array) if is_readable(array) and array.numel() else None

    def _tensor(self, value: object, name: str, dtype: torch.dtype | None) -> Tensor:
        if isinstance(value, Tensor):
            _check_placement(value, name, self.q)
            return value
        if hasattr(value, "strides") and hasattr(value, "copy"):
            value = value.copy()  # torch refuses NumPy's negative strides
        try:
            return torch.tensor(value, dtype=dtype, device=self.q.device)
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise ValueError(f"{name} must be a tensor, or lists of numbers of one shape: {error}") from None


def _check_tensors(q: Tensor, k: Tensor, v: Tensor | None) -> tuple[TorchFramework, Tensor, Tensor, Tensor]:
    v = k if v is None else v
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
    return TorchFramework(q), q, k, v


check_call = partial(bind_call, _check_tensors)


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
