"""headwise prune"""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from headwise.cli.columns import Encoding, LabelColumn, PairColumn, TextColumn
from headwise.cli.options import Device, Dtype, Json, Model
from headwise.cli.scoring import Data, MaxLength, MetricName, Pooling
from headwise.cli.shrinking import EvalLimit, Evaluation, Folder, Job, MaxDrop, Tokens, target
from headwise.compression.options import DEFAULT_TOKENS, Options, check_target
from headwise.running.metrics import check_metric

if TYPE_CHECKING:
    from headwise.compression.report import PruningReport


def prune(
    model: Model,
    data: Data,
    output: Folder,
    keep: Annotated[float | None, target("Keep this share of the heads, such as 0.5.", "SHARE")] = None,
    max_drop: MaxDrop = None,
    speedup: Annotated[float | None, target("Run this many times as fast here, such as 1.2.", "RATIO")] = None,
    metric: MetricName = None,
    evaluation: Evaluation = None,
    eval_limit: EvalLimit = None,
    tokens: Tokens = None,
    repair: Annotated[bool, typer.Option(help="Refit the output projections.")] = True,
    max_length: MaxLength = None,
    pooling: Pooling = None,
    text: TextColumn = None,
    pair: PairColumn = None,
    label: LabelColumn = None,
    encoding: Encoding = None,
    device: Device = "cpu",
    dtype: Dtype = "float32",
    json: Json = False,
) -> None:
    """Remove the heads that a model needs least, repair the rest, and save the smaller model."""
    check_target(keep, max_drop, speedup, heads_only=True, as_flags=True)
    check_metric(metric)
    Job(
        model=model,
        data=data,
        evaluation=evaluation,
        output=output,
        reading=(text, pair, label, encoding),
        eval_limit=eval_limit,
        tokens=tokens,
        max_length=max_length,
        pooling=pooling,
        device=device,
        dtype=dtype,
        json=json,
    ).run(
        partial(_prune, keep=keep, max_drop=max_drop, speedup=speedup, metric=metric, repair=repair),
        "pruning",
        tokens or DEFAULT_TOKENS,
    )


def _prune(model: Any, batches: Any, **options: Any) -> "PruningReport":
    """The weights are saved as narrow as they were stored, so they are judged that way too."""
    from headwise.checkpoints.loading import narrowest_dtype
    from headwise.compression.prune import prune_with

    stored = narrowest_dtype(model)
    report = prune_with(model, batches, Options(heads_only=True, saved_dtype=stored, **options))
    model.to(stored)
    return report
