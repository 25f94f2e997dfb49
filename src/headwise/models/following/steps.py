"""Record one forward pass as a graph, with a step for each operation on what the inputs lead to."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from headwise.models.edits import Edit
from headwise.models.following.norms import measured_norm
from headwise.models.linear import Linear
from headwise.models.structure import Norm

_SYNONYMS = {"radd": "add", "iadd": "add", "rmul": "mul", "imul": "mul", "truediv": "div", "itruediv": "div"}
_CONVERTING = {"dropout", "contiguous", "to", "type", "type_as", "float", "bfloat16", "half"}
_SWAPPING = {"transpose", "permute", "swapaxes"}
_RESHAPING = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "clone"}


@dataclass(eq=False, repr=False)
class Step:
    """What made one tensor. A norm's module is one step."""

    name: str  # of the function, or "input" or "norm"
    shape: torch.Size
    inputs: list["Step"] = field(default_factory=list)
    module: nn.Module | None = None  # the innermost that was running
    weights: tuple[Tensor, ...] = ()  # the parameters that it read
    function: Callable[..., Any] | None = None
    args: tuple[Any, ...] = ()  # with steps in the place of their tensors
    kwargs: dict[str, Any] = field(default_factory=dict)
    part: int = 0  # which of the function's results
    norm: Norm | None = None

    @property
    def is_projection(self) -> bool:
        return self.name == "linear" and isinstance(self.module, nn.Linear) and Linear(self.module).is_plain

    @property
    def is_sum(self) -> bool:
        return self.name == "add" and len(self.args) == 2 and not self.kwargs

    @property
    def reads_first_argument(self) -> bool:
        return bool(self.args) and isinstance(self.args[0], Step)

    @property
    def passes_on(self) -> bool:
        """Whether each row of its input comes out as it went in."""
        if self.name not in _CONVERTING | _SWAPPING | _RESHAPING or not self.reads_first_argument:
            return False
        before = self.inputs[0].shape
        return before[-1:] == self.shape[-1:] and before.numel() == self.shape.numel()

    @property
    def swaps_axes(self) -> bool:
        return self.name in _SWAPPING and self.passes_on

    @property
    def factor(self) -> float | Tensor | None:
        """The number or the vector, the same for any input, by which it multiplies each row."""
        if self.name not in ("mul", "div") or len(self.args) != 2 or len(self.inputs) != 1 or self.kwargs:
            return None
        is_first = isinstance(self.args[0], Step)
        other = self.args[is_first]
        if (self.name == "div" and not is_first) or (isinstance(other, Tensor) and other.shape[:-1].numel() != 1):
            return None
        if isinstance(other, Tensor):
            other = other.item() if other.numel() == 1 else other.flatten()
        return other if self.name == "mul" else 1 / other

    @property
    def source(self) -> "Step":
        """The nearest step, from this one back, that does more than pass rows on."""
        return self.inputs[0].source if self.passes_on else self


class Recorder(TorchFunctionMode):
    """`steps` are in running order. They hold no activations, so recording takes little memory."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.read_by: dict[nn.Module, Step | None] = {}  # the first argument of each module's first call
        self._steps = WeakIdKeyDictionary()
        self._weights = WeakIdKeyDictionary()  # of a constant: the parameters that it was made from
        self._running: list[tuple[nn.Module, int, Step | None]] = []

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        with Edit() as edit, self:
            for module in model.modules():
                edit.before(module, partial(self._enter, module is model), with_kwargs=True)
                edit.after(module, self._leave, prepend=True)
            yield

    def step_of(self, value: object) -> Step | None:
        return self._steps.get(value) if isinstance(value, Tensor) else None

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").strip("_")
        tensors = _tensors_in((args, kwargs))
        inputs = [step for step in map(self.step_of, tensors) if step is not None]
        stand_ins = tuple(self.step_of(each) or each for each in args)
        version = args[0]._version if name in _CONVERTING and args and self.step_of(args[0]) else None
        result = func(*args, **kwargs)
        if version is not None and result is args[0] and args[0]._version == version and not _drops(name, args, kwargs):
            return result
        weights = tuple(weight for each in tensors for weight in self._weights_of(each))
        module = self._running[-1][0] if self._running else None
        for part, tensor in enumerate(_tensors_in(args[0] if name == "setitem" else result)):
            if inputs or name == "linear":  # the core's results are not seen to come from its arguments
                known = _SYNONYMS.get(name, name)
                self._add(tensor, Step(known, tensor.shape, inputs, module, weights, func, stand_ins, kwargs, part))
            elif weights:
                self._weights[tensor] = weights
        return result

    def _weights_of(self, tensor: Tensor) -> tuple[Tensor, ...]:
        return (tensor,) if isinstance(tensor, nn.Parameter) else self._weights.get(tensor, ())

    def _add(self, tensor: Tensor, step: Step) -> None:
        self._steps[tensor] = step
        self.steps.append(step)

    def _enter(self, is_model: bool, module: nn.Module, args: tuple, kwargs: dict) -> None:
        tensors = _tensors_in((args, kwargs))
        for tensor in tensors if is_model else ():
            self._add(tensor, Step("input", tensor.shape))
        first = self.step_of(tensors[0]) if tensors else None
        self.read_by.setdefault(module, first)
        self._running.append((module, len(self.steps), first))

    def _leave(self, module: nn.Module, args: tuple, result: object) -> None:
        _, start, first = self._running.pop()
        if first is None or len(args) != 1 or not isinstance(result, Tensor) or result.shape != first.shape:
            return
        with torch._C.DisableTorchFunction():
            norm = measured_norm(module, result)
        if norm is not None:
            del self.steps[start:]
            self._add(result, Step("norm", result.shape, [first], module, norm=norm))


def _drops(name: str, args: tuple, kwargs: dict) -> bool:
    """Dropout hands an empty tensor back even while it is on, so its share and its flag must tell."""
    return name == "dropout" and all([*args[1:], *(value for key, value in kwargs.items() if key != "inplace")])


def _tensors_in(value: object) -> list[Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, Tensor)]
