"""Make a model as fast as a target allows: remove heads, units and sublayers, repair the rest, and round it."""

import gc
from collections.abc import Iterable

import torch
from torch import nn

from headwise.acceleration.matrices import ROUNDED
from headwise.compression.deployment import check_precision, stored_bytes
from headwise.compression.inspection import listed
from headwise.compression.job import job_for
from headwise.compression.options import Options
from headwise.compression.report import Change, CompressionReport, Point, Sublayer
from headwise.compression.subnetworks import Subnetwork, weights_of
from headwise.models.heads import unwrapped
from headwise.models.manifest import layer_name
from headwise.models.structure import Site, Structure
from headwise.running.inputs import AnyBatch
from headwise.running.metrics import Metric
from headwise.running.predictions import Output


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
) -> CompressionReport:
    """Shrink and accelerate `model` in place, to one of three targets. If this raises, the model is unchanged.

    Args:
        batches: typical inputs. They need no labels, and about `tokens` tokens of them are fitted.
        keep: a share of the weights now in the attention and feed-forward matrices.
        max_drop: in points of the task's usual measure, in percent of perplexity, or in the units of `metric`.
        speedup: over the stock model, timed here on `timing_batch` or else on a typical one of `batches`.
        precision: "int8", "int4" or "float32". Under `max_drop`, the matrices that it harms most may stay wider.
        distill: how many steps to train the result toward the original model.
        portable: keep to shapes that the stock config can state, in float32, so that loading needs no headwise.
        metric: a name such as "entity-f1", or a function `metric(model) -> float`, higher being better.
        eval_batches: report quality on these, and not on held-out examples. They never affect the result.
        curves: False skips the other sizes that only the plot needs. `output` and `group` are as in `prune`.
    """
    precision = "float32" if portable and precision in ROUNDED else precision
    options = Options(
        keep=keep,
        max_drop=max_drop,
        speedup=speedup,
        precision=precision,
        distill=distill,
        portable=portable,
        metric=metric,
        eval_batches=eval_batches,
        timing_batch=timing_batch,
        tokens=tokens,
        curves=curves,
        output=output,
        progress=progress,
        group=group,
    )
    model = unwrapped(model)
    check_precision(model, precision)
    report = _compressed(model, batches, options, precision)
    gc.collect()  # until the search's copies are gone, each fast call must read the weights that they share
    return report


def _compressed(model: nn.Module, batches: Iterable[AnyBatch], options: Options, precision: str) -> CompressionReport:
    with job_for(model, batches, options) as job:
        search, timer = job.search, job.search.timer
        curve = [Point(each.weights, timer.speedup(each).median, quality) for each, quality in search.curve.items()]
        engine, whole = timer.seconds["stock"] / timer.seconds["float32"], timer.speedup(search.whole).median
        rounding = precision if precision in ROUNDED else "int8"
        fixed, stored = sum(search.unrecognised.values()), stored_bytes(model)
        weights = fixed + _layer_weights(job.structure)
        if fixed:
            job.notes.append(
                f"{fixed / weights:.1%} of the layers' weights were not recognised as heads or feed-forward units that "
                f"can be cut, and stay whole: {listed(search.unrecognised)}."
            )
        with job.committed() as fields:
            return CompressionReport(
                weights=Change(weights, fixed + _layer_weights(job.smaller)),
                disk_bytes=Change(stored, stored_bytes(model)),
                sublayers=_sublayers(job.structure, job.result.subnetwork),
                unrecognised=list(search.unrecognised),
                precision=precision,
                in_float32=search.deployment.spared_in("float32"),
                in_int8=search.deployment.spared_in("int8"),
                gains={"engine": engine, rounding: whole / engine, "removal": job.speedup / whole},
                distilled=job.result.distilled,
                curve_start=search.judge.before,
                curve=sorted(curve, reverse=True),
                **fields,
            )


def _layer_weights(structure: Structure) -> int:
    return sum(map(weights_of, structure.groups))


def _sublayers(structure: Structure, subnetwork: Subnetwork) -> list[Sublayer]:
    kept = dict(zip(structure.groups, subnetwork.kept(structure.groups), strict=True))
    return [
        Sublayer(
            layer_name(group),
            "heads" if isinstance(group, Site) else "units",
            group.count,
            0 if number in (subnetwork.dropped or ()) else len(kept[group]),
        )
        for number, block in enumerate(structure.blocks)
        for group in block.sublayers
    ]
