"""What a comparison finds."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from headwise.support.timing import best_times


class Timing(NamedTuple):
    """Seconds a call."""

    stock: float
    headwise: float

    @property
    def speedup(self) -> float:
        return self.stock / self.headwise


class Drift(NamedTuple):
    """How far the outputs moved. A NaN in either side's shows here."""

    largest_difference: float
    largest_output: float
    relative_error: float  # the length of the difference over that of the stock output


class Comparison(NamedTuple):
    drift: Drift
    attention: Timing  # without its projections
    whole: Timing


def time_pair(
    stock: Callable[[], object], ours: Callable[[], object], *, rounds: int, device: torch.device | str = "cpu"
) -> Timing:
    return Timing(*best_times({"stock": stock, "headwise": ours}, rounds, device=device).values())


def drift_of(outputs: Iterable[tuple[Tensor, Tensor]]) -> Drift:
    """From pairs of the stock output and ours."""
    sizes = []
    for expected, found in outputs:
        parts = (found.float() - expected.float(), expected.float())
        sizes.append([[float(torch.linalg.vector_norm(part, order)) for part in parts] for order in (math.inf, 2)])
    largest, lengths = torch.tensor(sizes, dtype=torch.float64).unbind(1)
    error, length = lengths.norm(dim=0)
    difference, output = largest.amax(0).tolist()
    return Drift(difference, output, float(error / length))
