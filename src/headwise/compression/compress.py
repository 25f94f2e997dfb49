"""Make a model as fast as a target allows: remove heads, units and sublayers, repair the rest, and run it in int8."""

import math
from collections.abc import Iterable

import torch
from torch import nn

from headwise.acceleration.accelerate import PRECISIONS, obstacle_of
from headwise.acceleration.storage import settings_of
from headwise.compression import costs
from headwise.compression.calibration import divide, evaluation_batches
from headwise.compression.compression_report import Compression, Point, Sublayer
from headwise.compression.plans import Plan, reshape, weights_of
from headwise.compression.report import Change
from headwise.compression.search import Result, Search
from headwise.compression.serving import Engine
from headwise.compression.speed import Clock
from headwise.compression.targets import check_count, check_target
from headwise.models.adapters.stock import check_stock
from headwise.models.edits import Edit, all_or_nothing
from headwise.models.heads import list_heads, structure_of, unwrapped
from headwise.models.manifest import layer_name
from headwise.models.removal import check_cuttable, check_removable
from headwise.models.structure import Site
from headwise.running.inputs import AnyBatch, checked_batches, main_input
from headwise.running.judge import Judge
from headwise.running.metrics import Metric, check_metric
from headwise.running.predictions import Output, Predictor
from headwise.running.ranks import Ranks
from headwise.running.runner import measuring
from headwise.support.progress import Progress

_INT8_BATCHES = 4


def compress(
    model: nn.Module,
    batches: Iterable[AnyBatch],
    *,
    keep: float | None = None,
    max_drop: float | None = None,
    speedup: float | None = None,
    precision: str = "int8",
    distill: int = 0,
    portable: bool = False,
    metric: Metric | None = None,
    eval_batches: Iterable[AnyBatch] | None = None,
    timing_batch: AnyBatch | None = None,
    tokens: int | None = None,
    curves: bool = True,
    output: Output | None = None,
    progress: bool = True,
    group: "torch.distributed.ProcessGroup | None" = None,
) -> Compression:
    """Shrink and accelerate `model` in place, to one of three targets. If this raises, the model is unchanged.

    Args:
        batches: typical inputs. They need no labels, and about `tokens` tokens of them are fitted.
        keep: a share of the weights now in the attention and feed-forward matrices.
        max_drop: in points of the task's usual measure, in percent of perplexity, or in the units of `metric`.
        speedup: over the stock model, timed here on `timing_batch` or else on a typical one of `batches`.
        precision: "int8" or "float32".
        distill: how many steps to train the result toward the original model.
        portable: keep to shapes that the stock config can state, in float32, so that loading needs no headwise.
        metric: a name such as "entity-f1", or a function `metric(model) -> float`, higher being better.
        eval_batches: report quality on these, and not on held-out examples. They never affect the result.
        curves: False skips the other sizes that only the plot needs. `output` and `group` are as in `prune`.
    """
    check_target(keep, max_drop, speedup, of="the layers' weights")
    check_metric(metric)
    check_count("distill", distill, least=0)
    check_count("tokens", tokens)
    model = unwrapped(model)
    precision = _checked_precision(model, precision, portable)
    structure = structure_of(model)
    if keep != 1:
        check_removable(model)
        check_cuttable(model, structure.feed_forwards)
    if portable:
        check_stock(structure)
    evaluation = evaluation_batches(eval_batches)
    timed = None if timing_batch is None else next(checked_batches([timing_batch]), None)

    with measuring(), torch.autocast("cpu", enabled=False):  # the result is judged as it will be saved
        original = Predictor(model, output)
        ranks = Ranks(group, original.device)
        steps = Progress(progress and ranks.is_first)
        chooses = max_drop is not None or distill > 0
        shares = [1 / 3 if max_drop is not None else 1 / 6] + [1 / 6] * (chooses and evaluation is None)
        data = divide(original, batches, tokens, shares)
        steps.say(f"calibrating on {data.examples:,} examples, and holding out {data.held_out_examples:,}")
        judge = Judge(original, data.held_out[0], ranks, steps, metric, usual=True)
        final = judge
        if evaluation is not None or chooses:
            final = Judge(original, evaluation or data.held_out[1], ranks, steps, metric, usual=True)
        spread = data.fitted[:: math.ceil(len(data.fitted) / _INT8_BATCHES)]
        engine = Engine(precision, spread, (settings_of(model) or {}).get("skip_padding", True), output)
        clock = Clock(model, original, timed or data.typical, engine, ranks)
        search = Search(original, data, engine, clock, judge, ranks, steps, portable=portable, by_time=keep is None)

        if keep is not None:
            result = search.to_share(keep)
        else:
            result = search.to_speed(speedup) if speedup is not None else search.to_budget(max_drop or 0)
        shrunk = result
        if distill:
            result = search.distil(result, distill, math.inf if max_drop is None else max_drop)
        if curves:
            search.fill_curve()
        verdict = result.trial.verdict if final is judge else final(result.served)

        notes = search.notes
        if not data.held_out_examples:
            notes.append("Nothing was held out, so quality is flattered: give more data.")
        if (obstacle := obstacle_of(model)) is not None:
            notes.append(f"The model is patched but not accelerated, as {obstacle}.")
        if max_drop is not None and verdict.drop > max_drop:
            notes.append("The budget held only on the examples that chose the result: give more, or lower it.")
        if max_drop is not None and (caution := verdict.figures[0].caution(max_drop)):
            notes.append(caution)
        plan, heads = result.trial.plan, list_heads(model)
        weights = sum(map(weights_of, structure.groups))
        parameters, stored = costs.parameter_count(model), costs.stored_bytes(model)
        kind = "evaluation" if evaluation is not None else "held-out" if data.held_out_examples else "calibration"
        whole = search.whole.trial.speedup
        with all_or_nothing(model) as edit:
            _commit(edit, model, result, engine)
            return Compression(
                weights=Change(weights, sum(map(weights_of, structure_of(model).groups))),
                heads=Change(len(heads), len(list_heads(model))),
                parameters=Change(parameters, costs.parameter_count(model)),
                disk_bytes=Change(stored, costs.stored_bytes(model)),
                sublayers=_sublayers(original.model, plan),
                precision=precision,
                in_float32=[".".join(filter(None, weight)) for weight in engine.in_float32],
                seconds=Change(clock.stock, clock.stock / result.trial.speedup),
                timed_shape=tuple(main_input(clock.batch).shape),
                gains={
                    "engine": clock.stock / clock.float32,
                    "int8": whole * clock.float32 / clock.stock,
                    "removal": result.trial.speedup / whole,
                },
                figures=verdict.figures,
                judged_on=f"{final.examples:,} {kind} examples",
                calibration_examples=data.examples,
                distilled=result is not shrunk,
                curve_measure=judge.measure,
                curve_start=judge.before,
                curve=sorted(
                    (Point(each.plan.weights, each.speedup, each.verdict.quality) for each in search.trials),
                    reverse=True,
                ),
                notes=notes,
            )


