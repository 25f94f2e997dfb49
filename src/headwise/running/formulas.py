"""Measures as functions of a row of numbers an example, and their errors.

Each formula takes those rows, [E, K], and a weight for each, [E]. Its gradient by the weights is each example's
influence, from which the error of any of them follows in the same way (the infinitesimal jackknife).
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Formula = Callable[[Tensor, Tensor], Tensor]

_TINY = 1e-30


def mean(tallies: Tensor, weights: Tensor) -> Tensor:
    """Of rows (sum, count)."""
    total, count = weights @ tallies
    return total / count


def share(tallies: Tensor, weights: Tensor) -> Tensor:
    """Of rows (part, whole), in points. To find nothing where there is nothing is a full score."""
    part, whole = weights @ tallies
    return 100 * part / whole if whole else 100 + 0 * whole


def error_rate(tallies: Tensor, weights: Tensor) -> Tensor:
    """Of rows (errors, words), in points. Insertions can take it past 100."""
    errors, words = weights @ tallies
    return 100 * errors / words.clamp(min=1)


def character_f(tallies: Tensor, weights: Tensor) -> Tensor:
    """chrF (Popović 2015), of rows that hold (written, in the reference, in both) for each length of n-gram."""
    counts = (weights @ tallies).view(-1, 3)
    written, right, shared = counts[(counts[:, :2] > 0).all(1)].T
    if not shared.any():
        return 0 * counts.sum()
    precision, recall = (shared / written).mean(), (shared / right).mean()
    return 100 * 5 * precision * recall / (4 * precision + recall)  # recall counts twice as much


def mean_share(tallies: Tensor, weights: Tensor) -> Tensor:
    """Of rows that hold each class's part and then each one's whole, over the classes that occur."""
    parts, wholes = (weights @ tallies).chunk(2)
    return 100 * (parts[wholes > 0] / wholes[wholes > 0]).mean() if wholes.any() else 100 + 0 * wholes.sum()


def explained(tallies: Tensor, weights: Tensor) -> Tensor:
    """Of rows (count, squared error, true value, its square), each summed over the example's predictions."""
    count, error, first, second = weights @ tallies
    return 100 * (1 - error / (second - first.square() / count).clamp(min=_TINY))


def rank_correlation(tallies: Tensor, weights: Tensor) -> Tensor:
    """Spearman's, of rows (predicted, true), in points. Equal values share a rank."""
    if tallies.isnan().any():
        return weights.sum() * math.nan
    ours, theirs = (_centred_ranks(column, weights) for column in tallies.T)
    spread = (weights @ ours.square()) * (weights @ theirs.square())
    return 100 * (weights @ (ours * theirs)) / spread.clamp(min=_TINY).sqrt()


def _centred_ranks(values: Tensor, weights: Tensor) -> Tensor:
    distinct, places = values.unique(return_inverse=True)
    tied = weights.new_zeros(len(distinct)).index_add(0, places, weights)
    return (tied.cumsum(0) - tied / 2)[places] - weights.sum() / 2


def with_influences(formula: Formula, tallies: Tensor) -> tuple[float, Tensor]:
    weights = torch.ones(len(tallies), dtype=torch.float64, device="cpu", requires_grad=True)
    with torch.enable_grad():
        value = formula(tallies, weights)
        return value.item(), torch.autograd.grad(value, weights)[0]


def standard_error(influences: Tensor) -> float:
    count = len(influences)
    return math.sqrt(influences.square().sum().item() * count / max(count - 1, 1))


def margin(error: float, examples: int, step: float) -> float:
    """Half of a 95% interval, from Student's t.

    A measure that counts moves in steps, and a few examples often show none. So one more prediction is taken to have
    been lost and one gained, as Bonett and Price (2012) do for paired proportions.
    """
    free = examples - 1
    quantile = {1: 12.706, 2: 4.303}.get(free) or sum(
        term / free**power for power, term in enumerate((1.95996, 2.37228, 2.8225, 2.55585, 1.58953))
    )
    return quantile * math.sqrt(error**2 + 2 * step**2)
