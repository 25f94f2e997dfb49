"""Round to int4 a column at a time, and let the columns still to come absorb each error (GPTQ, Frantar et al. 2022).

With G = L L^T the Gram matrix of the inputs, an error e in a row of weights costs |e L|^2. Entry k of e L involves only
the columns from k on, so they are rounded from the last to the first, each to make its own entry small.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from headwise.acceleration.rounding import (
    INT4_RANGE,
    as_stored,
    in_groups,
    in_steps,
    int4_scales,
    row_chunks,
    to_nibbles,
    turn,
)
from headwise.backends.cpu.packed import GROUP, Quantized

_DAMPING = 2.0  # of an input's own size, where there are as many tokens as inputs
_ROWS = 1024  # of weights at once


class Corrected(NamedTuple):
    quantized: Quantized
    errors: Tensor  # [outputs]: the mean square of what rounding adds to each


class Corrector:
    """For the weights that read one input, of which `seen` holds some rows."""

    def __init__(self, seen: Sequence[Tensor], input_scale: Tensor) -> None:
        self._input_scale = input_scale
        gram = _as_rounded(_damped_gram(seen), input_scale)
        # The groups with the largest inputs go last, and so have the most columns to absorb their errors.
        self._order = gram.diagonal().view(-1, GROUP).sum(1).argsort(stable=True)
        columns = torch.arange(len(gram), device="cpu").view(-1, GROUP)[self._order].flatten()
        gram = gram[columns[:, None], columns]
        self._factor = torch.linalg.cholesky(gram).float()

    def __call__(self, weight: Tensor) -> Corrected:
        parts = [self._round(rows) for rows in weight.detach().split(_ROWS)]
        integers, scales, errors = map(torch.cat, zip(*parts, strict=True))
        return Corrected(Quantized(integers, scales.half(), self._input_scale, True), errors)

    def _round(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        groups = in_groups(as_stored(rows, self._input_scale))[:, self._order].permute(1, 2, 0).contiguous()
        errors, steps = groups.view(-1, len(rows)), torch.empty_like(groups)
        scales, total = groups.new_empty(len(groups), len(rows)), groups.new_zeros(len(rows))
        for at in reversed(range(len(groups))):
            own, later = slice(at * GROUP, (at + 1) * GROUP), slice((at + 1) * GROUP, None)
            factor, passed_on = self._factor[own, own].T, self._factor[later, own].T @ errors[later]
            wanted = groups[at] + torch.linalg.solve_triangular(factor, passed_on, upper=True)
            steps[at], scales[at], cost = _best_rounding(wanted, factor)
            errors[own] -= steps[at] * scales[at]
            total += cost
        back = self._order.argsort()
        return to_nibbles(steps[back].permute(2, 0, 1)), scales[back].T, total


def add_gram(gram: Tensor, z: Tensor) -> None:
    """Add z^T z on and above the diagonal, which `mirrored` completes. That saves nearly half of the work."""
    for start in range(0, len(gram), 512):
        gram[start : start + 512, start:].addmm_(z[:, start : start + 512].T, z[:, start:])


def mirrored(grams: Tensor) -> Tensor:
    return grams.triu_().add_(grams.triu(1).mT)


def _damped_gram(seen: Sequence[Tensor]) -> Tensor:
    """The fewer the tokens, the less their correlations are trusted."""
    width, tokens = seen[0].shape[1], sum(map(len, seen))
    gram = seen[0].new_zeros(width, width)
    for rows in seen:
        add_gram(gram, rows)
    gram = mirrored(gram).div_(tokens).double()
    sizes = gram.diagonal()
    sizes += _DAMPING * width / tokens * sizes.clamp(min=float(sizes.median()) or 1.0)
    return gram


def _as_rounded(gram: Tensor, input_scale: Tensor) -> Tensor:
    """The Gram matrix of the inputs once they are scaled, turned and padded. It stays in float64, as the turn spreads
    the first token's huge values over entries that must also hold the others."""
    for side in (gram, gram.T):
        for rows in row_chunks(side):
            side[rows] = turn(side[rows] * input_scale)
    if padding := -len(gram) % GROUP:
        gram = nn.functional.pad(gram, (0, padding, 0, padding))
        gram.diagonal()[-padding:] = gram.diagonal().mean()
    return gram


def _best_rounding(group: Tensor, factor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Round [GROUP, outputs] under every trial scale, and give each output the steps, scale and cost of its best."""
    scales = int4_scales(group)
    errors = in_steps(group[:, None], scales).flatten(1)  # a row holds its weights until they are rounded
    steps, shares = torch.empty_like(errors), factor / factor.diagonal()[:, None]
    for at in reversed(range(GROUP)):
        errors[at].sub_(torch.mv(errors[at:].T, shares[at, at:], out=steps[at]).round_().clamp_(*INT4_RANGE))
    costs = (factor @ errors).square_().sum(0).view_as(scales) * scales.square()
    cost, best = costs.masked_fill_(scales == 0, torch.inf).min(0, keepdim=True)
    chosen = steps.view(GROUP, *scales.shape).gather(1, best.expand(GROUP, 1, -1))[:, 0]
    return chosen, scales.gather(0, best)[0], cost[0].nan_to_num_(0, 0)
