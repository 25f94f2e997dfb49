"""Which weights run as int8. A module's marks give, for each such weight, the factors that its inputs are scaled by.

They are all the state that int8 has: the integers follow from them and the float weights, which are never changed.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from headwise.models.linear import INPUT_SCALES, Linear


def marks_of(module: nn.Module) -> dict[str, Tensor]:
    """By the name of the parameter."""
    return vars(module).get(INPUT_SCALES, {})


def input_scale_of(*linears: Linear) -> Tensor | None:
    """For projections that are packed as one. None where they run in float32."""
    first, *others = (marks_of(linear.base).get(linear.weights.name) for linear in linears)
    if first is None or not all(other is not None and torch.equal(first, other) for other in others):
        return None
    weight = getattr(linears[0].base, linears[0].weights.name)
    return first if weight.numel() and len(first) == weight.shape[not linears[0].is_transposed] else None


def unless_ones(input_scale: Tensor) -> Tensor | None:
    return None if bool((input_scale == 1).all()) else input_scale


def keep_in_float32(linears: Iterable[Linear]) -> None:
    """From the next call on. The q, k and v of one attention module must come together."""
    for linear in linears:
        if linear.weights.name in (marks := marks_of(linear.base)):
            vars(linear.base)[INPUT_SCALES] = {
                name: scale for name, scale in marks.items() if name != linear.weights.name
            }


def unmark(model: nn.Module) -> None:
    """For a private copy: whatever is packed from it is float32."""
    for module in model.modules():
        vars(module).pop(INPUT_SCALES, None)
