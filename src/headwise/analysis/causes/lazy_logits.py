"""Logits that are computed only at the positions that are read.

A metric nearly always reads one position of each sample, and a vocabulary can cost as much as half the layers.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_FACTS = {Tensor.size, Tensor.dim, Tensor.__len__, Tensor.is_floating_point}
_FACTS |= {getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")}


class LazyLogits(Tensor):
    """Stands for `project(states)`. Indexing it computes the rows that it touches, and anything else computes all."""

    @staticmethod
    def __new__(cls, project: Callable[[Tensor], Tensor], states: Tensor, like: Tensor) -> "LazyLogits":
        """`like` is any result of `project`."""
        shape = *states.shape[:-1], like.shape[-1]
        return Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)

    def __init__(self, project: Callable[[Tensor], Tensor], states: Tensor, like: Tensor) -> None:
        self._project, self._states = project, states
        self._computed = like.new_empty(self.shape)
        self._missing = like.new_ones(states.shape[:-1], dtype=torch.bool)

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if func in _FACTS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        if func is Tensor.__getitem__ and isinstance(args[0], cls):
            return args[0]._read(tree_map_only(cls, cls._whole, args[1]))
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls._whole, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _read(self, index: Any) -> Tensor:
        missing = self._missing
        numbers = torch.arange(missing.numel(), dtype=torch.int32, device=missing.device).view(*missing.shape, 1)
        touched = numbers.expand(self._computed.shape)[index]
        # Drop the expanded axis, so that each row is listed once and not for each of its logits.
        once = touched[tuple(slice(None if stride else 1) for stride in touched.stride())]
        self._compute(torch.zeros_like(missing).view(-1).index_fill_(0, once.flatten().long(), True).view_as(missing))
        return self._computed[index]

    def _whole(self) -> Tensor:
        self._compute(self._missing)
        return self._computed

    def _compute(self, wanted: Tensor) -> None:
        if (rows := wanted & self._missing).all():
            self._computed = self._project(self._states)
        elif rows.any():
            self._computed[rows] = self._project(self._states[rows])
        self._missing &= ~rows
