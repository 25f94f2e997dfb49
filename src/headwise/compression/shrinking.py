"""Study a model once, then make smaller, repaired copies of it to any plan."""

from collections.abc import Collection, Iterator, Sequence

from torch import nn

from headwise.compression.plans import Plan, reshape
from headwise.compression.projection import Projection, Removal
from headwise.compression.repair import Aim, Lesson, repair
from headwise.compression.selection import Selection
from headwise.compression.tracing import Trace, trace
from headwise.models.copies import frozen_copy
from headwise.models.heads import structure_of
from headwise.models.structure import Structure, UnitGroup
from headwise.running.inputs import Batch
from headwise.running.predictions import Predictor
from headwise.running.ranks import Ranks
from headwise.support.progress import Progress

_CHECK_EVERY = 8  # batches


class Study:
    """One pass, forward and back, gives each sublayer's order of removals and what its repair should aim at."""

    def __init__(
        self, original: Predictor, batches: Sequence[Batch], ranks: Ranks, progress: Progress, *, evenly: bool
    ) -> None:
        self.original, self.ranks, self.progress = original, ranks, progress
        traced = Predictor(original.model, original.output)
        groups = structure_of(traced.model).groups
        self.selection = Selection(groups, ranks)
        self.lessons: list[Lesson] = []

        def traces(batches: Sequence[Batch], is_check: bool) -> Iterator[dict[UnitGroup, Trace]]:
            for batch in progress.track([original.prepare(each) for each in ranks.share(batches)], "scoring: batch"):
                seen = trace(traced, batch, groups)
                aims = {groups.index(group): Aim.at(each.stream, each.gradient) for group, each in seen.items()}
                self.lessons.append(Lesson(batch, aims, is_check))
                yield seen

        checks = range(len(batches) // 2 % _CHECK_EVERY, len(batches), _CHECK_EVERY) if len(batches) > 1 else ()
        self.selection.measure(traces([batch for at, batch in enumerate(batches) if at not in checks], False))
        for _ in traces([batches[at] for at in checks], True):
            pass
        orders = progress.track(self.selection.orders(evenly=evenly), "ordering: sublayer")
        self.orders: list[list[Removal]] = ranks.agree([list(order) for order in orders])

    def shrunk(self, plan: Plan) -> nn.Module:
        """A repaired copy. It shares the weights that have not changed."""
        model = frozen_copy(self.original.model)
        if plan.weights == 1:
            return model
        origins = _origins(structure_of(model), plan.dropped or ())
        reshape(model, plan)
        self.selection.restore(plan.steps)
        pruned = Predictor(model, self.original.output)
        projections = []
        for group, (own, _) in zip(structure_of(pruned.model).groups, origins, strict=True):
            projections.append(projection := Projection(group))
            projection.start_from(*self.selection.projections[own].kept_part())
        places = {aim: at for at, (_, aim) in enumerate(origins)}
        lessons = [
            lesson._replace(aims={places[at]: aim for at, aim in lesson.aims.items() if at in places})
            for lesson in self.lessons
        ]
        repair(pruned, projections, lessons, self.ranks, self.progress)
        return pruned.model


def _origins(structure: Structure, dropped: Collection[int]) -> list[tuple[int, int]]:
    """For each sublayer that stays: its number, and that of the one whose stream it should give.

    The last one before a dropped block stands in for that block too, so here it also takes over its closing norm.
    """
    groups = structure.groups
    aims: dict[UnitGroup, UnitGroup] = {}
    for number, block in enumerate(structure.blocks):
        if number not in dropped:
            aims |= {group: group for group in block.sublayers}
            heir = block.sublayers[-1]
            continue
        aims[heir] = last = block.sublayers[-1]
        if heir.norm_after and last.norm_after:
            heir.norm_after.module._parameters.update(last.norm_after.module._parameters)
    return [(at, groups.index(aims[group])) for at, group in enumerate(groups) if group in aims]
