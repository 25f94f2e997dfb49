"""Choose heads greedily across layers, in rounds that measure the model anew."""

import math
from collections.abc import Iterator
from itertools import cycle

from torch import Tensor

from headwise.models.names import Head
from headwise.pruning.projection import Projection
from headwise.pruning.tracing import gradients
from headwise.running.inputs import Batch
from headwise.running.predictions import Predictor
from headwise.running.ranks import Ranks
from headwise.support.progress import Progress

_ROUND_KEEPS = 0.8
_CARRIED = 0.6  # of earlier rounds' sums: stale, but on other examples


def schedule(heads: int, target: int) -> Iterator[int]:
    """The heads left after each round, falling by equal ratios."""
    ratio = max(target, 0.5) / heads
    rounds = math.ceil(math.log(ratio) / math.log(_ROUND_KEEPS))
    between = {round(heads * ratio ** (step / rounds)) for step in range(1, rounds)}
    return iter(sorted((between | {target}) - {heads}, reverse=True))


def token_weights(gradient: Tensor) -> Tensor:
    """The gradient's length. Its square is what theory gives, but that rests the fit on too few tokens."""
    return gradient.norm(dim=-1)


class Selection:
    """Keeps the model of `predictor` as it would be without the heads chosen so far, each layer refitted."""

    def __init__(
        self, predictor: Predictor, parts: list[list[Batch]], ranks: Ranks, progress: Progress, repairs: bool
    ) -> None:
        self.predictor, self.ranks, self.progress = predictor, ranks, progress
        self.parts = cycle(parts)
        self.projections = [Projection(site, repairs) for site in predictor.sites]
        self.removed: list[Head] = []
        self.total = sum(len(site.heads) for site in predictor.sites)
        self.grams = [each.original.new_zeros(2, *[each.original.shape[1]] * 2) for each in self.projections]

    @property
    def left(self) -> int:
        return self.total - len(self.removed)

    def round(self, left: int) -> None:
        curvatures = self._measure()
        self._refit()
        costs = [each.costs(*sums) for each, *sums in zip(self.projections, self.grams, curvatures, strict=True)]
        while self.left > left:
            cheapest = min((cost, at, head) for at, row in enumerate(costs) for head, cost in enumerate(row))
            _, at, head = self.ranks.agree(cheapest)
            projection = self.projections[at]
            projection.kept[head] = False
            self.removed.append(projection.site.heads[head])
            projection.use(projection.refit(self.grams[at].sum(0)))
            costs[at] = projection.costs(self.grams[at], curvatures[at])

    def restore(self, removed: list[Head]) -> None:
        """Go back to having removed only these."""
        self.removed = list(removed)
        for projection in self.projections:
            projection.kept = [head not in removed for head in projection.site.heads]
        self._refit()

    def _refit(self) -> None:
        for projection, grams in zip(self.projections, self.grams, strict=True):
            projection.use(projection.refit(grams.sum(0)))

    def _measure(self) -> list[Tensor]:
        """Add the next part of the data to the Gram matrices, and return its curvatures."""
        for grams in self.grams:
            grams *= _CARRIED if self.ranks.is_first else 0.0  # so that the total counts the past once
        curvatures = [each.original.new_zeros([len(each.original)] * 2) for each in self.projections]
        for batch in self.progress.track(next(self.parts), "scoring: batch"):
            seen = gradients(self.predictor, batch)
            for projection, grams, curvature in zip(self.projections, self.grams, curvatures, strict=True):
                if projection.site not in seen:
                    continue
                inputs, gradient = seen[projection.site]
                weights = token_weights(gradient)
                read = weights != 0
                curvature.addmm_(gradient[read].T, gradient[read])
                features = projection.features(inputs[read]) * weights[read, None].sqrt()
                for gram, half in zip(grams, features.tensor_split(2), strict=True):
                    gram.addmm_(half.T, half)
        self.grams = [self.ranks.total(grams) for grams in self.grams]
        curvatures = [self.ranks.total(curvature) for curvature in curvatures]
        if not all(sums.isfinite().all() for sums in (*self.grams, *curvatures)):
            raise ValueError("the model's gradients are not finite: look for NaN in the batches, and try float32")
        return curvatures
