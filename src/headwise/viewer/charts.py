"""Charts of heads' scores, and of what pruning costs."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from headwise.extras import require
from headwise.models.names import parse_head
from headwise.viewer.paper import new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_INCHES_A_HEAD = 0.28


def score_map(scores: Mapping[Any, float], *, label: str = "importance", title: str | None = None) -> "Figure":
    """A layer-by-head heat map, one panel a stack. Heads with no score, such as removed ones, are grey."""
    if not scores:
        raise ValueError("there are no scores to draw")
    values = {parse_head(head): float(score) for head, score in scores.items()}
    stacks = list(dict.fromkeys(head.stack for head in values))
    layers = 1 + max(head.layer for head in values)
    width = 1 + max(head.index for head in values)
    grids = np.full((len(stacks), layers, width), np.nan)
    for head, score in values.items():
        grids[stacks.index(head.stack), head.layer, head.index] = score

    finite = grids[np.isfinite(grids)]
    reach = float(np.abs(finite).max(initial=0.0)) or 1.0
    signed = bool((finite < 0).any())
    colours = require("matplotlib", "matplotlib").colormaps["RdBu" if signed else "Blues"].with_extremes(bad="0.75")

    figure = new_figure(len(stacks) * (width * _INCHES_A_HEAD + 0.7) + 1.3, max(layers * _INCHES_A_HEAD, 1.2) + 1.0)
    panels = figure.subplots(1, len(stacks), squeeze=False)[0]
    for panel, stack, grid in zip(panels, stacks, grids, strict=True):
        image = panel.imshow(grid, cmap=colours, vmin=-reach if signed else 0, vmax=reach, interpolation="none")
        panel.set(xticks=range(width), yticks=range(layers), xlabel="head", ylabel="layer")
        panel.set_title(stack, fontsize=10, parse_math=False)
        panel.tick_params(length=0, labelsize=8)
        panel.spines[:].set_visible(False)
    figure.colorbar(image, ax=panels, shrink=0.8).set_label(label, parse_math=False)
    if title:
        figure.suptitle(title, fontsize=11, parse_math=False, wrap=True)
    return figure


def quality_curves(
    curves: Mapping[str, Sequence[tuple[float, float]]],
    *,
    quality: str = "accuracy",
    kept: str = "heads kept",
    title: str | None = None,
) -> "Figure":
    """One line for each named list of (heads kept, quality) points. Pruning runs from left to right."""
    if not any(len(points) for points in curves.values()):
        raise ValueError("there are no points to draw")
    figure = new_figure(5.5, 3.6)
    panel = figure.subplots()
    for number, (name, points) in enumerate(curves.items()):
        x, y = np.array(sorted(points), dtype=float).reshape(-1, 2).T
        # Markers differ too, so that the curves stay apart in black and white.
        panel.plot(x, y, marker="osD^vPX"[number % 7], markersize=4, linewidth=1.5, label=name)
    panel.invert_xaxis()
    panel.set_xlabel(kept, parse_math=False)
    panel.set_ylabel(quality, parse_math=False)
    panel.grid(color="0.9")
    panel.spines[["top", "right"]].set_visible(False)
    for entry in panel.legend(panel.lines, list(curves), frameon=False).get_texts():
        entry.set_parse_math(False)
    if title:
        panel.set_title(title, fontsize=11, parse_math=False, wrap=True)
    return figure
