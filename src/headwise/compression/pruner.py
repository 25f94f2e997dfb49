"""Rank a model's heads and units once, then make smaller, repaired copies of it in any shape."""

from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor, nn

from headwise.compression.calibration import Split
from headwise.compression.projection import Projection, Removal, add_gram, mirrored
from headwise.compression.repair import RepairBatch, Target, repair
from headwise.compression.subnetworks import Subnetwork
from headwise.compression.tracing import Trace, token_weights, trace
from headwise.models.copies import frozen_copy
from headwise.models.heads import structure_of
from headwise.models.structure import Structure, UnitGroup
from headwise.running.inputs import Batch
from headwise.running.predictions import Predictor
from headwise.running.ranks import Ranks
from headwise.support.progress import Progress


class Pruner:
    """One pass, forward and back, gives each sublayer's order of removals and the targets of its repair.

    `groups` are the original's first sublayers: its attention, or all of them. Only those are cut or refitted.
    """

    def __init__(
        self,
        original: Predictor,
        groups: Sequence[UnitGroup],
        data: Split,
        ranks: Ranks,
        progress: Progress,
        *,
        repairs: bool,
        evenly: bool,
    ) -> None:
        self.original, self.groups, self.ranks, self.progress = original, groups, ranks, progress
        self.repairs = repairs
        self.projections = [Projection(group) for group in groups]
        self.batches: list[RepairBatch] = []
        self.grams, curvatures = self._sums(self._traces(data.fitted, validates=False))
        for _ in self._traces(data.validation if repairs else (), validates=True):
            pass
        sums = progress.track(list(zip(self.projections, self.grams, curvatures, strict=True)), "ranking: sublayer")
        self.orders: list[list[Removal]] = ranks.agree(
            [list(each.removals(grams, curvature, repairs=repairs, evenly=evenly)) for each, grams, curvature in sums]
        )

    def pruned(self, subnetwork: Subnetwork) -> tuple[nn.Module, bool]:
        """A copy in that shape, and whether any repair helped it. It shares the weights that have not changed."""
        structure = structure_of(frozen_copy(self.original.model))
        sources = _sources(structure, subnetwork.dropped or ())[: len(self.groups)]
        subnetwork.cut(structure)
        if not self.repairs:
            return structure.model, False
        smaller = Predictor(structure.model, self.original.output, served=True)  # it may have no heads left
        kept = subnetwork.kept(self.groups)
        projections = [Projection(group) for group in smaller.structure.groups[: len(sources)]]
        for projection, (own, _) in zip(projections, sources, strict=True):
            projection.use(self.projections[own].refit(self.grams[own].sum(0), kept[own]))
        places = {target: at for at, (_, target) in enumerate(sources)}
        batches = [
            batch._replace(targets={places[at]: target for at, target in batch.targets.items() if at in places})
            for batch in self.batches
        ]
        repair(smaller, projections, batches, self.ranks, self.progress)
        return smaller.model, any(not torch.equal(each.matrix, each.original) for each in projections)

    def _traces(self, batches: Sequence[Batch], *, validates: bool) -> Iterator[dict[UnitGroup, Trace]]:
        """Also keeps what the repair needs of each batch."""
        prepared = [self.original.prepare(batch) for batch in self.ranks.share(batches)]
        for batch in self.progress.track(prepared, "scoring: batch"):
            seen = trace(self.original, batch, self.groups)
            if self.repairs:
                targets = {self.groups.index(group): Target.of(each) for group, each in seen.items()}
                self.batches.append(RepairBatch(batch, targets, validates))
            yield seen

    def _sums(self, traces: Iterator[dict[UnitGroup, Trace]]) -> tuple[list[Tensor], list[Tensor]]:
        """For each sublayer: the Gram matrices of its inputs on two halves of the tokens, and that of its gradients."""
        grams = [each.original.new_zeros(2, *[each.original.shape[1]] * 2) for each in self.projections]
        curvatures = [each.original.new_zeros([len(each.original)] * 2) for each in self.projections]
        for seen in traces:
            for projection, halves, curvature in zip(self.projections, grams, curvatures, strict=True):
                if projection.group not in seen:
                    continue
                inputs, gradient, _ = seen[projection.group]
                weights = token_weights(gradient)
                read = weights != 0
                add_gram(curvature, gradient[read])
                features = projection.features(inputs[read]).mul_(weights[read, None].sqrt())
                for gram, half in zip(halves, features.tensor_split(2), strict=True):
                    add_gram(gram, half)
        grams, curvatures = ([mirrored(self.ranks.total(each)) for each in sums] for sums in (grams, curvatures))
        if not all(torch.isfinite(sums.diagonal(0, -2, -1)).all() for sums in (*grams, *curvatures)):
            raise ValueError("the model's gradients are not finite: look for NaN in the batches, and try float32")
        return grams, curvatures


def _sources(structure: Structure, dropped: Collection[int]) -> list[tuple[int, int]]:
    """For each sublayer that stays: its index, and the index of the sublayer whose residual stream it should give.

    The last sublayer before a dropped block stands in for that block too, so it is given that block's closing norm.
    """
    groups = structure.groups
    imitated: dict[UnitGroup, UnitGroup] = {}
    for number, block in enumerate(structure.blocks):
        if number not in dropped:
            imitated |= {group: group for group in block.sublayers}
            last_kept = block.sublayers[-1]
            continue
        imitated[last_kept] = last = block.sublayers[-1]
        if last_kept.norm_after and last.norm_after:
            last_kept.norm_after.module._parameters.update(last.norm_after.module._parameters)
    return [(at, groups.index(imitated[group])) for at, group in enumerate(groups) if group in imitated]
