"""One way to read, write and cut a projection, however its module stores it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from headwise.models.edits import Edit
from headwise.models.quantized import INPUT_SCALES, QuantizedParameter, cut_rounding

PLAIN_PARAMETERS = (nn.Parameter, QuantizedParameter)


class Rows(NamedTuple):
    """Some rows of the parameter `name`: from `start` to `stop`, in each of its `repeats` equal stretches."""

    name: str
    start: int = 0
    stop: int | None = None
    repeats: int = 1

    def view(self, whole: Tensor) -> Tensor:
        return whole.unflatten(0, (self.repeats, len(whole) // self.repeats))[:, self.start : self.stop]

    def spans(self, total: int) -> list[range]:
        """Of a parameter with that many rows."""
        size = total // self.repeats
        return [range(at * size, (at + 1) * size)[self.start : self.stop] for at in range(self.repeats)]

    def read(self, whole: Tensor) -> Tensor:
        return whole if self.stop is None else self.view(whole).flatten(0, 1)


@dataclass(frozen=True, eq=False)
class Linear:
    """An nn.Linear, a Conv1D, or a part of a fused matrix, perhaps under LoRA. Parts of one matrix share `module`."""

    module: nn.Module
    weights: Rows = Rows("weight")  # noqa: RUF009
    biases: Rows = Rows("bias")  # noqa: RUF009

    @property
    def weight(self) -> Tensor:
        """[outputs, inputs], with LoRA merged."""
        whole = self.merged
        return self.weights.read(whole.T if self.is_transposed else whole)

    @property
    def merged(self) -> Tensor:
        """The whole parameter, in its own layout, with LoRA merged."""
        whole = getattr(self.base, self.weights.name)
        for adapter in self._adapters:
            whole = whole + self.module.get_delta_weight(adapter).to(whole.dtype)  # type: ignore[operator]
        return whole

    @property
    def bias(self) -> Tensor | None:
        whole = getattr(self.base, self.biases.name)
        return None if whole is None else self.biases.read(whole)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(self.base, self.weights.name).dtype

    @property
    def in_features(self) -> int:
        """As the module states it, which holds for packed and sharded weights too. 0 if it does not say."""
        return getattr(self.base, "in_features", getattr(self.base, "nx", 0))

    @property
    def is_whole(self) -> bool:
        return self.weights.stop is None

    @property
    def is_plain(self) -> bool:
        """Whether it has ordinary parameters: no adapter, parametrization, sharding, offloading or foreign format."""
        module, kind = self.module, type(self.module)
        own = dict(module.named_parameters(recurse=False))
        usual = (
            kind in (nn.Linear, NonDynamicallyQuantizableLinear)
            or kind.__module__ in ("transformers.pytorch_utils", "headwise.models.adapters.pruned")
            or isinstance(module, nn.MultiheadAttention)
        )
        offloaded = hasattr(module, "_hf_hook") and any(parameter.is_meta for parameter in own.values())
        is_ordinary = all(type(parameter) in PLAIN_PARAMETERS for parameter in own.values())
        return usual and self.weights.name in own and not offloaded and is_ordinary

    @property
    def is_readable(self) -> bool:
        """Whether `weight` and `bias` are all that the module computes with, in eval mode."""
        lora: Any = self.module
        if type(lora).__module__ != "peft.tuners.lora.layer":
            return self.is_plain
        is_simple = not lora.lora_variant and not any(lora.lora_bias.values())
        return is_simple and not (lora.merged and lora.disable_adapters) and Linear(self.base).is_plain

    def parameters(self) -> list[nn.Parameter]:
        return list(self.module.parameters(recurse=self.base is not self.module))

    @torch.no_grad()
    def write(
        self, weight: Tensor, bias: Tensor | None = None, put: Callable[[Tensor, Tensor], object] = Tensor.copy_
    ) -> None:
        """In place, into plain weights. A whole projection with no bias gains the one given."""
        whole = getattr(self.module, self.weights.name)
        if bias is not None and self.bias is None:
            setattr(self.module, self.biases.name, nn.Parameter(whole.new_zeros(len(bias)), whole.requires_grad))
        for rows, values in ((self.weights, weight), (self.biases, bias)):
            if values is not None:
                whole = getattr(self.module, rows.name)
                place = rows.view(whole.T if self.is_transposed and whole.ndim == 2 else whole)
                put(place, values.reshape(place.shape))

    def keep_columns(self, columns: Sequence[int]) -> None:
        keep_along(self.module, self.weights.name, columns, axis=int(not self.is_transposed))
        setattr(self.module, "nx" if self.is_transposed else "in_features", len(columns))
        if (name := self.weights.name) in (scales := vars(self.module).get(INPUT_SCALES, {})):
            with Edit(lasting=True) as edit:
                edit.set(self.module, INPUT_SCALES, scales | {name: scales[name][list(columns)]})

    @property
    def base(self) -> nn.Module:
        """The module under any LoRA."""
        return self.module._modules.get("base_layer") or self.module

    @property
    def is_transposed(self) -> bool:
        """A Conv1D keeps its weight as [inputs, outputs]."""
        return "nf" in vars(self.base)

    @property
    def _adapters(self) -> list[str]:
        lora: Any = self.module
        if not hasattr(lora, "lora_A") or lora.merged or lora.disable_adapters:
            return []
        return [name for name in lora.active_adapters if name in lora.lora_A]


def keep_rows(choices: Iterable[tuple[Linear, Sequence[int]]]) -> None:
    """Cut each projection to these of its rows. The parts of a fused matrix must come in one call."""
    kept: dict[tuple[nn.Module, str, int], list[int]] = {}
    for linear, chosen in choices:
        for rows, axis in ((linear.weights, int(linear.is_transposed)), (linear.biases, 0)):
            if (whole := getattr(linear.module, rows.name)) is not None:
                places = rows.read(torch.arange(whole.shape[axis], device="cpu")).tolist()
                kept.setdefault((linear.module, rows.name, axis), []).extend(places[row] for row in chosen)
    for (module, name, axis), places in kept.items():
        keep_along(module, name, sorted(places), axis)
        if name == "weight":
            setattr(module, "nf" if axis else "out_features", len(places))


def keep_along(module: nn.Module, name: str, indices: Sequence[int], axis: int = 0) -> None:
    """Replace a parameter, unless it is None, by a part of it. The old one is not written to."""
    if (whole := getattr(module, name)) is None:
        return
    values = whole.index_select(axis, torch.tensor(indices, dtype=torch.int64, device=whole.device))
    setattr(module, name, nn.Parameter(values, whole.requires_grad))
    cut_rounding(module, name, whole, indices, axis)


def features(units: Sequence[int], size: int) -> list[int]:
    return [unit * size + feature for unit in units for feature in range(size)]
