"""headwise compress"""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from headwise.cli.shrinking import Job, MaxDrop, target, with_job_flags
from headwise.compression.options import COMPRESS_TOKENS, check_target

if TYPE_CHECKING:
    from headwise.compression.report import CompressionReport


@with_job_flags
def compress(
    job: Job,
    keep: Annotated[
        float | None, target("Keep this share of the layers' weights, such as 0.4. With 1, rounding alone.", "SHARE")
    ] = None,
    max_drop: MaxDrop = None,
    speedup: Annotated[float | None, target("Run this many times as fast as stock here, such as 10.", "RATIO")] = None,
    precision: Annotated[Literal["int8", "int4", "float32"], typer.Option(help="Of the projections.")] = "int8",
    distill: Annotated[
        int, typer.Option(min=0, metavar="STEPS", help="Then train toward the original model, such as for 300 steps.")
    ] = 0,
    portable: Annotated[
        bool, typer.Option("--portable", help="Write a stock checkpoint in float32, which opens without headwise.")
    ] = False,
) -> None:
    """Make the fastest model that a target allows: remove heads, units and sublayers, and round the rest."""
    check_target(keep, max_drop, speedup, heads_only=False, as_flags=True)
    shrink = partial(_compress, keep=keep, max_drop=max_drop, speedup=speedup)
    job.run(partial(shrink, precision=precision, distill=distill, portable=portable), "compression", COMPRESS_TOKENS)


def _compress(model: Any, batches: Any, **options: Any) -> "CompressionReport":
    """The size before is that of the checkpoint, even if loading widened its weights."""
    from headwise.checkpoints.loading import narrowest_dtype
    from headwise.compression.compress import compress
    from headwise.compression.deployment import stored_bytes

    stored = stored_bytes(model, narrowest_dtype(model))
    report = compress(model, batches, **options)
    return replace(report, disk_bytes=report.disk_bytes._replace(before=stored))
