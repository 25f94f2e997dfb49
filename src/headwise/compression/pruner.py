"""Rank a model's heads and units, and make smaller, repaired copies of it in any shape."""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice

import torch
from torch import Tensor, nn

from headwise.acceleration.gptq import add_gram, mirrored
from headwise.compression.calibration import Split
from headwise.compression.projection import Projection, Removal
from headwise.compression.repair import RepairBatch, Target, repair
from headwise.compression.subnetworks import Orders, Step, Subnetwork, cheapest_first
from headwise.compression.tracing import Trace, token_weights, trace
from headwise.models.copies import frozen_copy
from headwise.models.following.findings import Expert
from headwise.models.heads import structure_of
from headwise.models.structure import Structure, UnitGroup
from headwise.running.answers import Reference, answers_of, mean_harm
from headwise.running.inputs import Batch
from headwise.running.predictions import Predictor
from headwise.running.ranks import Ranks
from headwise.support.progress import Progress

Traces = dict[int, Trace]  # by the index of a sublayer

_ROUND_KEEPS = 0.8
_PARTS = 4  # each later round measures one part of the batches
_CARRIED = 0.6  # of the earlier rounds' Gram matrices, which are stale but come from other examples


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
        self.original, self.groups, self.fitted = original, groups, data.fitted
        self.ranks, self.progress, self.repairs, self.evenly = ranks, progress, repairs, evenly
        self.projections = [Projection(group) for group in groups]
        self.batches: list[RepairBatch] = []

        def traces(batches: Sequence[Batch], validates: bool) -> Iterator[Traces]:
            for batch, seen in self._traces(original, batches):
                if repairs:  # an expert may get other tokens once the model is cut, so it has no target
                    targets = {at: Target.of(each) for at, each in seen.items() if not isinstance(groups[at], Expert)}
                    self.batches.append(RepairBatch(batch, targets, validates))
                yield seen

        self.grams, curvatures = self._sums(self.projections, traces(data.fitted, False))
        for _ in traces(data.validation if repairs else (), True):
            pass
        self.validation = [(each.batch, Reference.of(original(each.batch))) for each in self.batches if each.validates]
        self.orders = self._orders(self.projections, self.grams, curvatures)

    def steps(self, prices: Sequence[float], down_to: float) -> list[Step]:
        """Every removal, cheapest first. Until a share `down_to` of them is left, they are taken in rounds.

        A removal changes what the others cost, so each round measures the smaller model again.
        """
        orders, total = self.orders, sum(map(len, self.orders))
        rounds = math.ceil(math.log(down_to, _ROUND_KEEPS))
        counts = {round(total * (1 - down_to ** (done / rounds))) for done in range(1, rounds)} - {0, total}
        parts = min(_PARTS, len(self.fitted))
        carried = [grams / parts for grams in self.grams] if counts else []
        taken: list[Step] = []
        for done, count in enumerate(sorted(counts)):
            taken += islice(cheapest_first(orders, prices), count - len(taken))
            subnetwork = Subnetwork(taken)
            kept, (smaller, projections, _) = subnetwork.kept(self.groups), self._refitted(subnetwork)
            traces = self._traces(smaller, self.fitted[done % parts :: parts])
            grams, curvatures = self._sums(projections, (seen for _, seen in traces))
            for whole, units, old, new in zip(self.projections, kept, carried, grams, strict=True):
                part = (slice(None), whole.columns(units)[:, None], whole.columns(units))
                old[part] = new.add_(old[part], alpha=_CARRIED)
            orders = [
                [Removal([units[place] for place in removal.units], parts * removal.harm) for removal in order]
                for units, order in zip(kept, self._orders(projections, grams, curvatures), strict=True)
            ]
        return [*taken, *cheapest_first(orders, prices)]

    def pruned(self, subnetwork: Subnetwork) -> tuple[nn.Module, bool]:
        """A copy in that shape, and whether any repair helped it. It shares the weights that have not changed."""
        smaller, projections, imitated = self._refitted(subnetwork)
        if not self.repairs:
            return smaller.model, False
        batches = [
            batch._replace(targets={imitated.index(at): each for at, each in batch.targets.items() if at in imitated})
            for batch in self.batches
        ]
        refitted = [each.matrix for each in projections]
        repair(smaller, projections, batches, self.ranks, self.progress)
        # A closer residual stream does not always give closer predictions, so those decide.
        trials = [[each.matrix for each in projections], refitted, [each.original for each in projections]]
        harms = [self._validation_harm(smaller, projections, matrices) for matrices in trials]
        best = self.ranks.agree(int(torch.tensor(harms).nan_to_num(math.inf).argmin()))
        _use(projections, trials[best])
        return smaller.model, trials[best] is not trials[-1]

    def _validation_harm(self, smaller: Predictor, projections: list[Projection], matrices: list[Tensor]) -> float:
        _use(projections, matrices)
        found = [answers_of(smaller(batch), batch, wanted, finds_spans=False) for batch, wanted in self.validation]
        answers = self.ranks.gathered(list(chain.from_iterable(found)))
        return mean_harm(answers, by_loss=smaller.is_language_model) if answers else 0.0

    def _refitted(self, subnetwork: Subnetwork) -> tuple[Predictor, list[Projection], list[int]]:
        """A copy in which each sublayer makes up for its own lost units, its projections, and which each imitates."""
        structure, kept = structure_of(frozen_copy(self.original.model)), subnetwork.kept(self.groups)
        sources = _sources(structure, subnetwork.dropped or ())[: len(self.groups)]
        subnetwork.cut(structure)
        smaller = Predictor(structure.model, self.original.output, served=not any(kept))  # only then may it lack heads
        projections = [Projection(group) for group in smaller.structure.groups[: len(sources)]]
        for projection, (own, _) in zip(projections, sources, strict=True) if self.repairs else ():
            projection.use(self.projections[own].refit(self.grams[own].sum(0), kept[own]))
        return smaller, projections, [imitated for _, imitated in sources]

    def _traces(self, predictor: Predictor, batches: Sequence[Batch]) -> Iterator[tuple[Batch, Traces]]:
        groups = predictor.structure.groups[: len(self.groups)]
        for batch in self.progress.track(list(map(predictor.prepare, self.ranks.share(batches))), "scoring: batch"):
            yield batch, {groups.index(group): each for group, each in trace(predictor, batch, groups).items()}

    def _sums(self, projections: list[Projection], traces: Iterator[Traces]) -> tuple[list[Tensor], list[Tensor]]:
        """For each sublayer: the Gram matrices of its inputs on two halves of the tokens, and that of its gradients."""
        grams = [each.original.new_zeros(2, *[each.original.shape[1]] * 2) for each in projections]
        curvatures = [each.original.new_zeros([len(each.original)] * 2) for each in projections]
        for seen in traces:
            for at, (inputs, gradient, _) in seen.items():
                weights = token_weights(gradient)
                read = weights != 0
                add_gram(curvatures[at], gradient[read])
                features = projections[at].features(inputs[read]).mul_(weights[read, None].sqrt())
                for gram, half in zip(grams[at], features.tensor_split(2), strict=True):
                    add_gram(gram, half)
        grams, curvatures = ([mirrored(self.ranks.total(each)) for each in sums] for sums in (grams, curvatures))
        if not all(torch.isfinite(sums.diagonal(0, -2, -1)).all() for sums in (*grams, *curvatures)):
            raise ValueError("the model's gradients are not finite: look for NaN in the batches, and try float32")
        return grams, curvatures

    def _orders(self, projections: list[Projection], grams: list[Tensor], curvatures: list[Tensor]) -> Orders:
        every = self.progress.track(list(zip(projections, grams, curvatures, strict=True)), "ranking: sublayer")
        return self.ranks.agree(
            [list(each.removals(*sums, repairs=self.repairs, evenly=self.evenly)) for each, *sums in every]
        )


def _use(projections: list[Projection], matrices: list[Tensor]) -> None:
    for projection, matrix in zip(projections, matrices, strict=True):
        projection.use(matrix)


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