def _checked_precision(model: nn.Module, precision: str, portable: bool) -> str:
    if precision not in PRECISIONS:
        raise ValueError(f'precision must be "float32" or "int8"; got {precision!r}')
    if not isinstance(portable, bool):
        raise TypeError(f"portable must be True or False; got {portable!r}")
    if precision == "int8" and not portable and (obstacle := obstacle_of(model)) is not None:
        raise ValueError(
            f"cannot run {type(model).__name__} in int8, as {obstacle}. Or compress it with the precision float32"
        )
    return "float32" if portable else precision


def _sublayers(model: nn.Module, plan: Plan) -> list[Sublayer]:
    structure = structure_of(model)
    left = {group: group.count for group in structure.groups}
    for at, removal in plan.steps:
        left[structure.groups[at]] -= len(removal.units)
    return [
        Sublayer(
            layer_name(group),
            "heads" if isinstance(group, Site) else "units",
            group.count,
            0 if number in (plan.dropped or ()) else left[group],
        )
        for number, block in enumerate(structure.blocks)
        for group in block.sublayers
    ]


def _commit(edit: Edit, model: nn.Module, result: Result, engine: Engine) -> None:
    reshape(model, result.trial.plan)
    for name, weight in model.named_parameters() if result.trial.plan.weights < 1 else ():
        if (new := result.model.get_parameter(name)).data_ptr() != weight.data_ptr():
            edit.write(weight, new)
    engine.start(model)
