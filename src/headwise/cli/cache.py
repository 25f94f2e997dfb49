"""The last step of `headwise compress --cache-keep`."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from headwise.cli.scoring import tell
from headwise.compression.options import EVAL_LENGTH, EVAL_TEXTS

if TYPE_CHECKING:
    from headwise.compression.caches.report import CacheReport
    from headwise.data.examples import Examples


def cache_step(
    keep: float, window: int, model: Any, tokenizer: Any, examples: "Examples", evaluation: "Examples | None" = None
) -> Callable[[], "CacheReport"]:
    """Checks the model and reads long texts now, so that no mistake shows only after the model is compressed."""
    from headwise.compression.caches.choice import language_model_in
    from headwise.compression.caches.prune_cache import prune_cache, text_length
    from headwise.data.for_task import task_batches

    length = text_length(language_model_in(model), window, None) if keep < 1 else EVAL_LENGTH
    tokens = (EVAL_TEXTS + 5) * length  # the others are for the ranking
    read = partial(task_batches, model, tokenizer, limit=tokens, tokens=tokens, max_length=length)
    batches, eval_batches = read(examples).batches, None if evaluation is None else read(evaluation).batches
    if eval_batches and sum(int(batch["attention_mask"].sum()) for batch in eval_batches) < 3 * length:
        tell([f"--eval has under {3 * length:,} tokens, which are too few to judge the cache on"])
        eval_batches = None
    return partial(
        prune_cache, model, batches, keep=keep, window=window, tokenizer=tokenizer, eval_batches=eval_batches
    )
