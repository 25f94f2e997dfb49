"""Refit the output projections in order, each toward the original model's residual stream."""

from typing import NamedTuple

import torch
from torch import Tensor

from headwise.pruning.projection import Projection
from headwise.pruning.selection import Selection, token_weights
from headwise.pruning.tracing import Replay, gradients, streams
from headwise.running.inputs import Batch
from headwise.running.predictions import Predictor

_RIDGES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0)


class _Aim(NamedTuple):
    """What one projection should give on one batch. Kept on the CPU, since all are held at once."""

    weights: Tensor  # [N]
    stream: Tensor  # [tokens whose weight is not 0, width]


def repair(original: Predictor, selection: Selection, fitted: list[Batch], held_out: list[Batch]) -> None:
    """Each projection sees the earlier ones already repaired, and so also corrects what they left wrong."""
    pruned, ranks, progress = selection.predictor, selection.ranks, selection.progress
    batches = [*fitted, *held_out]
    aims = [_aims(original, pruned, batch) for batch in progress.track(batches, "preparing the repair: batch")]
    # The order in which they run, which need not be the order of the modules.
    order = ranks.agree(list(dict.fromkeys(at for aim in aims for at in aim)))
    replay = Replay(pruned)
    for at in progress.track(order, "repairing: layer"):
        projection = selection.projections[at]
        width, features = projection.original.shape
        grams = projection.original.new_zeros(2, features, features)
        errors = projection.original.new_zeros(2, features, width)
        for number, (batch, aim) in enumerate(zip(batches, aims, strict=True)):
            if at not in aim:
                continue
            with replay.before(projection.site, number):
                inputs, stream = streams(pruned, batch, [projection.site], len(aim[at].weights))[projection.site]
            weights, wanted = (part.to(grams) for part in aim.pop(at))
            read = weights != 0
            scale, side = weights[read, None].sqrt(), int(number >= len(fitted))
            z = projection.features(inputs[read]) * scale
            grams[side].addmm_(z.T, z)
            errors[side].addmm_(z.T, (wanted - stream[read]) * scale)
        candidates, harms = _candidates(projection, ranks.total(grams), ranks.total(errors))
        projection.use(candidates[ranks.agree(int(harms.argmin()))])


def _aims(original: Predictor, pruned: Predictor, batch: Batch) -> dict[int, _Aim]:
    seen = gradients(pruned, batch)
    wanted = streams(original, batch, original.sites, sum(len(tokens.inputs) for tokens in seen.values()))
    aims = {}
    for site, (_, gradient) in seen.items():
        at, weights = pruned.sites.index(site), token_weights(gradient)
        if original.sites[at] in wanted:
            aims[at] = _Aim(weights.cpu(), wanted[original.sites[at]].outputs[weights != 0].cpu())
    return aims


def _candidates(projection: Projection, grams: Tensor, errors: Tensor) -> tuple[list[Tensor], Tensor]:
    """Matrices from no repair to a bold one, and the held-out squared error that each adds to the present matrix's."""
    # Imitating the lost heads needs little ridge. Earlier layers' error is noisier, so it is a second regression.
    imitation = projection.refit(grams[0])
    left_over = errors[0] - grams[0] @ (imitation - projection.matrix).T
    corrected = [projection.improved(imitation, grams[0], left_over, ridge) for ridge in _RIDGES]
    candidates = [projection.cut(), imitation, *corrected]
    steps = (candidate - projection.matrix for candidate in candidates)
    harms = torch.stack([(step * (step @ grams[1] - 2 * errors[1].T)).sum() for step in steps])
    return candidates, harms.nan_to_num(nan=torch.inf)
