"""Refit the output projections in order, each toward the original model's residual stream."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from headwise.compression.projection import Projection, add_gram, mirrored
from headwise.compression.tracing import Replay, streams, token_weights
from headwise.running.inputs import Batch
from headwise.running.predictions import Predictor
from headwise.running.ranks import Ranks
from headwise.support.progress import Progress

_RIDGES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0)


class Aim(NamedTuple):
    """What one projection should give on one batch. Kept on the CPU, since all are held at once."""

    weights: Tensor  # [N]
    stream: Tensor  # [tokens whose weight is not 0, width]

    @classmethod
    def at(cls, stream: Tensor, gradient: Tensor) -> "Aim":
        weights = token_weights(gradient)
        return cls(weights.cpu(), stream[weights != 0].cpu())


class Lesson(NamedTuple):
    batch: Batch
    aims: Mapping[int, Aim]  # by the number of a projection, in the order that they run
    is_check: bool  # it is not fitted, but chooses the ridge


def repair(
    pruned: Predictor, projections: Sequence[Projection], lessons: Sequence[Lesson], ranks: Ranks, progress: Progress
) -> None:
    """Each projection sees the earlier ones already repaired, and so also corrects what they left wrong."""
    order = ranks.agree(list(dict.fromkeys(at for lesson in lessons for at in lesson.aims)))
    replay = Replay(pruned, [projection.group for projection in projections])
    for at in progress.track(order, "repairing: sublayer"):
        projection = projections[at]
        width, features = projection.original.shape
        grams = projection.original.new_zeros(2, features, features)
        errors = projection.original.new_zeros(2, features, width)
        for number, (batch, aims, is_check) in enumerate(lessons):
            if at not in aims:
                continue
            with replay.before(projection.group, number):
                inputs, stream = streams(pruned, batch, [projection.group], len(aims[at].weights))[projection.group]
            weights, wanted = (part.to(grams) for part in aims[at])
            read = weights != 0
            scale = weights[read, None].sqrt()
            z = projection.features(inputs[read]).mul_(scale)
            add_gram(grams[int(is_check)], z)
            errors[int(is_check)].addmm_(z.T, (wanted - stream[read]).mul_(scale))
        candidates, harms = _candidates(projection, mirrored(ranks.total(grams)), ranks.total(errors))
        projection.use(candidates[ranks.agree(int(harms.argmin()))])


def _candidates(projection: Projection, grams: Tensor, errors: Tensor) -> tuple[list[Tensor], Tensor]:
    """Matrices from no repair to a bold one, and the held-out squared error that each adds to the present matrix's."""
    # Imitating the lost units needs little ridge. Earlier layers' error is noisier, so it is a second regression.
    imitation = projection.refit(grams[0])
    left_over = errors[0] - grams[0] @ (imitation - projection.matrix).T
    corrected = [projection.improved(imitation, grams[0], left_over, ridge) for ridge in _RIDGES]
    candidates = [projection.cut(), imitation, *corrected]
    steps = (candidate - projection.matrix for candidate in candidates)
    harms = torch.stack([(step * (step @ grams[1] - 2 * errors[1].T)).sum() for step in steps])
    return candidates, harms.nan_to_num(nan=torch.inf)
