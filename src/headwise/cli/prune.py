"""headwise prune"""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from headwise.cli.shrinking import Job, MaxDrop, target, with_job_flags
from headwise.compression.options import DEFAULT_TOKENS, Options, check_target

if TYPE_CHECKING:
    from headwise.compression.report import PruningReport


@with_job_flags
def prune(
    job: Job,
    keep: Annotated[float | None, target("Keep this share of the heads, such as 0.5.", "SHARE")] = None,
    max_drop: MaxDrop = None,
    speedup: Annotated[float | None, target("Run this many times as fast here, such as 1.2.", "RATIO")] = None,
    repair: Annotated[bool, typer.Option(help="Refit the output projections.")] = True,
) -> None:
    """Remove the heads that a model needs least, repair the rest, and save the smaller model.

    To shrink a language model's KV cache, use `compress --cache-keep` instead.
    """
    check_target(keep, max_drop, speedup, heads_only=True, as_flags=True)
    job.run(partial(_prune, keep=keep, max_drop=max_drop, speedup=speedup, repair=repair), "pruning", DEFAULT_TOKENS)


def _prune(model: Any, batches: Any, **options: Any) -> "PruningReport":
    """The weights are saved as narrow as they were stored, so they are judged that way too."""
    from headwise.acceleration.storage import quantized_weights
    from headwise.checkpoints.loading import narrowest_dtype
    from headwise.compression.prune import prune_with

    stored = None if quantized_weights(model) else narrowest_dtype(model)  # converting would round it a second time
    report = prune_with(model, batches, Options(heads_only=True, saved_dtype=stored, **options))
    model.to(dtype=stored)
    return report
