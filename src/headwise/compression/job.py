"""What `prune` and `compress` both do: sample, search, judge the result, and only then change the user's model."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from headwise.checkpoints.loading import tokenizer_of_output
from headwise.compression.calibration import evaluation_batches, identities_of, joined, split, spread
from headwise.compression.deployment import Deployment
from headwise.compression.inspection import inspected
from headwise.compression.options import Options
from headwise.compression.report import Change
from headwise.compression.search import Search
from headwise.compression.speed import Timer
from headwise.models.configs import unshare_configs
from headwise.models.edits import Edit
from headwise.models.heads import structure_of
from headwise.models.quantized import restore_floats
from headwise.running.inputs import AnyBatch, checked_batches, main_input
from headwise.running.judge import Judge
from headwise.running.predictions import Predictor
from headwise.running.ranks import Ranks
from headwise.running.runner import measuring
from headwise.support.progress import Progress

_ENOUGH_LABELS = 200  # with fewer held out, the labels of the whole sample are checked


@contextmanager
def job_for(model: nn.Module, batches: Iterable[AnyBatch], options: Options) -> Iterator["Job"]:
    with measuring(), torch.autocast("cpu", enabled=False):  # the result is judged as it will be saved
        yield Job(model, batches, options)


class Job:
    """A finished search. It worked on copies, so the user's model is whole until `committed`."""

    def __init__(self, model: nn.Module, batches: Iterable[AnyBatch], options: Options) -> None:
        self.structure, self._findings, source, batches = inspected(model, batches, options)
        evaluation = evaluation_batches(options.eval_batches)
        timed = None if options.timing_batch is None else next(checked_batches([options.timing_batch]), None)
        original = Predictor(source, options.output)
        restore_floats(original.model.parameters())  # every pass would expand them
        ranks = Ranks(options.group, original.device)
        progress = Progress(options.progress and ranks.is_first)

        # Examples that choose the result would flatter it, so others are then held out for the report.
        # They are held out beside `eval_batches` too, which must not change the result.
        budget = options.max_drop
        chooses = budget is not None or options.distill > 0
        shares = [1 / 6 if budget is None else 1 / 3] + [1 / 6] * chooses
        self.data = data = split(original, batches, options.tokens, shares, heads_only=options.heads_only)
        progress.say(f"calibrating on {data.examples:,} examples, of which {data.held_out_examples:,} are held out")
        tokenizer = tokenizer_of_output(original.model)
        judge_on = partial(Judge, original, ranks=ranks, progress=progress, metric=options.metric, tokenizer=tokenizer)
        judge = final = judge_on(data.held_out[0])
        if evaluation is not None or chooses:
            final = judge_on(evaluation or data.held_out[1])
        checked = [judge, final]
        if chooses and judge.needs_labels and not original.is_language_model and judge.examples < _ENOUGH_LABELS:
            checked.append(judge_on(joined(data.sample, original)))
        mismatched = [each for each in checked if each.label_mismatch]
        for each in mismatched:
            if chooses and each.needs_labels:
                raise ValueError(each.label_mismatch)

        calibration = data.fitted if options.precision == "int4" else spread(data.fitted)
        deployment = Deployment(source, options.precision, calibration, options.saved_dtype)
        timer = Timer(original, timed or data.typical, deployment, ranks)
        self.search = search = Search(original, data, options, deployment, timer, judge, progress)
        self.result = result = search.run()
        self.verdict = result.verdict if final is judge else final(search.served(result.subnetwork, result.model))
        self.speedup = timer.speedup(result.subnetwork).median
        kind = "evaluation" if evaluation is not None else "held-out" if data.held_out_examples else "calibration"
        self.judged_on = f"{final.examples:,} {kind} examples"

        self.notes = [*search.notes, *(str(each.label_mismatch) for each in mismatched[:1])]
        if callable(options.metric):
            self.judged_on = f"the metric function's own data; other figures on {self.judged_on}"
            if chooses and (not result.subnetwork.is_whole or deployment.spared):
                self.notes.append(f"{final.measure} also chose the result, so it is flattered: measure on other data.")
        shaping = [*(data.pieces if options.distill else data.used), *(data.held[0] if chooses else ())]
        if not data.held_out_examples:
            self.notes.append("Nothing was held out, so quality is flattered: give more data.")
        if kind != "calibration" and (overlap := final.overlap(set(identities_of(shaping, original)))):
            self.notes.append(
                f"{100 * overlap:.3g}% of the {kind} examples repeat ones that were fitted or chose the result, so "
                "quality is flattered: remove the repeats."
            )
        if deployment.obstacle:
            self.notes.append(f"The model is patched but not accelerated, as {deployment.obstacle}.")
        if budget is not None and self.verdict.drop > budget:
            self.notes.append("The budget held only on the examples that chose the result: give more, or lower it.")
        if budget is not None and (caution := self.verdict.figures[0].caution(budget)):
            self.notes.append(caution)

    @contextmanager
    def committed(self) -> Iterator[dict[str, Any]]:
        """Change the user's model, and give the fields of every report. If the block raises, the change is undone.

        The search's copies share weights with that model, so they are of no more use.
        """
        model, timer, result = self.structure.model, self.search.timer, self.result
        heads, parameters = sum(site.count for site in self.structure.sites), parameter_count(model)
        with Edit(lasting=True) as edit:
            unshare_configs(edit, model)
            self.search.deployment.apply(self.structure, result.subnetwork, result.model, edit.write)
            self.smaller = structure_of(model, self._findings)
            yield {
                "heads": Change(heads, sum(site.count for site in self.smaller.sites)),
                "parameters": Change(parameters, parameter_count(model)),
                "seconds": Change(timer.seconds["stock"], timer.seconds["stock"] / self.speedup),
                "timed_shape": tuple(main_input(timer.batch).shape),
                "figures": self.verdict.figures,
                "judged_on": self.judged_on,
                "calibration_examples": self.data.examples,
                "curve_measure": self.search.judge.measure,
                "notes": self.notes,
            }


def parameter_count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
