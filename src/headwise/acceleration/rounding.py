"""Weights as int8, and back.

Row scales and input scales have 8 significant bits, and an int8 has 7, so their product is exact in float32. Rounding
weights that were rounded before therefore changes nothing, and a model that is loaded gives the bits that it gave.
"""

import torch
from torch import Tensor

from headwise.backends.cpu.packed import Quantized

_LARGEST = 127
_AT_ONCE = 1 << 18  # weights, so that the temporaries stay in cache


def coarse(scales: Tensor) -> Tensor:
    """With 8 significant bits."""
    return scales.bfloat16().float()


def quantize(weight: Tensor, input_scale: Tensor | None, largest: int = _LARGEST) -> Quantized:
    """For a float32 [outputs, inputs]. A row with a NaN or an infinity gets that as its scale, and so gives NaN."""
    integers, scales = weight.new_empty(weight.shape, dtype=torch.int8), weight.new_empty(len(weight))
    step = max(1, _AT_ONCE // weight.shape[1])
    for rows in (slice(start, start + step) for start in range(0, len(weight), step)):
        steps, scales[rows] = _in_steps(weight[rows].detach(), input_scale, largest)
        integers[rows] = steps
    return Quantized(integers, scales, input_scale)


def dequantize(quantized: Quantized) -> Tensor:
    weight = quantized.weight.float().mul_(quantized.scale[:, None])
    return weight if quantized.input_scale is None else weight.mul_(quantized.input_scale)


def rounded(rows: Tensor, input_scale: Tensor | None) -> Tensor:
    """What int8 keeps of rows [..., inputs]."""
    steps, scales = _in_steps(rows, input_scale, _LARGEST)
    steps *= scales[..., None]
    return steps if input_scale is None else steps.mul_(input_scale)


def _in_steps(rows: Tensor, input_scale: Tensor | None, largest: int) -> tuple[Tensor, Tensor]:
    rows = rows if input_scale is None else rows / input_scale
    scales = coarse(rows.abs().amax(-1) / largest)
    return (rows / scales[..., None]).nan_to_num_(0, 0, 0).clamp_(-largest, largest).round_(), scales
