"""What a checkpoint keeps of an accelerated model. Packing depends on the processor, and is never kept."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from headwise.acceleration.accelerate import attach_to_pipeline, install, obstacle_of, reset
from headwise.acceleration.engine import SETTINGS
from headwise.acceleration.int8 import input_scale_of, int8_scales
from headwise.acceleration.parts import structure_if_known
from headwise.acceleration.rounding import dequantize, quantize
from headwise.backends.cpu import core
from headwise.backends.cpu.packed import Quantized
from headwise.models.adapters.sentence import pipeline_being_opened
from headwise.models.edits import Edit
from headwise.models.heads import unwrapped
from headwise.models.linear import Linear, Rows

Pieces = Mapping[str, Tensor]  # "weight" [outputs, inputs] in int8, "scale", "input_scale", and perhaps "transposed"


def settings_of(model: nn.Module) -> dict[str, Any] | None:
    """The arguments that it was accelerated with, or None."""
    return next((dict(vars(module)[SETTINGS]) for module in model.modules() if SETTINGS in vars(module)), None)


def int8_weights(model: nn.Module) -> dict[str, dict[str, Tensor]]:
    """By the names in `named_parameters`. Empty once the model has left float32, as it then runs no int8."""
    model = unwrapped(model)
    names = {id(weight): name for name, weight in model.named_parameters() if weight.dtype == torch.float32}
    found = {}
    for module in model.modules():
        for attribute in int8_scales(module):
            linear, name = Linear(module, Rows(attribute)), names.get(id(getattr(module, attribute)))
            if name is not None and name not in found and (input_scale := input_scale_of(linear)) is not None:
                found[name] = quantize(linear.weight.detach().cpu(), input_scale.clone(), turned=False)._asdict()
                del found[name]["turned"]
                if linear.is_transposed:
                    found[name]["transposed"] = torch.ones(1, dtype=torch.bool)
    return found


def float_weight(pieces: Pieces) -> Tensor:
    """In the shape of the parameter."""
    weight, scale, input_scale = (pieces.get(name) for name in Quantized._fields[:3])
    if weight is None or scale is None or input_scale is None:
        raise ValueError(f"an int8 weight needs the pieces {', '.join(Quantized._fields[:3])}; got {', '.join(pieces)}")
    dtypes, shape = (weight.dtype, scale.dtype, input_scale.dtype), (*scale.shape, *input_scale.shape)
    if (
        dtypes != (torch.int8, torch.float32, torch.float32)
        or (scale.ndim, weight.ndim) != (1, 2)
        or weight.shape != shape
    ):
        raise ValueError(f"the scales {list(shape)} do not fit an int8 weight of {weight.dtype} {list(weight.shape)}")
    if not bool((input_scale.isfinite() & (input_scale > 0)).all()):
        raise ValueError("the input scales of an int8 weight must be positive and finite")
    whole = dequantize(Quantized(weight, scale, input_scale))
    return whole.T.contiguous() if "transposed" in pieces else whole


def resume(model: nn.Module, settings: Mapping[str, Any], weights: Mapping[str, Pieces]) -> None:
    """Accelerate a model as it was, once it holds each `float_weight`. Where the core cannot run it, it is patched."""
    model = unwrapped(model)
    by_weight = {id(model.get_parameter(name)): pieces["input_scale"].clone() for name, pieces in weights.items()}
    held = [(module, name, weight) for module in model.modules() for name, weight in module._parameters.items()]
    scales = {(module, name): by_weight[id(weight)] for module, name, weight in held if id(weight) in by_weight}
    with core.safe_to_fork_afterwards(), Edit(lasting=True) as edit:
        reset(edit, model)
        if obstacle_of(model) is None:
            install(edit, model, structure_if_known(model), scales, settings)
            if (pipeline := pipeline_being_opened()) is not None:
                attach_to_pipeline(edit, pipeline)
