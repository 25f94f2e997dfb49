"""A heat map of heads' scores."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from headwise.models.names import Head, parse_head
from headwise.support.extras import require
from headwise.viewer.paper import new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_INCHES_A_HEAD = 0.28


def score_map(scores: Mapping[Head, float] | Mapping[str, float], *, label: str = "importance") -> "Figure":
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
    return figure
