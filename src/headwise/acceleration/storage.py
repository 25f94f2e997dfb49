"""What a checkpoint keeps of an accelerated model. Packing depends on the processor, and is never kept."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from headwise.acceleration.accelerate import attach_to_pipeline, changing, hand_over, install, obstacle_of, reset
from headwise.acceleration.engine import SETTINGS
from headwise.acceleration.matrices import Rounding, holders_of, is_packable, matrix_of, rounded_weights
from headwise.acceleration.parts import structure_if_known
from headwise.backends.cpu.packed import Quantized
from headwise.models.adapters.sentence import pipeline_being_opened
from headwise.models.heads import unwrapped
from headwise.models.linear import Linear, Rows


@dataclass(eq=False)
class LazyWeights(Mapping[str, Quantized]):
    """Each is read from its source when it is asked for, so that they are never all in memory."""

    sources: Mapping[str, Any]
    read: Callable[[Any], Quantized]

    def __getitem__(self, name: str) -> Quantized:
        return self.read(self.sources[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.sources)

    def __len__(self) -> int:
        return len(self.sources)


def settings_of(model: nn.Module) -> dict[str, Any] | None:
    """The arguments that it was accelerated with, or None."""
    return next((dict(vars(module)[SETTINGS]) for module in model.modules() if SETTINGS in vars(module)), None)


def quantized_weights(model: nn.Module) -> Mapping[str, Quantized]:
    """The integers that a model runs on, as [outputs, inputs], by the names in `named_parameters`.

    Each is unpacked when it is asked for. There are none in a dtype or on a device where nothing runs rounded.
    """
    model = unwrapped(model)
    found = {id(getattr(module, name)): Linear(module, Rows(name)) for module, name, _ in rounded_weights(model)}
    weights = ((name, weight) for name, weight in model.named_parameters() if is_packable(weight))
    return LazyWeights({name: found[id(weight)] for name, weight in weights if id(weight) in found}, _unpacked)


def _unpacked(linear: Linear) -> Quantized:
    values = matrix_of(linear).unpacked()
    assert isinstance(values, Quantized)
    return values


def resume(
    model: nn.Module, settings: Mapping[str, Any], weights: Mapping[str, Quantized], *, keep_float: bool = False
) -> None:
    """Accelerate a model on these integers. Where the core cannot run it, it is only patched.

    Each is read once, in order. Unless the floats are kept, only the shape and dtype of its parameter are read, so
    that may be one expanded value.
    """
    model = unwrapped(model)
    with changing() as (edit, freed):
        reset(edit, model)
        if obstacle_of(model) is not None:
            return
        holders = holders_of(model)
        for name, values in weights.items():
            if (weight := model.get_parameter(name)).numel():
                rounding = Rounding.of(values, holders[id(weight)], weight if keep_float else None)
                if (shape := rounding.shape) != weight.shape:
                    raise ValueError(f"expected {name} of shape {list(weight.shape)}; got integers for {list(shape)}")
                hand_over(edit, holders[id(weight)], rounding, None if keep_float else freed)
        install(edit, model, structure_if_known(model), settings)
        if (pipeline := pipeline_being_opened()) is not None:
            attach_to_pipeline(edit, pipeline)
