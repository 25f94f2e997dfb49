"""What compression did, and what it cost."""

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from headwise.compression.report import Change, count_row, figure_row, number_cells, table
from headwise.running.figures import Figure
from headwise.support.extras import require

if TYPE_CHECKING:
    import matplotlib.figure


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


@dataclass(frozen=True)
class Compression:
    weights: Change[int]  # in the attention and feed-forward matrices
    heads: Change[int]
    parameters: Change[int]
    disk_bytes: Change[int]  # of the tensors in a checkpoint
    sublayers: list[Sublayer]
    precision: str
    in_float32: list[str]  # the weights that int8 harmed too much
    seconds: Change[float]  # a forward pass: of the stock model, and of the result
    timed_shape: tuple[int, ...]
    gains: dict[str, float]  # from the "engine", "int8" and "removal". Their product is the speed-up.
    figures: tuple[Figure, ...]  # `measure` with its count and interval, then the task's usual measures
    judged_on: str
    calibration_examples: int
    distilled: bool
    curve_measure: str
    curve_start: float  # the original's held-out quality
    curve: list[Point]
    notes: list[str]

    @property
    def speedup(self) -> float:
        return self.seconds.before / self.seconds.after

    @property
    def measure(self) -> str:
        return self.figures[0].measure

    @property
    def quality(self) -> Change[float]:
        return Change(self.figures[0].before, self.figures[0].after)

    @property
    def drop(self) -> float:
        """In the units of `max_drop`."""
        return self.figures[0].drop

    def to_dict(self) -> dict[str, Any]:
        """Plain values, for JSON."""
        names = [*(field.name for field in fields(self)), "speedup", "measure", "quality", "drop"]
        return {name: _plain(getattr(self, name)) for name in names}

    def plot(self) -> "matplotlib.figure.Figure":
        """Quality against speed, for each size that was tried. A point's label is its `keep`."""
        figure = require("matplotlib.figure", "matplotlib").Figure(figsize=(5.5, 3.6), layout="constrained")
        panel = figure.subplots()
        keeps, speedups, qualities = zip(*self.curve, strict=True)
        panel.plot([1], [self.curve_start], "s", color="0.4", label="stock")
        panel.plot(speedups, qualities, marker="o", markersize=4, label=f"{self.precision}, by the share kept")
        for keep, *place in zip(keeps, speedups, qualities, strict=True):
            panel.annotate(f"{keep:.2f}", place, xytext=(4, 5), textcoords="offset points", fontsize=8)
        chosen = min(self.curve, key=lambda point: abs(point.speedup - self.speedup))
        panel.plot(*chosen[1:], "o", markersize=11, fillstyle="none", label="this model")
        scale = "log" if self.curve_measure == "perplexity" else "linear"
        panel.set(xlabel="speed over stock", ylabel=f"held-out {self.curve_measure}", yscale=scale)
        panel.margins(0.08)
        panel.grid(color="0.9")
        panel.legend(frameon=False)
        return figure

    def __str__(self) -> str:
        gains = " x ".join(f"{gain:.2f} {name}" for name, gain in self.gains.items() if name != "int8" or gain != 1)
        shape = " x ".join(map(str, self.timed_shape))
        rows = [
            count_row("weights in the layers", self.weights),
            count_row("heads", self.heads),
            count_row("parameters", self.parameters),
            ("MB on disk", *number_cells(self.disk_bytes, 1e-6), f"in {self.precision}"),
            (f"ms a pass of {shape}", *number_cells(self.seconds, 1000), f"{self.speedup:.2f} times stock = {gains}"),
            *(figure_row(figure, self.judged_on) for figure in self.figures),
        ]
        left: dict[str, list[str]] = {}
        for sublayer in self.sublayers:
            name = f"{sublayer.layer.rpartition('.')[0]} {sublayer.kind}".strip()
            left.setdefault(name, []).append(str(sublayer.after))
        layers = [f"{name} left in each layer: {' '.join(counts)}" for name, counts in left.items()]
        return "\n".join([*table(rows), *layers, *self.notes])


def _plain(value: object) -> object:
    if isinstance(value, Figure):
        return value.to_dict()
    if isinstance(value, Change | Sublayer | Point):
        return value._asdict()
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value
