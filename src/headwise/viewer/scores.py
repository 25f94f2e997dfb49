"""A number for each head, which colours and sorts a view's grid."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from headwise.models.names import Head, parse_head


@dataclass(frozen=True)
class Scores:
    values: dict[Head, float]
    label: str

    @property
    def reach(self) -> float:
        """The end of the colour scale, on both sides if it is signed."""
        return max(map(abs, self.values.values())) or 1.0

    @property
    def is_signed(self) -> bool:
        return min(self.values.values()) < 0


def read_scores(given: Any, label: str, shown: Collection[Head] | None = None) -> Scores:
    """From a mapping, or from what `attribute_logits` returns. Scores of heads that are not `shown` are left out."""
    given = getattr(given, "heads", given)
    if not isinstance(given, Mapping):
        raise TypeError(f"scores must map heads to numbers, as score_heads and trace_heads do; got {given!r:.60}")
    values = {}
    for name, score in given.items():
        try:
            values[parse_head(name)] = value = math.nan if isinstance(score, str) else float(score)
        except (TypeError, RuntimeError):
            raise TypeError(f"the score of head {name} must be one number; got {score!r:.60}") from None
        if not math.isfinite(value):
            raise ValueError(f"the score of head {name} must be a finite number; got {score!r:.60}")
    kept = {head: value for head, value in values.items() if shown is None or head in shown}
    if not kept:
        examples = f": they are for {next(iter(values))} and so on, which this view lacks" if values else ""
        raise ValueError(f"there are no scores to draw{examples}")
    return Scores(kept, label)
