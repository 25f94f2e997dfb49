"""Turn a model, or a copy of it, into what the user will serve."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from headwise.acceleration.accelerate import PRECISIONS, accelerate, obstacle_of
from headwise.acceleration.matrices import ROUNDED
from headwise.acceleration.rounding import quantize
from headwise.acceleration.storage import quantized_weights, resume, settings_of
from headwise.backends.cpu.packed import Quantized
from headwise.compression.subnetworks import Subnetwork
from headwise.models.copies import frozen_copy
from headwise.models.heads import structure_of
from headwise.models.linear import Linear, Rows
from headwise.models.patching import patch, unpatch
from headwise.models.quantized import is_quantized, is_same_weight
from headwise.models.structure import Structure
from headwise.running.inputs import Batch

Integers = Mapping[str, Quantized]  # by the name of a parameter


@dataclass
class Deployment:
    """Calibrating int4 takes minutes, so each candidate is rounded once, and is judged and served on those integers."""

    model: nn.Module  # the user's
    precision: str | None  # None leaves the model accelerated or not, as it came
    batches: Sequence[Batch]  # to calibrate the rounding
    saved_dtype: torch.dtype | None = None  # the weights are rounded to it, if they will be saved in a narrower one
    spared: dict[str, str] = field(default_factory=dict)  # the parameters that a budget keeps in a wider precision
    _of_repaired: WeakKeyDictionary[nn.Module, Integers] = field(default_factory=WeakKeyDictionary)

    @property
    def obstacle(self) -> str | None:
        """Why the model is only patched, though it should be accelerated."""
        return self.precision and obstacle_of(self.model)

    def spared_in(self, precision: str) -> list[str]:
        return [name for name, wider in self.spared.items() if wider == precision]

    def apply(
        self,
        structure: Structure,
        subnetwork: Subnetwork,
        repaired: nn.Module | None,
        put: Callable[[Tensor, Tensor], object],
    ) -> None:
        """Cut that model in place, `put` the repaired copy's weights into it, and accelerate it."""
        model = structure.model
        keep_float = not any(map(is_quantized, model.parameters()))
        subnetwork.cut(structure)
        for name, new in repaired.named_parameters() if repaired is not None else ():
            weight = model.get_parameter(name)
            if self.saved_dtype not in (None, new.dtype) and new.is_floating_point():
                put(weight, new.to(self.saved_dtype).to(new.dtype))
            elif not is_same_weight(new, weight):
                put(weight, new.detach())
        settings: dict[str, Any] = {"skip_padding": None} | (settings_of(self.model) or {})
        settings["precision"] = self.precision
        if self.obstacle:
            patch(model)
        elif self.precision in ROUNDED:
            resume(model, settings, self._integers(model, subnetwork, repaired), keep_float=keep_float)
        elif self.precision is not None:
            accelerate(model, **settings)

    def copy(self, subnetwork: Subnetwork, repaired: nn.Module | None = None) -> nn.Module:
        """A copy of the user's model after `apply`. A cut one with no `repaired` weights is only fit to be timed."""
        twin = frozen_copy(self.model, fast_paths=self.precision is None)
        self.apply(structure_of(twin), subnetwork, repaired, lambda weight, new: setattr(weight, "data", new))
        return twin

    def baselines(self) -> dict[str, nn.Module]:
        """The whole model as speed is reckoned from it, and then in each precision up to that of the result."""
        if self.precision is None:
            return {"stock": self.copy(Subnetwork())}
        models = {"stock": frozen_copy(self.model)}
        with suppress(ValueError):  # torch's layers cannot do without headwise once they have lost heads
            unpatch(models["stock"])
        if self.precision != "float32":
            models["float32"] = replace(self, precision="float32").copy(Subnetwork())
        return models | {self.precision: self.copy(Subnetwork())}

    @cached_property
    def _of_whole(self) -> Integers:
        return self._calibrated(self.model)

    def _calibrated(self, model: nn.Module) -> Integers:
        twin = accelerate(frozen_copy(model), precision=str(self.precision), batches=self.batches)
        return dict(quantized_weights(twin))

    def _integers(self, model: nn.Module, subnetwork: Subnetwork, repaired: nn.Module | None) -> Integers:
        if subnetwork.is_whole:
            found = self._of_whole
        elif repaired is None:
            matrices = {name: _matrix(model, name) for name in self._of_whole}
            found = {
                name: _to_time(each, self._of_whole[name].precision) for name, each in matrices.items() if each.numel()
            }
        elif (found := self._of_repaired.get(repaired, {})) == {}:
            found = self._of_repaired[repaired] = self._calibrated(model)
        integers = {name: each for name, each in found.items() if self.spared.get(name) != "float32"}
        for name in self.spared_in("int8"):
            if name in integers and integers[name].precision == "int4":
                integers[name] = quantize(_matrix(model, name), integers[name].input_scale)
        return integers


def check_precision(model: nn.Module, precision: str) -> None:
    if precision not in PRECISIONS:
        raise ValueError(f'precision must be "float32", "int8" or "int4"; got {precision!r}')
    if precision in ROUNDED and (obstacle := obstacle_of(model)) is not None:
        raise ValueError(f"cannot run {type(model).__name__} in {precision}, as {obstacle}. Or compress it in float32")


def stored_bytes(model: nn.Module, dtype: torch.dtype | None = None) -> int:
    """The size of the tensors in its checkpoint, with its floats in `dtype` if that is given."""
    sizes = {
        id(value): value.numel() * (dtype if dtype and value.is_floating_point() else value.dtype).itemsize
        for value in model.state_dict(keep_vars=True).values()
        if isinstance(value, Tensor)
    }
    for name, quantized in quantized_weights(model).items():
        sizes[id(model.get_parameter(name))] = sum(piece.nbytes for piece in quantized if isinstance(piece, Tensor))
    return sum(sizes.values())


def _matrix(model: nn.Module, name: str) -> Tensor:
    """[outputs, inputs]."""
    path, _, parameter = name.rpartition(".")
    return Linear(model.get_submodule(path), Rows(parameter)).weight


def _to_time(matrix: Tensor, precision: str) -> Quantized:
    """Speed does not depend on the values, so one row stands for them all."""
    row = quantize(matrix[:1], matrix.new_ones(matrix.shape[1], dtype=torch.float32), precision)
    weight, scale = (piece.repeat_interleave(len(matrix), 0) for piece in row[:2])
    return row._replace(weight=weight, scale=scale)
