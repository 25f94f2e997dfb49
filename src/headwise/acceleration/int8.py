"""Which weights run as int8, and the factors that the inputs of each are scaled by.

Those scales are all the state that int8 has: the integers follow from them and the float weights, which never change.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from headwise.models.edits import Edit, undo_attributes
from headwise.models.linear import INPUT_SCALES, Linear


def int8_scales(module: nn.Module) -> dict[str, Tensor]:
    """By the name of the parameter."""
    return vars(module).get(INPUT_SCALES, {})


def input_scale_of(*linears: Linear) -> Tensor | None:
    """For projections that are packed as one. None where they run in float32."""
    first, *others = (int8_scales(linear.base).get(linear.weights.name) for linear in linears)
    if first is None or not all(other is not None and torch.equal(first, other) for other in others):
        return None
    weight = getattr(linears[0].base, linears[0].weights.name)
    return first if weight.numel() and len(first) == weight.shape[not linears[0].is_transposed] else None


def unless_ones(input_scale: Tensor) -> Tensor | None:
    return None if bool((input_scale == 1).all()) else input_scale


def keep_in_float32(linears: Iterable[Linear]) -> None:
    """From the next call on. The q, k and v of one attention module must come together."""
    with Edit(lasting=True) as edit:
        for linear in linears:
            if linear.weights.name in (scales := int8_scales(linear.base)):
                edit.set(
                    linear.base, INPUT_SCALES, {name: scales[name] for name in scales.keys() - {linear.weights.name}}
                )


def drop_int8(model: nn.Module) -> None:
    """For a private copy: whatever is packed from it is float32."""
    for module in model.modules():
        undo_attributes(module, [INPUT_SCALES])
