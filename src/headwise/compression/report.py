"""What pruning did, and what it cost."""

from dataclasses import dataclass, fields
from typing import Any, Generic, NamedTuple, TypeVar

from headwise.models.names import Head
from headwise.running.figures import Figure
from headwise.support.extras import require

Number = TypeVar("Number", int, float)
Row = tuple[str, str, str, str]


class Change(NamedTuple, Generic[Number]):
    before: Number
    after: Number


@dataclass(frozen=True)
class Report:
    removed: list[Head]  # in the order chosen
    heads: Change[int]
    parameters: Change[int]
    kv_cache_bytes: Change[int] | None  # a token
    seconds: Change[float]  # a forward pass
    timed_shape: tuple[int, ...]
    measure: str
    quality: Change[float]
    drop: float  # in the units of max_drop
    judged_on: str
    calibration_examples: int
    repaired: bool
    curve_measure: str
    curves: dict[str, list[tuple[int, float]]]  # quality on held-out examples, against heads kept
    notes: list[str]
    figures: tuple[Figure, ...] = ()  # `measure` with its count and interval, then the task's usual measures

    @property
    def speedup(self) -> float:
        return self.seconds.before / self.seconds.after

    def to_dict(self) -> dict[str, Any]:
        """Plain values, for JSON."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        plain = {name: value._asdict() if isinstance(value, Change) else value for name, value in values.items()}
        plain["figures"] = [figure.to_dict() for figure in self.figures]
        return {**plain, "removed": [head.name for head in self.removed], "speedup": self.speedup}

    def plot(self) -> Any:
        """A Matplotlib figure of quality against heads kept, beside random pruning."""
        if not self.curves:
            raise ValueError("this report has no curves: prune with curves=True")
        figure = require("matplotlib.figure", "matplotlib").Figure(figsize=(5.5, 3.6), layout="constrained")
        panel = figure.subplots()
        for (name, points), marker in zip(self.curves.items(), "os", strict=True):
            panel.plot(*zip(*points, strict=True), marker=marker, markersize=4, label=name)
        scale = "log" if self.curve_measure == "perplexity" else "linear"
        panel.set(xlabel="heads kept", ylabel=f"held-out {self.curve_measure}", yscale=scale)
        panel.invert_xaxis()
        panel.locator_params(axis="x", integer=True)
        panel.grid(color="0.9")
        panel.legend(frameon=False)
        return figure

    def __str__(self) -> str:
        shape = " x ".join(map(str, self.timed_shape))
        rows = [count_row("heads", self.heads), count_row("parameters", self.parameters)]
        if self.kv_cache_bytes:
            rows.append(count_row("KV cache, bytes a token", self.kv_cache_bytes))
        rows.append((f"ms a pass of {shape}", *number_cells(self.seconds, 1000), f"{self.speedup:.2f} times the speed"))
        rows += (figure_row(figure, self.judged_on) for figure in self.figures)
        if not self.figures:  # version 0.1.0 made it
            change = f"{self.drop:+.1f}%" if self.measure == "perplexity" else f"{-self.drop + 0:+.2f} points"
            rows.append((self.measure, *number_cells(self.quality), f"{change}, on {self.judged_on}"))
        return "\n".join([*table(rows), *self.notes])


def table(rows: list[Row]) -> list[str]:
    rows = [("", "before", "after", ""), *rows]
    name, before, after = (max(len(row[column]) for row in rows) for column in range(3))
    return [f"{row[0]:<{name}}  {row[1]:>{before}}  {row[2]:>{after}}  {row[3]}".rstrip() for row in rows]


def figure_row(figure: Figure, judged_on: str) -> Row:
    where = "" if figure.examples is None else f", on {figure.examples:,} {judged_on.partition(' ')[2]}"
    against = ", against the original's answers" if figure.against == "original" else ""
    return figure.measure, *number_cells(Change(figure.before, figure.after)), figure.change + where + against


def count_row(name: str, change: Change[int]) -> Row:
    return name, f"{change.before:,}", f"{change.after:,}", f"{change.after / max(change.before, 1) - 1:+.0%}"


def number_cells(change: Change[float] | Change[int], scale: float = 1) -> tuple[str, str]:
    return f"{change.before * scale:,.2f}", f"{change.after * scale:,.2f}"
