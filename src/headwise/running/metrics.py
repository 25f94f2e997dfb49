"""What a user may give as a metric. This file imports no torch, so commands check a name at once."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

Metric = str | Callable[["nn.Module"], float]

# As typed, and as reported.
NAMES = {
    "accuracy": "accuracy",
    "macro-f1": "macro F1",
    "entity-f1": "entity F1",
    "exact-match": "exact match",
    "f1": "F1",
    "recall@K": "recall at K",
    "mrr": "MRR",
    "spearman": "Spearman",
    "wer": "word error rate",
    "chrf": "chrF",
    "perplexity": "perplexity",
    "agreement": "agreement",
    "cosine": "cosine similarity",
    "variance-explained": "variance explained",
}
ERROR_RATES = ("word error rate",)  # in points, where lower is better


def check_metric(metric: Metric | None) -> None:
    if isinstance(metric, str):
        measure_named(metric)
    elif metric is not None and not callable(metric):
        raise TypeError(f"metric must be a name or a function metric(model) -> float; got {type(metric).__name__}")


def measure_named(name: str) -> str:
    """The name as reports spell it. Letter case and punctuation do not matter."""
    if found := re.fullmatch(r"recall[\W_]*(?:at[\W_]*)?([1-9][0-9]{0,5})", name.strip().casefold()):
        return f"recall at {found[1]}"
    for typed, reported in NAMES.items():
        if _letters(name) in (_letters(typed), _letters(reported)) and typed != "recall@K":
            return reported
    raise ValueError(f"there is no metric {name!r}: use one of {', '.join(NAMES)}, where K is a number such as 1")


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
