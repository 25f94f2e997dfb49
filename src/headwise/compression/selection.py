"""Choose heads, and feed-forward units, greedily across layers, from what their projections read and affect."""

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, repeat

import torch
from torch import Tensor

from headwise.compression.projection import Projection, Removal, add_gram, mirrored
from headwise.compression.tracing import Trace, token_weights
from headwise.models.structure import UnitGroup
from headwise.running.ranks import Ranks

_ROUND_KEEPS = 0.8
_CARRIED = 0.6  # of earlier rounds' sums: stale, but on other examples

Step = tuple[int, Removal]  # with the number of its sublayer


def schedule(heads: int, target: int) -> Iterator[int]:
    """The heads left after each round, falling by equal ratios."""
    ratio = max(target, 0.5) / heads
    rounds = math.ceil(math.log(ratio) / math.log(_ROUND_KEEPS))
    between = {round(heads * ratio ** (step / rounds)) for step in range(1, rounds)}
    return iter(sorted((between | {target}) - {heads}, reverse=True))


def cheapest_first(orders: Iterable[Iterable[Removal]], prices: Sequence[float]) -> Iterator[Step]:
    """Merge the sublayers' orders by harm for what is saved. `prices` are of one unit of each."""
    steps = [zip(repeat(at), order) for at, order in enumerate(orders)]
    return heapq.merge(*steps, key=lambda step: step[1].harm / (len(step[1].units) * prices[step[0]]))


class Selection:
    """Keeps these sublayers as they would be without the units chosen so far, each refitted."""

    def __init__(self, groups: Sequence[UnitGroup], ranks: Ranks, repairs: bool = True) -> None:
        self.ranks = ranks
        self.projections = [Projection(group, repairs) for group in groups]
        self.steps: list[Step] = []
        self.total = sum(group.count for group in groups)
        self.grams = [each.original.new_zeros(2, *[each.original.shape[1]] * 2) for each in self.projections]
        self.curvatures: list[Tensor] = []

    @property
    def left(self) -> int:
        return self.total - sum(len(removal.units) for _, removal in self.steps)

    def measure(self, traces: Iterable[dict[UnitGroup, Trace]]) -> None:
        """Add these passes to the Gram matrices, and take the curvatures from them."""
        for grams in self.grams:
            grams *= _CARRIED if self.ranks.is_first else 0.0  # so that the total counts the past once
        curvatures = [each.original.new_zeros([len(each.original)] * 2) for each in self.projections]
        for seen in traces:
            for projection, grams, curvature in zip(self.projections, self.grams, curvatures, strict=True):
                if projection.group not in seen:
                    continue
                inputs, gradient, _ = seen[projection.group]
                weights = token_weights(gradient)
                read = weights != 0
                add_gram(curvature, gradient[read])
                features = projection.features(inputs[read]).mul_(weights[read, None].sqrt())
                for gram, half in zip(grams, features.tensor_split(2), strict=True):
                    add_gram(gram, half)
        self.grams = [mirrored(self.ranks.total(grams)) for grams in self.grams]
        self.curvatures = [mirrored(self.ranks.total(curvature)) for curvature in curvatures]
        if not all(torch.isfinite(sums.diagonal(0, -2, -1)).all() for sums in (*self.grams, *self.curvatures)):
            raise ValueError("the model's gradients are not finite: look for NaN in the batches, and try float32")
        self.restore(self.steps)

    def orders(self, *, evenly: bool = False) -> list[Iterator[Removal]]:
        sums = zip(self.projections, self.grams, self.curvatures, strict=True)
        return [each.removals(grams, curvature, evenly=evenly) for each, grams, curvature in sums]

    def take(self, count: int) -> None:
        """Make so many more removals, all at one price."""
        steps = cheapest_first(self.orders(), [1.0] * len(self.projections))
        self.restore(self.steps + self.ranks.agree(list(islice(steps, count))))

    def restore(self, steps: Iterable[Step]) -> None:
        """Have made just these removals."""
        self.steps = list(steps)
        for projection in self.projections:
            projection.kept = [True] * projection.group.count
        for at, removal in self.steps:
            for unit in removal.units:
                self.projections[at].kept[unit] = False
        for projection, grams in zip(self.projections, self.grams, strict=True):
            projection.use(projection.refit(grams.sum(0)))
