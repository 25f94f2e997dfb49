"""Remove the heads that a model needs least, and repair what is left."""

import math
import random
from collections.abc import Callable, Iterable
from itertools import cycle

import torch
from torch import Tensor, nn

from headwise.acceleration.storage import settings_of
from headwise.compression import costs
from headwise.compression.calibration import Calibration, calibrate, evaluation_batches
from headwise.compression.repair import Aim, Lesson
from headwise.compression.repair import repair as repair_in_order
from headwise.compression.report import Change, Report
from headwise.compression.selection import Selection, schedule
from headwise.compression.targets import check_count, check_target
from headwise.compression.tracing import streams, trace
from headwise.models.copies import frozen_copy
from headwise.models.edits import all_or_nothing
from headwise.models.gates import gate_heads
from headwise.models.heads import attention_sites, list_heads, unwrapped
from headwise.models.names import Head
from headwise.models.removal import check_removable, remove_heads
from headwise.running.inputs import AnyBatch, Batch, checked_batches, main_input
from headwise.running.judge import Judge, Verdict
from headwise.running.metrics import Metric, check_metric
from headwise.running.predictions import Output, Predictor
from headwise.running.ranks import Ranks
from headwise.running.runner import measuring
from headwise.support.progress import Progress

_RANDOM_POINTS = 4
_STEADY = 1.05  # the most that timings of one speed-up may differ without a warning


def prune(
    model: nn.Module,
    batches: Iterable[AnyBatch],
    *,
    keep: float | None = None,
    max_drop: float | None = None,
    speedup: float | None = None,
    metric: Metric | None = None,
    eval_batches: Iterable[AnyBatch] | None = None,
    timing_batch: AnyBatch | None = None,
    tokens: int | None = None,
    repair: bool = True,
    curves: bool = True,
    output: Output | None = None,
    progress: bool = True,
    group: "torch.distributed.ProcessGroup | None" = None,
) -> Report:
    """Prune `model` in place to one of three targets, and report the result. If this raises, the model is unchanged.

    `keep` is a share of the heads. `max_drop` is in points of accuracy, or of agreement with the original model where
    there are no labels; for a language model it is in percent of perplexity. `speedup` is a ratio of measured times,
    on `timing_batch` or else on a typical batch. A `metric` replaces the measure, and `max_drop` is then in its units:
    it is a name such as "entity-f1", or a function `metric(model) -> float`, higher being better.

    About `tokens` tokens (by default 16,000, or more for a classifier of long inputs) are sampled from `batches`, which
    need no labels, and some are held out. The report's quality comes from those, or from `eval_batches`, which never
    affect the result. `curves=False` skips the passes that only the plot needs. `output` and `group` are as in
    `score_heads`, but every process must pass the same batches.
    """
    check_target(keep, max_drop, speedup)
    check_metric(metric)
    check_count("tokens", tokens)
    model = unwrapped(model)
    check_removable(model)
    evaluation = evaluation_batches(eval_batches)
    timed = None if timing_batch is None else next(checked_batches([timing_batch]), None)

    with measuring():
        original = Predictor(model, output)
        ranks = Ranks(group, original.device)
        steps = Progress(progress and ranks.is_first)
        data = calibrate(original, batches, tokens, for_budget=max_drop is not None)
        steps.say(f"calibrating on {data.examples:,} examples, of which {data.held_out_examples:,} are held out")
        run = _Run(model, original, data, ranks, steps, timed, metric, repair, curves)
        judge = run.judge if evaluation is None else Judge(original, evaluation, ranks, steps, metric)

        if keep is not None:
            run.to_count(math.floor(keep * run.selection.total + 0.5))
        elif max_drop is not None:
            run.to_budget(max_drop)
        elif speedup is not None:
            run.to_speed(speedup)
        verdict, repaired = run.finish(math.inf if max_drop is None else max_drop)
        steps.say("measuring the result")
        if evaluation is not None or settings_of(model) is not None:
            verdict = judge(run.served())
        seconds = run.seconds or run.time(run.removed)
        lines = {"headwise": sorted(run.curve.items()), "random": run.random_curve()} if curves else {}

    notes = run.notes
    if max_drop is not None and verdict.drop > max_drop:
        notes.append("The budget held on calibration data only: calibrate on examples more like these, or lower it.")
    if max_drop is not None and (caution := verdict.figures[0].caution(max_drop)):
        notes.append(caution)
    if max_drop is not None and evaluation is None and data.held_out_examples and run.removed:
        notes.append("The held-out examples chose how many heads could go: evaluate on others for a fair figure.")
    before = (len(list_heads(model)), costs.parameter_count(model), costs.kv_cache_bytes(model))
    with all_or_nothing(model) as edit:
        run.commit(model, edit.write)
        cache = costs.kv_cache_bytes(model)
        kind = "evaluation" if evaluation is not None else "held-out" if data.held_out_examples else "calibration"
        return Report(
            removed=run.removed,
            heads=Change(before[0], run.selection.left),
            parameters=Change(before[1], costs.parameter_count(model)),
            kv_cache_bytes=None if before[2] is None or cache is None else Change(before[2], cache),
            seconds=seconds,
            timed_shape=tuple(main_input(run.timed).shape),
            measure=judge.measure,
            quality=Change(judge.before, verdict.quality),
            drop=verdict.drop,
            judged_on=f"{judge.examples:,} {kind} examples",
            calibration_examples=data.examples,
            repaired=repaired,
            curve_measure=run.judge.measure,
            curves=lines,
            notes=notes,
            figures=verdict.figures,
        )


