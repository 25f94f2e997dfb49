"""Run a 16-bit model in float32 without holding it in float32. Many processors are very slow in 16 bits."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from headwise.models.mapped import done_reading, is_unwritten
from headwise.models.quantized import is_quantized

_NARROW = (torch.bfloat16, torch.float16)


def widen(model: nn.Module) -> None:
    """In place, for a private copy."""
    for module in model.modules():
        tables: tuple[dict[str, Any], ...] = module._parameters, module._buffers
        for table in tables:
            for name, tensor in table.items():
                if is_quantized(tensor) and tensor.dtype in _NARROW:
                    table[name] = tensor.twin(requires_grad=False, dtype=torch.float32)
                if type(tensor) not in (nn.Parameter, Tensor) or tensor.layout != torch.strided:
                    continue
                if tensor.dtype in _NARROW or (tensor.dtype == torch.float32 and is_unwritten(tensor)):
                    table[name] = _Widened(tensor) if tensor.ndim > 1 else tensor.float()


def widened(values: Any) -> Any:
    """With each 16-bit tensor in it as float32."""
    return tree_map_only(Tensor, lambda tensor: tensor.float() if tensor.dtype in _NARROW else tensor, values)


class _Widened(Tensor):
    """Seems to be float32, and is so only during each operation. Then its file's pages are given back."""

    stored: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, stored: Tensor) -> "_Widened":
        self = Tensor._make_wrapper_subclass(
            cls, stored.shape, stored.stride(), dtype=torch.float32, device=stored.device
        )
        self.stored = stored
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        read: list[Tensor] = []

        def unwrapped(weight: _Widened) -> Tensor:
            read.append(weight.stored)
            return weight.stored

        args, options = tree_map_only(cls, unwrapped, (args, kwargs or {}))
        if operation.is_view:
            return tree_map_only(Tensor, cls, operation(*args, **options))
        if operation is torch.ops.aten.embedding.default:
            result = operation(*args, **options).float()
        else:
            result = operation(*widened(args), **widened(options))
        for weight in read:
            done_reading(weight)
        return result
