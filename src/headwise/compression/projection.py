"""The least squares of one output projection.

With z what a sublayer's units give for a token and then a 1, the projection is a matrix [width, len(z)] whose last
column is the bias. A Gram matrix is the sum of z z^T over tokens, each weighted by how much the model's output depends
on it.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from headwise.models.linear import features
from headwise.models.structure import FeedForward, Site, UnitGroup

_RIDGE = 0.03  # of each feature's variance; results hardly change from 0.01 to 0.2
_GRAIN = 32  # feed-forward widths stay multiples of this, which fill the kernels' vectors
_BLOCKS = 8  # a step takes this share of a feed-forward sublayer's units


class Removal(NamedTuple):
    units: list[int]  # by their positions in the whole sublayer
    harm: float  # what it adds to the harm of the removals before it


class Projection:
    """One sublayer's output projection. `original` is the matrix that it came with, and `matrix` the one in use."""

    def __init__(self, group: UnitGroup) -> None:
        self.group = group
        weight, bias = group.output.weight, group.output.bias
        whole = torch.cat([weight, weight.new_zeros(len(weight), 1) if bias is None else bias[:, None]], 1)
        self.matrix = self.original = whole.to(torch.promote_types(whole.dtype, torch.float32))

    def use(self, matrix: Tensor) -> None:
        self.matrix = matrix
        for parameter in self.group.output.parameters():
            parameter.data = parameter.data.clone()  # its memory may be shared with the user's model
        self.group.output.write(matrix[:, :-1], None if self.group.output.bias is None else matrix[:, -1])

    def features(self, inputs: Tensor) -> Tensor:
        real = inputs[..., : self.original.shape[1] - 1]  # an emptied layer may run a placeholder head
        return nn.functional.pad(real.to(self.original.dtype), (0, 1), value=1.0)

    def columns(self, units: Sequence[int]) -> Tensor:
        """Those of these units, and then the bias."""
        return torch.tensor(
            [*features(units, self.group.size), self.original.shape[1] - 1], device=self.original.device
        )

    def refit(self, gram: Tensor, kept: Sequence[int]) -> Tensor:
        """The matrix for just these units, in which they imitate the lost ones as well as they can."""
        if len(kept) == self.group.count:
            return self.original
        free = self._free(kept)
        lost = _others(free, len(gram))
        matrix = self._regressed(self.original, free, gram, gram[:, lost] @ self.original[:, lost].T, _RIDGE)
        return matrix[:, self.columns(kept)]

    def corrected(self, gram: Tensor, errors: Tensor, ridge: float) -> Tensor:
        """`matrix` after a ridge regression on its error. `errors` is the weighted sum of z error^T."""
        return self._regressed(self.matrix, self._free(range(self.group.count)), gram, errors, ridge)

    def removals(self, grams: Tensor, curvature: Tensor, *, repairs: bool, evenly: bool) -> Iterator[Removal]:
        """The units in the order that they should go, with the harm of what the others could not make up for.

        This is optimal brain surgeon. The stand-in for some units is fitted on one of the two `grams` and judged on
        the other, since with few tokens a unit can seem easy to imitate. `curvature` is the sum of g g^T over the
        gradients at the projection's output. `evenly` keeps groups of query heads equal in size.
        """
        alive, size = list(range(self.group.count)), self.group.size
        if not alive:
            return
        free = self._free(alive)
        damped = torch.stack([self._damped(gram, free, _RIDGE) for gram in grams])
        inverses = torch.linalg.inv(damped) if repairs else torch.ones_like(damped[:, 0]).diag_embed()
        judged = _part(grams.flip(0), free) / grams[:, -1, -1].sum().clamp(min=1e-30)
        weights = self.matrix[:, free].T
        weights = torch.stack([weights, weights @ curvature])
        del damped

        def trial(places: list[int]) -> tuple[float, list[int], Tensor, Tensor]:
            own = (torch.tensor(places)[:, None] * size + torch.arange(size)).flatten().to(free.device)
            rows = inverses[:, own]
            leftover = torch.linalg.solve(rows[:, :, own], rows)  # takes z to what the others miss of these units
            harm = (leftover @ judged @ leftover.mT * (weights[0, own] @ weights[1, own].T)).sum()
            return float(harm.nan_to_num(torch.inf)), places, own, leftover

        grain = min(_GRAIN, 1 << (max(self.group.count // 16, 1).bit_length() - 1))
        while alive:
            if isinstance(self.group, Site):
                trials = sorted((trial([place]) for place in range(len(alive))), key=lambda each: each[0])
                if evenly and self.group.kv_heads < self.group.count:
                    cheapest = {self.group.kv_index[alive[place]]: place for _, (place,), *_ in reversed(trials)}
                    trials = [trial(list(cheapest.values()))]
                harm, places, own, leftover = trials[0]
                yield Removal([alive[place] for place in places], harm)
            else:
                count = len(alive) - (len(alive) - max(1, len(alive) // _BLOCKS)) // grain * grain
                harm, places, own, leftover = trial(_least_needed(inverses, weights, len(alive), count))
                for stop in range((count - 1) % grain + 1, count + 1, grain):
                    units = [alive[place] for place in places[max(stop - grain, 0) : stop]]
                    yield Removal(units, harm * len(units) / count)
            rest = _others(own, inverses.shape[-1])
            leftover = leftover[:, :, rest]
            inverses = _part(inverses, rest).baddbmm_(inverses[:, own][:, :, rest].mT, leftover, alpha=-1)
            weights = weights[:, rest] - leftover.mean(0).T @ weights[:, own]
            judged, gone = _part(judged, rest), set(places)
            alive = [unit for place, unit in enumerate(alive) if place not in gone]

    def _free(self, units: Sequence[int]) -> Tensor:
        """The columns to fit. A projection with no bias gains none, so that its state dict keeps its keys."""
        return self.columns(units)[: -1 if self.group.output.bias is None else None]

    def _regressed(self, matrix: Tensor, free: Tensor, gram: Tensor, errors: Tensor, ridge: float) -> Tensor:
        return matrix.index_add(1, free, torch.linalg.solve(self._damped(gram, free, ridge), errors[free]).T)

    def _damped(self, gram: Tensor, free: Tensor, ridge: float) -> Tensor:
        """The `free` part of `gram`, with a ridge on all but the bias, and enough on everything to be solved."""
        weight = gram[-1, -1]
        if not weight > 0:  # nothing depends on this projection
            return torch.eye(len(free), dtype=gram.dtype, device=gram.device)
        variances = (gram.diagonal() - gram[-1] * (gram[-1] / weight)).clamp(min=0)
        if isinstance(self.group, FeedForward) and self.group.count:
            # A unit that seldom fires would get huge weights, which fail on other text and round badly to int8.
            variances[:-1].clamp_(min=variances[:-1].sqrt().mean().square())
        damped = _part(gram, free)
        damped.diagonal().add_((ridge * variances + 1e-5 * gram.diagonal() + 1e-12 * weight)[free])
        return damped


def _others(indices: Tensor, count: int) -> Tensor:
    return indices.new_ones(count, dtype=torch.bool).index_fill(0, indices, False).nonzero()[:, 0]


def _part(matrices: Tensor, indices: Tensor) -> Tensor:
    return matrices.index_select(-2, indices).index_select(-1, indices)


def _least_needed(inverses: Tensor, weights: Tensor, units: int, count: int) -> list[int]:
    """The `count` units to remove. They are chosen one by one, so that of two alike units only one goes."""
    saliency = (weights[0] * weights[1]).sum(1) / inverses.diagonal(0, 1, 2).sum(0)
    listed = saliency[:units].argsort(stable=True)[: 2 * count]
    inverse, harms = _part(inverses, listed).mean(0), weights[0, listed] @ weights[1, listed].T
    barred, order = torch.zeros_like(inverse[0]), []
    for _ in range(count):
        place = int(((harms.diagonal() / inverse.diagonal()).nan_to_num_(1e30, 1e30, 1e30) + barred).argmin())
        row = inverse[place].clone()
        share = row / row[place]
        change = harms[place] - harms[place, place] / 2 * share
        inverse.addr_(share, row, alpha=-1)
        harms.addmm_(torch.stack([share, change], 1), torch.stack([change, share]), alpha=-1)
        barred[place] = torch.inf
        order.append(place)
    return listed[order].tolist()
