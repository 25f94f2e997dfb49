"""Turn a model, or a copy of it, into what the user will serve. Only this file knows how acceleration works."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headwise.acceleration.accelerate import PRECISIONS, accelerate, obstacle_of
from headwise.acceleration.matrices import change_precision, rounded_weights
from headwise.acceleration.packing import Packer
from headwise.acceleration.storage import settings_of
from headwise.compression.subnetworks import Subnetwork
from headwise.compression.tracing import probed
from headwise.models.copies import frozen_copy
from headwise.models.heads import structure_of
from headwise.models.linear import Linear, Rows
from headwise.models.patching import patch, unpatch
from headwise.models.quantized import is_same_weight
from headwise.models.structure import Structure
from headwise.running.inputs import Batch
from headwise.running.predictions import Predictor

Weight = tuple[str, str]  # a module's path, and the name of its parameter


@dataclass
class Deployment:
    model: nn.Module  # the user's
    precision: str | None  # None leaves the model accelerated or not, as it came
    batches: Sequence[Batch]  # to calibrate int8
    saved_dtype: torch.dtype | None = None  # the weights are rounded to it, if they will be saved in a narrower one
    in_float32: list[Weight] = field(default_factory=list)

    @property
    def obstacle(self) -> str | None:
        """Why the model is only patched, though it should be accelerated."""
        return self.precision and obstacle_of(self.model)

    def apply(
        self,
        structure: Structure,
        subnetwork: Subnetwork,
        repaired: nn.Module | None,
        put: Callable[[Tensor, Tensor], object],
    ) -> None:
        """Cut that model in place, `put` the repaired copy's weights into it, and accelerate it."""
        model = structure.model
        subnetwork.cut(structure)
        for name, new in repaired.named_parameters() if repaired is not None else ():
            weight = model.get_parameter(name)
            if self.saved_dtype not in (None, new.dtype) and new.is_floating_point():
                put(weight, new.to(self.saved_dtype).to(new.dtype))
            elif not is_same_weight(new, weight):
                put(weight, new.detach())
        if self.obstacle:
            patch(model)
        elif self.precision is not None:
            settings: dict[str, Any] = (settings_of(self.model) or {}) | {"precision": self.precision}
            accelerate(model, batches=self.batches, **settings)
            change_precision(
                (Linear(model.get_submodule(path), Rows(name)) for path, name in self.in_float32), "float32"
            )

    def copy(self, subnetwork: Subnetwork, repaired: nn.Module | None = None) -> nn.Module:
        """A copy of the user's model after `apply`. One with no `repaired` weights is only fit to be timed."""
        twin = frozen_copy(self.model, fast_paths=self.precision is None)
        deployment = replace(self, batches=self.batches[:1]) if repaired is None else self
        deployment.apply(structure_of(twin), subnetwork, repaired, lambda weight, new: setattr(weight, "data", new))
        return twin

    def baselines(self) -> dict[str, nn.Module]:
        """The whole model as speed is reckoned from it, and then in each precision up to that of the result."""
        if self.precision is None:
            return {"stock": self.copy(Subnetwork())}
        models = {"stock": frozen_copy(self.model)}
        with suppress(ValueError):  # torch's layers cannot do without headwise once they have lost heads
            unpatch(models["stock"])
        for precision in dict.fromkeys(("float32", self.precision)):
            models[precision] = replace(self, precision=precision).copy(Subnetwork())
        return models


def check_precision(model: nn.Module, precision: str) -> None:
    if precision not in PRECISIONS:
        raise ValueError(f'precision must be "float32" or "int8"; got {precision!r}')
    if precision == "int8" and (obstacle := obstacle_of(model)) is not None:
        raise ValueError(
            f"cannot run {type(model).__name__} in int8, as {obstacle}. Or compress it with the precision float32"
        )


def stored_bytes(model: nn.Module) -> int:
    """The size of the tensors in its checkpoint. An int8 matrix has a scale for each row and column."""
    sizes = {
        id(value): value.nbytes for value in model.state_dict(keep_vars=True).values() if isinstance(value, Tensor)
    }
    for weight in (getattr(module, name) for module, name, _ in rounded_weights(model)):
        sizes[id(weight)] = weight.numel() and weight.numel() + 4 * sum(weight.shape)
    return sum(sizes.values())


def most_harmed(served: Predictor, batches: Sequence[Batch]) -> list[list[Weight]]:
    """The int8 weights, in the sets that must share a precision, by how far their rounding moves the predictions."""
    predictor = Predictor(served.model, served.output)
    sets: dict[int, list[Weight]] = defaultdict(list)  # such a set shares one tensor of scales
    nudges: list[tuple[int, Tensor]] = []

    def nudge(key: int, exact: Callable[[Tensor, Tensor], Tensor], _: object, args: tuple, output: Tensor) -> Tensor:
        error = exact(args[0].detach(), output.detach()) - output.detach()
        nudges.append((key, torch.zeros_like(output[..., :1], requires_grad=True)))
        return output + nudges[-1][1] * error

    paths = {module: path for path, module in predictor.model.named_modules()}
    for module, name, rounding in rounded_weights(predictor.model):
        sets[key := id(rounding if rounding.input_scale is None else rounding.input_scale)].append(
            (paths[module], name)
        )
        if name == "weight":
            module.register_forward_hook(partial(nudge, key, _in_int8(module)))
    harms = dict.fromkeys(sets, 0.0)
    for batch in batches:
        with torch.enable_grad():
            prediction = predictor(predictor.prepare(batch))
        for (key, _), gradient in zip(nudges, probed(predictor, prediction, [n for _, n in nudges]), strict=True):
            harms[key] += float(gradient.square().sum())
        nudges.clear()
    return [sets[key] for key in sorted(sets, key=harms.__getitem__, reverse=True)]


def _in_int8(module: nn.Module) -> Callable[[Tensor, Tensor], Tensor]:
    """What the module gives in int8, from its input and its output in float32."""
    if isinstance(module, nn.Embedding):
        table = Packer().matrix(Linear(module))
        return lambda ids, rows: rows + table.rows(ids.long()) - module.weight[ids]  # a subclass may scale its rows
    projection = Packer().projection(Linear(module))
    return lambda x, _: projection(x)