class _Run:
    """The search for a target. It works on copies, so the user's model is whole until the end."""

    def __init__(
        self,
        model: nn.Module,
        original: Predictor,
        data: Calibration,
        ranks: Ranks,
        progress: Progress,
        timed: Batch | None,
        metric: Metric | None,
        repairs: bool,
        draws_curve: bool,
    ) -> None:
        self.model, self.ranks, self.progress = model, ranks, progress
        self.repairs, self.draws_curve = repairs, draws_curve
        self.original, self.pruned = original, Predictor(model, original.output)
        self.timed = timed or data.parts[0][(len(data.parts[0]) - 1) // 2]  # the last may be a remnant
        if timed is not None:
            original.call(original.prepare(timed))  # a bad batch should fail now
        self.judge = Judge(self.original, data.held_out, ranks, progress, metric)
        self.parts = [[original.prepare(batch) for batch in ranks.share(part)] for part in data.parts]
        self.turns, self.has_function = cycle(self.parts), callable(metric)
        self.selection = Selection(self.pruned.sites, ranks, repairs)
        self.curve = {self.selection.total: self.judge.before}
        self.seconds: Change[float] | None = None
        self.notes = (
            [] if data.held_out_examples else ["Nothing was held out, so quality is flattered: give more data."]
        )

    @property
    def removed(self) -> list[Head]:
        return [self.pruned.sites[at].heads[unit] for at, removal in self.selection.steps for unit in removal.units]

    def commit(self, model: nn.Module, put: Callable[[Tensor, Tensor], object]) -> None:
        remove_heads(model, self.removed)
        sites = {site.path: site for site in attention_sites(model, emptied=True)}
        for projection in self.selection.projections if self.removed else ():
            sites[projection.group.path].output.write(*projection.kept_part(), put=put)

    def served(self) -> Predictor:
        """Of a copy that has really lost the heads, and is accelerated if the user's model is."""
        twin = frozen_copy(self.model, shortcuts=True)
        for weight in (weight for site in attention_sites(twin) for weight in site.output.parameters()):
            weight.data = weight.data.clone()
        self.commit(twin, Tensor.copy_)
        return Predictor(twin, self.original.output, served=True)

    def to_count(self, target: int) -> None:
        for left in schedule(self.selection.left, target):
            self._round(left)
            if self.draws_curve and left > target:
                self._verdict()

    def to_budget(self, budget: float) -> None:
        selection = self.selection

        def holds(count: int) -> bool:
            selection.restore(order[:count])
            return self._verdict().likely_drop <= budget

        counts = [0]  # of heads removed, after each round
        for left in schedule(selection.total, 1):
            self._round(left)
            counts.append(len(self.removed))
            if not self._verdict().likely_drop <= budget:
                break
        else:
            return
        # The last round refitted every layer, so a count that passed before it must pass again.
        order, high, low = selection.steps, counts.pop(), counts.pop()
        while low and not holds(low):
            high, low = low, counts.pop()
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if holds(middle) else (low, middle)
        selection.restore(order[:low])
        if not low:
            nearest = self.curve.get(selection.total - 1, self.judge.before)
            self.notes.append(
                f"No head can safely go within a drop of {budget:g}, so the model is unchanged. The nearest is one "
                f"head fewer, which takes held-out {self.judge.measure} from {self.judge.before:.2f} to {nearest:.2f}."
            )

    def to_speed(self, ratio: float) -> None:
        selection = self.selection
        best, now = _gain(self._three_timings(list_heads(self.model)[1:])[1]), 1.0
        # Time falls about evenly with heads. Aim a little short at first, then close in by measuring.
        caution = 0.9
        while best >= ratio > now and selection.left > 1:
            share = caution * (1 / now - 1 / ratio) / (1 / now - 1 / best)
            self.to_count(selection.left - max(1, round(share * (selection.left - 1))))
            lowest, self.seconds, highest = self._three_timings(self.removed)
            now, caution = _gain(self.seconds), 1.0
            self.progress.say(f"{selection.left} heads run at {now:.2f} times the speed")
        if now < ratio:
            # Rounded up, it would be out of reach too.
            nearest = math.floor(100 * (best if best < ratio else now)) / 100
            raise ValueError(
                f"a speed-up of {ratio:g} is out of reach: the nearest is {nearest:.2f}, with one "
                "head left, because the rest of the model takes the time. Ask for less, or try a quieter machine"
            )
        if _gain(highest) > _STEADY * _gain(lowest):
            self.notes.append(
                f"Timings of the speed-up ran from {_gain(lowest):.2f} to {_gain(highest):.2f}, so it is uncertain: "
                "prune again on a quieter machine."
            )

    def finish(self, budget: float) -> tuple[Verdict, bool]:
        """Leave the weights that do best on the held-out examples. Also says whether those are repaired ones."""
        selection = self.selection
        projections = selection.projections
        trials = []

        def note_trial(repaired: bool) -> None:
            trials.append((self._judged(), repaired, [each.matrix for each in projections]))

        if self.repairs and self.removed:
            note_trial(True)
            self.progress.say("repairing the output projections")
            batches = [(batch, False) for part in self.parts for batch in part]
            batches += [(batch, True) for batch in self.judge.batches]
            lessons = [self._lesson(*each) for each in self.progress.track(batches, "preparing the repair: batch")]
            repair_in_order(self.pruned, projections, lessons, self.ranks, self.progress)
            note_trial(True)
        for projection in projections:
            projection.use(projection.cut())
        note_trial(False)
        verdict, repaired, matrices = min(
            trials, key=lambda trial: (not trial[0].likely_drop <= budget, math.isnan(trial[0].harm), trial[0].harm)
        )
        for projection, matrix in zip(projections, matrices, strict=True):
            projection.use(matrix)
        self.curve[selection.left] = verdict.quality
        if self.repairs and self.removed and not repaired:
            self.notes.append("The repair did not help on held-out examples, so it was left out.")
        return verdict, repaired

    def time(self, removed: list[Head]) -> Change[float]:
        return Change(*costs.seconds(self.model, self.original, removed, self.timed, self.ranks))

    def random_curve(self) -> list[tuple[int, float]]:
        """One seeded draw with no repair, at a few of the counts that were measured."""
        heads = list_heads(self.original.model)
        random.Random(0).shuffle(heads)
        counts = sorted(self.curve)[:-1]
        points = []
        for left in counts[:: math.ceil(len(counts) / _RANDOM_POINTS) or 1]:
            with gate_heads(self.original.model, dict.fromkeys(heads[left:], 0.0)):
                points.append((left, self.judge(self.original).quality))
        return [*points, (len(heads), self.judge.before)]

    def _three_timings(self, removed: list[Head]) -> list[Change[float]]:
        """By rising gain. A busy spell can hide a gain or feign one, so the search trusts only the middle timing."""
        return sorted((self.time(removed) for _ in range(3)), key=_gain)

    def _round(self, left: int) -> None:
        batches = self.progress.track(next(self.turns), "scoring: batch")
        self.selection.measure(trace(self.pruned, batch, self.pruned.sites) for batch in batches)
        self.selection.take(self.selection.left - left)
        self.progress.say(f"{left} of {self.selection.total} heads left")

    def _lesson(self, batch: Batch, is_check: bool) -> Lesson:
        """The original's streams, with each token weighted by what it means to the pruned model."""
        ours, theirs = self.pruned.sites, self.original.sites
        traced = trace(self.pruned, batch, ours)
        seen = {at: traced[site] for at, site in enumerate(ours) if site in traced}
        wanted = streams(self.original, batch, theirs, sum(len(each.inputs) for each in seen.values()))
        aims = {
            at: Aim.at(wanted[theirs[at]].outputs, each.gradient) for at, each in seen.items() if theirs[at] in wanted
        }
        return Lesson(batch, aims, is_check)

    def _judged(self) -> Verdict:
        """A function of the user's may count heads or time the model, so it never sees the stand-in."""
        return self.judge(self.served() if self.has_function else self.pruned)

    def _verdict(self) -> Verdict:
        verdict = self._judged()
        self.curve[self.selection.left] = verdict.quality
        self.progress.say(f"held-out {self.judge.measure} with {self.selection.left} heads: {verdict.quality:.2f}")
        return verdict


def _gain(seconds: Change[float]) -> float:
    return seconds.before / seconds.after
