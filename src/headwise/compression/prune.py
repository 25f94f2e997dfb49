"""Remove the heads that a model needs least, and repair what is left."""

import gc
import random
from collections.abc import Iterable

import torch
from torch import nn

from headwise.acceleration.storage import settings_of
from headwise.compression.job import job_for
from headwise.compression.options import Options
from headwise.compression.report import Change, PruningReport
from headwise.compression.search import Search
from headwise.models.gates import gate_heads
from headwise.models.structure import Structure
from headwise.nn.layer import MultiHeadAttention
from headwise.running.inputs import AnyBatch
from headwise.running.metrics import Metric
from headwise.running.predictions import Output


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
) -> PruningReport:
    """Prune `model` in place to one of three targets, and report the result. If this raises, the model is unchanged.

    This is `compress` for heads alone, and it does not accelerate the model. `keep` is a share of the heads. `max_drop`
    is in points of the task's usual measure, which is against the original's answers where there are no labels; for a
    language model it is in percent of perplexity. `speedup` is a ratio of measured times, on `timing_batch` or else on
    a typical batch. A `metric` replaces the measure, and `max_drop` is then in its units: it is a name such as
    "entity-f1", or a function `metric(model) -> float`, higher being better.

    About `tokens` tokens (by default 16,000, or more for a classifier of long inputs) are fitted from `batches`, which
    need no labels, and others are held out. The report's quality comes from those, or from `eval_batches`, which never
    affect the result. `curves=False` skips the passes that only the plot needs. `output` and `group` are as in
    `score_heads`, but every process must pass the same batches.
    """
    options = Options(
        keep=keep,
        max_drop=max_drop,
        speedup=speedup,
        metric=metric,
        eval_batches=eval_batches,
        timing_batch=timing_batch,
        tokens=tokens,
        repair=repair,
        curves=curves,
        output=output,
        progress=progress,
        group=group,
        heads_only=True,
    )
    report = prune_with(model, batches, options)
    if settings_of(model) is not None:
        gc.collect()  # the measured copies view its weights, which would be read again at each call while they live
    return report


def prune_with(model: nn.Module, batches: Iterable[AnyBatch], options: Options) -> PruningReport:
    with job_for(model, batches, options) as job:
        sites, steps = job.structure.sites, job.result.subnetwork.steps
        curves = _curves(job.search) if options.curves else {}
        cache = _kv_cache_bytes(job.structure, options.saved_dtype)
        with job.committed() as fields:
            return PruningReport(
                removed=[sites[at].heads[unit] for at, removal in steps for unit in removal.units],
                kv_cache_bytes=Change(cache, _kv_cache_bytes(job.smaller, options.saved_dtype)) if cache else None,
                repaired=job.result.repaired,
                curves=curves,
                **fields,
            )


def _curves(search: Search) -> dict[str, list[tuple[int, float]]]:
    """Held-out quality at each count of heads that was tried, and beside it that of one seeded random order."""
    original = search.original
    heads = [head for site in original.sites for head in site.heads]
    random.Random(0).shuffle(heads)
    ours = sorted((len(heads) - len(each.steps), quality) for each, quality in search.curve.items())
    baseline = []
    for left, _ in ours[:-1]:
        with gate_heads(original.model, dict.fromkeys(heads[left:], 0.0)):
            baseline.append((left, search.judge(original).quality))
    return {"headwise": ours, "random": [*baseline, (len(heads), search.judge.before)]}


def _kv_cache_bytes(structure: Structure, dtype: torch.dtype | None) -> int:
    """What each generated token adds to the cache."""
    total = 0
    for site in structure.sites:
        if isinstance(site.module, MultiHeadAttention):
            width = site.module.k_proj.out_features + site.module.v_proj.out_features
        else:
            width = site.causal * 2 * site.head_size * max(1, site.kv_heads)  # an emptied layer caches a placeholder
        total += width * (dtype or site.output.weight.dtype).itemsize
    return total
