"""headwise compress"""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from headwise.cli.cache import cache_step
from headwise.cli.shrinking import Job, MaxDrop, target, with_job_flags
from headwise.compression.options import CACHE_WINDOW, COMPRESS_TOKENS, check_cache_share, check_target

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
    cache_keep: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="Then leave this share of a decoder's key-value heads their whole cache."),
    ] = None,
    cache_window: Annotated[
        int | None, typer.Option(min=1, metavar="TOKENS", help="How many last tokens the others hold (256).")
    ] = None,
) -> None:
    """Make the fastest model that a target allows: remove heads, units and sublayers, and round the rest."""
    check_target(keep, max_drop, speedup, heads_only=False, as_flags=True)
    then = None
    if cache_keep is not None:
        check_cache_share(cache_keep, "--cache-keep")
        if portable:
            raise ValueError("a stock checkpoint cannot hold a pruned cache: leave out --portable or --cache-keep")
        then = partial(cache_step, cache_keep, cache_window or CACHE_WINDOW)
    elif cache_window is not None:
        raise ValueError("--cache-window goes with --cache-keep: give both")
    shrink = partial(_compress, keep=keep, max_drop=max_drop, speedup=speedup)
    shrink = partial(shrink, precision=precision, distill=distill, portable=portable)
    job.run(shrink, "compression", COMPRESS_TOKENS, then)


def _compress(model: Any, batches: Any, **options: Any) -> "CompressionReport":
    """The size before is that of the checkpoint, even if loading widened its weights."""
    from headwise.checkpoints.loading import narrowest_dtype
    from headwise.compression.compress import compress
    from headwise.compression.deployment import stored_bytes

    stored = stored_bytes(model, narrowest_dtype(model))
    report = compress(model, batches, **options)
    return replace(report, disk_bytes=report.disk_bytes._replace(before=stored))
