"""One measure of a changed model, beside the original's on the same examples."""

import math
from dataclasses import asdict, dataclass
from typing import Literal

from headwise.running.metrics import ERROR_RATES


@dataclass(frozen=True)
class Figure:
    """A function of the user's gives only a number, so its last three fields are None."""

    measure: str
    before: float
    after: float
    drop: float  # in points, in percent of perplexity, or in a function's own units
    interval: tuple[float, float] | None = None  # of the drop: paired, 95%. One example gives none.
    examples: int | None = None
    against: Literal["labels", "original"] | None = None

    @property
    def change(self) -> str:
        """Signed as the measure moved, so a loss of accuracy is negative and one of perplexity or errors positive."""
        if self.examples is None:
            return f"{-self.drop + 0:+.4g}"
        sign, digits, unit = (1, 1, "%") if self.measure == "perplexity" else (-1, 2, " points")
        sign = 1 if self.measure in ERROR_RATES else sign
        drop, *ends = (round(sign * value, digits) + 0 for value in (self.drop, *(self.interval or ())))
        spread = f"95% interval {min(ends):+.{digits}f} to {max(ends):+.{digits}f}" if ends else "no interval"
        return f"{drop:+.{digits}f}{unit} ({spread})"

    def caution(self, budget: float) -> str | None:
        """For the user, if the examples cannot tell a drop of `budget` from none."""
        margin = math.inf if self.interval is None else self.interval[1] - self.drop
        if self.examples is None or not 0 < budget < margin:
            return None
        counted = "1 example is" if self.examples == 1 else f"{self.examples:,} examples are"
        known = "" if self.interval is None else f", which they fix only to within {margin:.2g}"
        return f"{counted} too few to vouch for a drop of {budget:g} in {self.measure}{known}: measure on more."

    def to_dict(self) -> dict[str, object]:
        """Plain values, for JSON."""
        return {**asdict(self), "interval": self.interval and list(self.interval)}
