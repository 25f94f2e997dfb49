"""Weights as 8-bit or 4-bit integers, and back. `Quantized` defines the formats.

Rounding int8 weights again changes nothing: a row's scale has only 8 significant bits, so it is found again exactly.
"""

from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor, nn

from headwise.backends.cpu.packed import GROUP, TURN, Quantized

INT4_RANGE = (-8, 7)

_LARGEST = 127
_AT_ONCE = 1 << 17  # weights, so that the temporaries stay in cache
# The steps at which a group's largest weight may lie. Levels are not symmetric, so a negative scale is another choice.
_PEAK_STEPS = (-8, -7, 7, -9, -8.6, -8.3, -8.15, -7.8, -7.6, -7.4, -7.2, -6.8, 6.8, 7.15, 7.3, 7.6)


def quantize(
    weight: Tensor, input_scale: Tensor | None, precision: str = "int8", turned: bool = True, largest: int = _LARGEST
) -> Quantized:
    """To the nearest, for [outputs, inputs] of any float type. `largest` bounds the integers of int8.

    A row or a group with a NaN or an infinity gets that as its scale, and so gives NaN.
    """
    (outputs, inputs), is_int4 = weight.shape, precision == "int4"
    if is_int4:
        groups = -(-inputs // GROUP)
        integers = torch.empty((outputs, groups * GROUP // 2), dtype=torch.uint8, device="cpu")
        scales = integers.new_empty((outputs, groups), dtype=torch.float16)
        input_scale = integers.new_ones(inputs, dtype=torch.float32) if input_scale is None else input_scale
    else:
        integers = torch.empty((outputs, inputs), dtype=torch.int8, device="cpu")
        scales = integers.new_ones(outputs, dtype=torch.float32)
    for rows in row_chunks(weight):
        values = as_stored(weight[rows], input_scale, turned)
        integers[rows], scales[rows] = _nearest_int4(values) if is_int4 else _nearest_int8(values, largest)
    return Quantized(integers, scales, input_scale, turned)


def dequantize(quantized: Quantized) -> Tensor:
    """float32 [outputs, inputs]."""
    integers, scales, input_scale, turned = quantized
    inputs = integers.shape[1] if input_scale is None else len(input_scale)
    weight = integers.new_empty((len(integers), inputs), dtype=torch.float32)
    for rows in row_chunks(weight):
        if integers.dtype == torch.uint8:
            values = (_from_nibbles(integers[rows]) * scales[rows, :, None].float()).flatten(1)[:, :inputs]
        else:
            values = integers[rows] * scales[rows, None]
        weight[rows] = turn(values) if turned else values
    return weight if input_scale is None else weight.mul_(input_scale)


def turn(rows: Tensor) -> Tensor:
    """Multiply each run of the last axis by a Hadamard matrix, which spreads an outlier over the run. Undoes itself.

    Sums run in float64, so that their order, which depends on the processor and the threads, does not show.
    """
    turned, start, size = torch.empty_like(rows, memory_format=torch.contiguous_format), 0, TURN
    while size:
        if (stop := start + (rows.shape[-1] - start) // size * size) > start:
            runs = rows[..., start:stop].to(torch.float64, memory_format=torch.contiguous_format)
            turned[..., start:stop] = (runs.reshape(-1, size) @ _hadamard(size)).mul_(size**-0.5).view(runs.shape)
        start, size = stop, size // 2
    return turned


def as_stored(rows: Tensor, input_scale: Tensor | None, turned: bool = True) -> Tensor:
    """The float32 values that the integers and their scales should stand for."""
    rows = rows.detach().float() if input_scale is None else rows.detach().float() / input_scale
    return turn(rows) if turned else rows


def row_chunks(weight: Tensor) -> Iterator[slice]:
    step = max(1, _AT_ONCE // max(1, weight.shape[1]))
    return (slice(start, start + step) for start in range(0, weight.numel() and len(weight), step))


def coarse(scales: Tensor) -> Tensor:
    """With 8 significant bits."""
    return scales.bfloat16().float()


def int4_scales(groups: Tensor) -> Tensor:
    """The scales worth trying, [trials, ...], for groups [GROUP, ...]. float16 holds each exactly."""
    lowest, highest = groups.amin(0), groups.amax(0)
    peaks = highest.where(highest >= -lowest, lowest)
    return (peaks / peaks.new_tensor(_PEAK_STEPS).view(-1, *[1] * peaks.ndim)).half().float()


def in_steps(values: Tensor, scales: Tensor) -> Tensor:
    """Zero where the scale is zero or not finite."""
    return (values / scales).nan_to_num_(0, 0, 0)


def in_groups(rows: Tensor) -> Tensor:
    """[outputs, groups, GROUP], padded with zeros."""
    return nn.functional.pad(rows, (0, -rows.shape[1] % GROUP)).unflatten(1, (-1, GROUP))


def to_nibbles(steps: Tensor) -> Tensor:
    """From whole numbers [outputs, groups, GROUP]."""
    low, high = (steps - INT4_RANGE[0]).to(torch.uint8).reshape(len(steps), -1, 2, 4).unbind(2)
    return (low | high << 4).flatten(1)


def _from_nibbles(packed: Tensor) -> Tensor:
    fours = packed.unflatten(1, (-1, 4))
    return torch.stack([fours & 15, fours >> 4], 2).view(len(packed), -1, GROUP).float().add_(INT4_RANGE[0])


def _nearest_int8(rows: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    scales = coarse(rows.abs().amax(1) / largest)
    return in_steps(rows, scales[:, None]).clamp_(-largest, largest).round_(), scales


def _nearest_int4(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each group takes the scale that leaves the least squared error."""
    groups = in_groups(rows)

    def steps(scales: Tensor) -> Tensor:
        return in_steps(groups, scales[..., None]).clamp_(*INT4_RANGE).round_()

    trials = int4_scales(groups.movedim(2, 0))
    errors = torch.stack([steps(each).mul_(each[..., None]).sub_(groups).square_().sum(2) for each in trials])
    best = trials.gather(0, errors.min(0, keepdim=True).indices)[0]
    return to_nibbles(steps(best)), best


@cache
def _hadamard(size: int) -> Tensor:
    """Sylvester's, of ones and minus ones."""
    signs = [[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
    return torch.tensor(signs, dtype=torch.float64, device="cpu")
