"""What `prune` and `compress` did, and what it cost."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeVar

from headwise.models.names import Head
from headwise.running.figures import Figure
from headwise.support.extras import require
from headwise.support.terminal import aligned, printable

if TYPE_CHECKING:
    import matplotlib.figure

Number = TypeVar("Number", int, float)
Row = tuple[str, str, str, str]


class Change(NamedTuple, Generic[Number]):
    before: Number
    after: Number


class Sublayer(NamedTuple):
    layer: str  # as the model had it, such as "5" or "cross.5"
    kind: Literal["heads", "units"]
    before: int
    after: int


class Point(NamedTuple):
    """One size that was tried."""

    keep: float
    speedup: float
    quality: float  # on held-out examples


@dataclass(frozen=True, kw_only=True)
class Report:
    """The earliest pickles have no `figures`. They hold the three cached properties as plain attributes."""

    heads: Change[int]
    parameters: Change[int]
    seconds: Change[float]  # a forward pass
    timed_shape: tuple[int, ...]
    figures: tuple[Figure, ...] = ()  # `measure` with its count and interval, then the task's usual measures
    judged_on: str
    calibration_examples: int
    curve_measure: str
    notes: list[str]

    @property
    def speedup(self) -> float:
        return self.seconds.before / self.seconds.after

    @cached_property
    def measure(self) -> str:
        return self.figures[0].measure

    @cached_property
    def quality(self) -> Change[float]:
        return Change(self.figures[0].before, self.figures[0].after)

    @cached_property
    def drop(self) -> float:
        """In the units of `max_drop`."""
        return self.figures[0].drop

    def to_dict(self) -> dict[str, Any]:
        """Plain values, for JSON."""
        names = [*(field.name for field in fields(self)), "speedup", "measure", "quality", "drop"]
        return {name: plain(getattr(self, name)) for name in names}

    def _panel(self, across: str) -> Any:
        """Empty Matplotlib axes for held-out quality."""
        panel = require("matplotlib.figure", "matplotlib").Figure(figsize=(5.5, 3.6), layout="constrained").subplots()
        scale = "log" if self.curve_measure == "perplexity" else "linear"
        panel.set(xlabel=across, ylabel=f"held-out {self.curve_measure}", yscale=scale)
        panel.grid(color="0.9")
        return panel

    def _text(self, sizes: list[Row], speed: str, *more: str) -> str:
        timing = f"ms a pass of {' x '.join(map(str, self.timed_shape))}", *cells(self.seconds, 1000), speed
        rows = [("", "before", "after", ""), *sizes, timing]
        kind = " ".join(self.judged_on.split()[-2:])
        for figure in self.figures or [Figure(self.measure, *self.quality, self.drop)]:
            where = "" if figure.examples is None else f", on {figure.examples:,} {kind}"
            against = ", against the original's answers" if figure.against == "original" else ""
            rows.append((figure.measure, *cells(Change(figure.before, figure.after)), figure.change + where + against))
        return "\n".join([aligned(rows, ["left", "right", "right", "left"]), *map(printable, [*more, *self.notes])])


@dataclass(frozen=True, kw_only=True)
class PruningReport(Report):
    removed: list[Head]  # in the order chosen
    kv_cache_bytes: Change[int] | None  # a token
    repaired: bool
    curves: dict[str, list[tuple[int, float]]]  # quality on held-out examples, against heads kept

    def plot(self) -> "matplotlib.figure.Figure":
        """Quality against heads kept, beside random pruning."""
        if not self.curves:
            raise ValueError("this report has no curves: prune with curves=True")
        panel = self._panel("heads kept")
        for (name, points), marker in zip(self.curves.items(), "os", strict=True):
            panel.plot(*zip(*points, strict=True), marker=marker, markersize=4, label=name)
        panel.invert_xaxis()
        panel.locator_params(axis="x", integer=True)
        panel.legend(frameon=False)
        return panel.figure

    def __str__(self) -> str:
        sizes = [count_row("heads", self.heads), count_row("parameters", self.parameters)]
        if self.kv_cache_bytes:
            sizes.append(count_row("KV cache, bytes a token", self.kv_cache_bytes))
        return self._text(sizes, f"{self.speedup:.2f} times the speed")


@dataclass(frozen=True, kw_only=True)
class CompressionReport(Report):
    weights: Change[int]  # in the layers' matrices, the unrecognised ones too
    disk_bytes: Change[int]  # of the tensors in a checkpoint
    sublayers: list[Sublayer]
    unrecognised: Sequence[str] = ()  # the layers' matrices that could not be cut. Older pickles lack this
    precision: str
    in_float32: list[str]  # the weights that int8 harmed too much
    in_int8: Sequence[str] = ()  # those that int4 harmed too much. Older pickles lack this
    gains: dict[str, float]  # from the "engine", "int8" or "int4", and "removal". Their product is the speed-up.
    distilled: bool
    curve_start: float  # the original's held-out quality
    curve: list[Point]

    def plot(self) -> "matplotlib.figure.Figure":
        """Quality against speed, for each size that was tried. A point's label is its `keep`."""
        panel = self._panel("speed over stock")
        keeps, speedups, qualities = zip(*self.curve, strict=True)
        panel.plot([1], [self.curve_start], "s", color="0.4", label="stock")
        panel.plot(speedups, qualities, marker="o", markersize=4, label=f"{self.precision}, by the share kept")
        for keep, *place in zip(keeps, speedups, qualities, strict=True):
            panel.annotate(f"{keep:.2f}", place, xytext=(4, 5), textcoords="offset points", fontsize=8)
        chosen = min(self.curve, key=lambda point: abs(point.speedup - self.speedup))
        panel.plot(*chosen[1:], "o", markersize=11, fillstyle="none", label="this model")
        panel.margins(0.08)
        panel.legend(frameon=False)
        return panel.figure

    def __str__(self) -> str:
        sizes = [
            count_row("weights in the layers", self.weights),
            count_row("heads", self.heads),
            count_row("parameters", self.parameters),
            ("MB on disk", *cells(self.disk_bytes, 1e-6), f"in {self.precision}"),
        ]
        gains = " x ".join(f"{gain:.2f} {name}" for name, gain in self.gains.items() if name != "int8" or gain != 1)
        left: dict[str, list[str]] = {}
        for sublayer in self.sublayers:
            name = f"{sublayer.layer.rpartition('.')[0]} {sublayer.kind}".strip()
            left.setdefault(name, []).append(str(sublayer.after))
        layers = [f"{name} left in each layer: {' '.join(counts)}" for name, counts in left.items()]
        return self._text(sizes, f"{self.speedup:.2f} times stock = {gains}", *layers)


def count_row(name: str, change: Change[int]) -> Row:
    return name, f"{change.before:,}", f"{change.after:,}", f"{change.after / max(change.before, 1) - 1:+.0%}"


def cells(change: Change[float] | Change[int], scale: float = 1) -> tuple[str, str]:
    return f"{change.before * scale:,.2f}", f"{change.after * scale:,.2f}"


def plain(value: object) -> object:
    if isinstance(value, Figure):
        return value.to_dict()
    if isinstance(value, Head):
        return value.name
    if hasattr(value, "_asdict"):
        return plain(value._asdict())
    if isinstance(value, dict):
        return {str(key): plain(each) for key, each in value.items()}
    return list(map(plain, value)) if isinstance(value, list | tuple) else value
