"""headwise compress"""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from headwise.cli.columns import Encoding, LabelColumn, PairColumn, TextColumn
from headwise.cli.options import Device, Dtype, Json, Model
from headwise.cli.scoring import Data, MaxLength, MetricName, Pooling
from headwise.cli.shrinking import EvalLimit, Evaluation, Folder, Job, MaxDrop, Tokens, target
from headwise.compression.options import COMPRESS_TOKENS, check_target
from headwise.running.metrics import check_metric

if TYPE_CHECKING:
    from headwise.compression.report import CompressionReport


def compress(
    model: Model,
    data: Data,
    output: Folder,
    keep: Annotated[
        float | None, target("Keep this share of the layers' weights, such as 0.4. With 1, int8 alone.", "SHARE")
    ] = None,
    max_drop: MaxDrop = None,
    speedup: Annotated[float | None, target("Run this many times as fast as stock here, such as 10.", "RATIO")] = None,
    precision: Annotated[Literal["int8", "float32"], typer.Option(help="Of the projections.")] = "int8",
    distill: Annotated[
        int, typer.Option(min=0, metavar="STEPS", help="Then train toward the original model, such as for 300 steps.")
    ] = 0,
    portable: Annotated[
        bool, typer.Option("--portable", help="Write a stock checkpoint in float32, which opens without headwise.")
    ] = False,
    metric: MetricName = None,
    evaluation: Evaluation = None,
    eval_limit: EvalLimit = None,
    tokens: Tokens = None,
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
    """Make the fastest model that a target allows: remove heads, units and sublayers, and run the rest in int8."""
    check_target(keep, max_drop, speedup, heads_only=False, as_flags=True)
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
        partial(
            _compress,
            keep=keep,
            max_drop=max_drop,
            speedup=speedup,
            precision=precision,
            distill=distill,
            portable=portable,
            metric=metric,
        ),
        "compression",
        tokens or COMPRESS_TOKENS,
    )


def _compress(*given: Any, **options: Any) -> "CompressionReport":
    from headwise.compression.compress import compress  # only once the data has been read, as torch is slow to import

    return compress(*given, **options)
