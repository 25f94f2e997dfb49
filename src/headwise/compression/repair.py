"""Refit the output projections in order, each toward the original model's residual stream."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from headwise.acceleration.gptq import add_gram, mirrored
from headwise.compression.projection import Projection
from headwise.compression.tracing import Replay, Trace, streams, token_weights
from headwise.running.inputs import Batch
from headwise.running.predictions import Predictor
from headwise.running.ranks import Ranks
from headwise.support.progress import Progress

_RIDGES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0)


class Target(NamedTuple):
    """The residual stream that one projection should give on one batch. All are held at once, so on the CPU."""

    weights: Tensor  # [N]
    stream: Tensor  # [tokens whose weight is not 0, width]

    @classmethod
    def of(cls, trace: Trace) -> "Target":
        weights = token_weights(trace.gradient)
        return cls(weights.cpu(), trace.stream[weights != 0].cpu())


class RepairBatch(NamedTuple):
    batch: Batch
    targets: Mapping[int, Target]  # by the index of a projection, in the order that they run
    validates: bool  # it is not fitted, but chooses the ridge


def repair(
    pruned: Predictor,
    projections: Sequence[Projection],
    batches: Sequence[RepairBatch],
    ranks: Ranks,
    progress: Progress,
) -> None:
    """Each projection sees the earlier ones already repaired, and so also corrects what they left wrong."""
    order = ranks.agree(list(dict.fromkeys(at for batch in batches for at in batch.targets)))
    groups = [projection.group for projection in projections]
    replay = Replay(pruned, groups)
    for at in progress.track(order, "repairing: sublayer"):
        projection = projections[at]
        width, features = projection.original.shape
        grams = projection.original.new_zeros(2, features, features)
        errors = projection.original.new_zeros(2, features, width)
        for number, (batch, targets, validates) in enumerate(batches):
            if at not in targets:
                continue
            weights, wanted = (part.to(grams) for part in targets[at])
            with replay.before(projection.group, number):
                inputs, stream = streams(pruned, batch, [projection.group], len(weights), groups)[projection.group]
            read = weights != 0
            scale = weights[read, None].sqrt()
            z = projection.features(inputs[read]).mul_(scale)
            add_gram(grams[int(validates)], z)
            errors[int(validates)].addmm_(z.T, (wanted - stream[read]).mul_(scale))
        candidates, harms = _candidates(projection, mirrored(ranks.total(grams)), ranks.total(errors))
        projection.use(candidates[ranks.agree(int(harms.argmin()))])


def _candidates(projection: Projection, grams: Tensor, errors: Tensor) -> tuple[list[Tensor], Tensor]:
    """The present matrix and its correction at each ridge, and the validation error that each adds."""
    corrected = [projection.corrected(grams[0], errors[0], ridge) for ridge in _RIDGES]
    candidates = [projection.matrix, *corrected]
    steps = (candidate - projection.matrix for candidate in candidates)
    harms = torch.stack([(step * (step @ grams[1] - 2 * errors[1].T)).sum() for step in steps])
    return candidates, harms.nan_to_num(nan=torch.inf)
