"""A heat map of heads' scores."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

import numpy as np

from headwise.models.names import Head
from headwise.support.extras import require
from headwise.viewer.fonts import Fonts
from headwise.viewer.paper import new_figure
from headwise.viewer.scores import Scores, read_scores

if TYPE_CHECKING:
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize
    from matplotlib.figure import Figure

_INCHES_A_HEAD = 0.28


def score_scale(scores: Scores) -> "ScalarMappable":
    """Blue for positive scores and red for negative ones, as on the page."""
    matplotlib = require("matplotlib", "matplotlib")
    colours = matplotlib.colormaps["RdBu" if scores.is_signed else "Blues"].with_extremes(bad="0.75")
    return matplotlib.cm.ScalarMappable(
        matplotlib.colors.Normalize(-scores.reach * scores.is_signed, scores.reach), colours
    )


def score_map(scores: Mapping[Head, float] | Mapping[str, float], *, label: str = "importance") -> "Figure":
    """A layer-by-head heat map, one panel a stack. Heads with no score, such as removed ones, are grey."""
    read = read_scores(scores, label)
    values, scale = read.values, score_scale(read)
    stacks = list(dict.fromkeys(head.stack for head in values))
    layers = 1 + max(head.layer for head in values)
    width = 1 + max(head.index for head in values)
    grids = np.full((len(stacks), layers, width), np.nan)
    for head, score in values.items():
        grids[stacks.index(head.stack), head.layer, head.index] = score

    figure = new_figure(len(stacks) * (width * _INCHES_A_HEAD + 0.7) + 1.3, max(layers * _INCHES_A_HEAD, 1.2) + 1.0)
    panels = figure.subplots(1, len(stacks), squeeze=False)[0]
    fonts = Fonts([label, *stacks])
    for panel, stack, grid in zip(panels, stacks, grids, strict=True):
        image = panel.imshow(grid, cmap=scale.cmap, norm=cast("Normalize", scale.norm), interpolation="none")
        panel.set(xticks=range(width), yticks=range(layers), xlabel="head", ylabel="layer")
        panel.set_title(fonts.spell(stack), fontsize=10, **fonts.style)
        panel.tick_params(length=0, labelsize=8)
        panel.spines[:].set_visible(False)
    figure.colorbar(image, ax=panels, shrink=0.8).set_label(fonts.spell(label), **fonts.style)
    return figure
