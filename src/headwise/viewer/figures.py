"""Attention maps as a Matplotlib figure."""

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from headwise.models.names import Head
from headwise.support.extras import require
from headwise.viewer.axes import Axis, Query
from headwise.viewer.charts import score_scale
from headwise.viewer.fonts import Fonts
from headwise.viewer.paper import new_figure
from headwise.viewer.scene import MEAN, Map, Scene

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize
    from matplotlib.figure import Figure

_MOST_LARGE = 6
_MOST_LABELLED = 64  # tokens on an axis
_LONGEST_LABEL = 24
_TILE = 0.55  # inches
_DOTS = 150  # per inch: a map with more weights than that is downsampled
_ACROSS = 1.1  # the distance between tiles, in tile widths
_LINE = 0.22  # of a tile's height: a line of text under it


def draw_figure(
    scene: Scene, maps: list[Map], removed: Sequence[Head], query: Query, *, is_ranked: bool, is_whole: bool
) -> "Figure":
    matplotlib = require("matplotlib", "matplotlib")
    require("matplotlib.figure", "matplotlib")
    # One scale for all heads. As on the page, the square root keeps small weights visible.
    peak = max(float(np.nanmax(np.abs(shown.weights()), initial=0)) for shown in maps) or 1.0
    colours = matplotlib.colormaps["RdBu" if scene.is_signed else "Blues"].with_extremes(bad="#e628a0")
    if scene.is_signed:
        norm = matplotlib.colors.FuncNorm((partial(_signed_power, 0.5), partial(_signed_power, 2)), -peak, peak)
    else:
        norm = matplotlib.colors.PowerNorm(0.5, 0, peak)
    scale = matplotlib.cm.ScalarMappable(norm, colours)
    if query != 0 and not any(shown.keys.picture for shown in maps):
        raise ValueError("query chooses where an image is seen from, and this view has none: see View.weights")
    if len(maps) <= _MOST_LARGE and not (removed and is_whole):
        figure = _large(scene, maps, scale, query)
    else:
        figure = _tiled(scene, maps, removed, scale, query, is_ranked)
    name = "change in attention weight" if scene.is_signed else "attention weight"
    bars = {} if all(shown.keys.picture for shown in maps) else {name: scale}
    if scene.scores is not None and any(scene.score_of(shown) is not None for shown in maps):
        bars[scene.scores.label] = score_scale(scene.scores)
    panels = list(figure.axes)
    figure.set_figwidth(figure.get_figwidth() + 0.7 * (len(bars) > 1))
    for label, each in bars.items():
        bar = figure.colorbar(each, ax=panels, shrink=min(0.6, 2.2 / figure.get_figheight()), aspect=24, pad=0.02)
        fonts = Fonts([label])
        bar.set_label(fonts.spell(label), fontsize=8, **fonts.style)
        bar.ax.tick_params(labelsize=7, length=2)
        bar.outline.set_visible(False)
    return figure


def _signed_power(power: float, values: np.ndarray) -> np.ndarray:
    return np.sign(values) * np.abs(values) ** power


def _large(scene: Scene, maps: list[Map], scale: "ScalarMappable", query: Query) -> "Figure":
    columns = 2 if len(maps) == 4 else min(len(maps), 3)
    rows = math.ceil(len(maps) / columns)
    axes = [axis for shown in maps for axis in (shown.queries, shown.keys) if _is_labelled(axis)]
    side = max([2.6, *(0.125 * len(axis.labels) for axis in axes)])
    figure = new_figure(columns * (side + 0.9) + 0.7, rows * (side + 1.1))
    titles = [_title(scene, shown) for shown in maps]
    fonts = Fonts([*titles, *(label for axis in axes for label in axis.labels)])
    for number, (shown, title) in enumerate(zip(maps, titles, strict=True), start=1):
        panel = figure.add_subplot(rows, columns, number)
        panel.set_title(fonts.spell(title), fontsize=10, **fonts.style, **_badge(scene, shown))
        height, width = shown.steps.shape
        if picture := shown.keys.picture:
            _draw(panel, shown, scale, (0, picture.columns, picture.rows, 0), side, query)
            panel.set_axis_off()
            seen = f"from {shown.queries.labels[shown.queries.position(query)]}"
            caption = ", ".join(filter(None, [fonts.spell(seen), _off_image(shown, query)]))
            panel.text(0.5, -0.03, caption, transform=panel.transAxes, ha="center", va="top", fontsize=8, **fonts.style)
            continue
        _draw(panel, shown, scale, (-0.5, width - 0.5, height - 0.5, -0.5), side, query)
        panel.set_aspect("equal" if 0.25 <= height / width <= 4 else "auto")
        for ticks, axis, name in ((panel.xaxis, shown.keys, "key"), (panel.yaxis, shown.queries, "query")):
            ticks.set_label_text(name + " → the token that it predicts" * axis.predicts, fontsize=8, color="0.35")
            if _is_labelled(axis):
                labels = [fonts.spell(_shortened(label)) for label in axis.labels]
                ticks.set_ticks(range(len(labels)), labels, rotation=90 * (name == "key"), **fonts.style)
            if axis.second:
                (panel.axvline if name == "key" else panel.axhline)(axis.second - 0.5, color="#d9480f", linewidth=0.6)
        panel.tick_params(length=0, labelsize=7.5)
        panel.spines[:].set(color="0.8", linewidth=0.6)
    return figure


def _tiled(
    scene: Scene, maps: list[Map], removed: Sequence[Head], scale: "ScalarMappable", query: Query, is_ranked: bool
) -> "Figure":
    """One panel a stack holds all its tiles: a panel a head would take many times as long."""
    tiles: dict[Head, Map | None] = {shown.head: shown for shown in maps} | dict.fromkeys(removed)
    indices = sorted({head.index for head in tiles})
    if is_ranked:
        indices = list(range(max(len(indices), math.isqrt(len(tiles)))))
    places = {
        head: ("", *divmod(rank, len(indices))) if is_ranked else (head.stack, head.layer, head.index)
        for rank, head in enumerate(tiles)
    }
    stacks = {stack: sorted({p[1] for p in places.values() if p[0] == stack}) for stack, _, _ in places.values()}
    captions = {shown.head: _captions(scene, shown, query, is_ranked) for shown in maps}
    down = 1.1 + _LINE * max(1, *map(len, captions.values()))
    height = sum(len(rows) * down * _TILE + 0.65 for rows in stacks.values())
    figure = new_figure(len(indices) * _ACROSS * _TILE + 1.3, height)
    panels = figure.subplots(len(stacks), squeeze=False, height_ratios=list(map(len, stacks.values())))[:, 0]
    fonts = Fonts([*stacks, *(line for lines in captions.values() for line in lines)])
    for panel, (stack, rows) in zip(panels, stacks.items(), strict=True):
        for head, shown in tiles.items():
            if places[head][0] != stack:
                continue
            left, top = _ACROSS * indices.index(places[head][2]), down * rows.index(places[head][1])
            if shown is None:
                corners = [left, left + 1, left + 1, left], [top, top, top + 1, top + 1]
                panel.fill(*corners, facecolor="0.93", edgecolor="0.55", linestyle="--", linewidth=0.6)
                panel.text(left + 0.5, top + 0.5, "removed", ha="center", va="center", fontsize=6, color="0.25")
                continue
            _draw(panel, shown, scale, (left, left + 1, top + 1, top), _TILE, query)
            if head in scene.whole_cache:  # a decoder's map is blank in this corner
                panel.text(left + 0.95, top + 0.05, "whole\ncache", ha="right", va="top", fontsize=5, color="#d9480f")
            for number, line in enumerate(captions[head]):
                style = {"color": "0.25", **fonts.style, **({} if number else _badge(scene, shown))}
                panel.text(
                    left + 0.5,
                    top + 1.06 + _LINE * number,
                    fonts.spell(line),
                    ha="center",
                    va="top",
                    fontsize=6,
                    **style,
                )
        panel.set(xlim=(-0.02, _ACROSS * len(indices)), ylim=(down * len(rows), -0.02), xticks=[], yticks=[])
        panel.spines[:].set_visible(False)
        if not is_ranked:
            panel.set_xticks(
                _ACROSS * np.arange(len(indices)) + 0.5, ["mean" if n == MEAN else str(n) for n in indices]
            )
            panel.set_yticks(down * np.arange(len(rows)) + 0.5, map(str, rows))
            panel.xaxis.set(ticks_position="top", label_position="top")
            panel.set_xlabel("head", fontsize=9)
            panel.set_ylabel(fonts.spell(f"{stack} layer".strip()), fontsize=9, **fonts.style)
            panel.tick_params(length=0, labelsize=8)
    return figure


def _title(scene: Scene, shown: Map) -> str:
    if shown.head.index == MEAN:
        return f"Layer {str(shown.head).rpartition('.')[0]}: mean of its heads"
    score = scene.score_of(shown)
    facts = [f"{scene.scores.label} {score:.3g}"] if scene.scores and score is not None else []
    facts += ["whole cache"] * (shown.head in scene.whole_cache)
    return ", ".join([f"Head {shown.head}", *facts, *_labels(scene, shown)[:2]]).replace(", ", ": ", 1)


def _captions(scene: Scene, shown: Map, query: Query, is_named: bool) -> list[str]:
    """The lines under a tile. A score comes first."""
    score = scene.score_of(shown)
    lines = [None if score is None else f"{score:.3g}", is_named and str(shown.head), *_labels(scene, shown)[:1]]
    return [_shortened(line) for line in [*lines, _off_image(shown, query)] if line]


def _badge(scene: Scene, shown: Map) -> dict[str, Any]:
    """How to write text on the colour of a head's score."""
    if scene.scores is None or (score := scene.score_of(shown)) is None:
        return {}
    colour = score_scale(scene.scores).to_rgba(np.array(score))
    ink = "white" if abs(score) > 0.55 * scene.scores.reach else "black"
    return {"color": ink, "bbox": {"facecolor": colour, "edgecolor": "none", "pad": 1.2}}


def _off_image(shown: Map, query: Query) -> str:
    """The weight on the class token and its like, which the picture cannot show."""
    if not (shown.keys.picture and (first := shown.keys.picture.first)):
        return ""
    weight = shown.weights()[shown.queries.position(query), :first].sum()
    return f"{weight:.0%} on CLS" + " etc." * (first > 1)


def _draw(
    panel: "Axes",
    shown: Map,
    scale: "ScalarMappable",
    extent: tuple[float, float, float, float],
    inches: float,
    query: Query,
) -> None:
    weights = shown.weights()
    if picture := shown.keys.picture:
        # As on the page: what the query does not look at goes dark.
        position = shown.queries.position(query)
        patches = np.nan_to_num(weights[position, picture.first :]).reshape(picture.rows, picture.columns)
        veil = np.zeros((*patches.shape, 4))
        shades = np.sqrt(np.abs(patches) / (np.abs(patches).max() or 1))
        veil[..., 3] = 0.92 * (1 - shades)
        if scale.norm.vmin:  # a signed scale: what changed is tinted too
            veil[..., :3] = scale.cmap(0.5 + 0.4 * np.sign(patches))[..., :3] * shades[..., None]
            veil[..., 3] += 0.5 * shades
        panel.imshow(picture.pixels, extent=extent)
        panel.imshow(veil, extent=extent, interpolation="none")
        if shown.queries is shown.keys and position >= picture.first:
            row, column = divmod(position - picture.first, picture.columns)
            across = np.interp(column + np.array([0, 1, 1, 0]), (0, picture.columns), extent[:2])
            down = np.interp(row + np.array([0, 0, 1, 1]), (0, picture.rows), (extent[3], extent[2]))
            panel.fill(across, down, fill=False, edgecolor="#ff8a3d", linewidth=1)
        return
    # Downsample by the largest in size, so that a line one weight wide stays visible.
    for axis, length in enumerate(weights.shape):
        starts = np.arange(0, length, math.ceil(length / (_DOTS * inches)))
        low, high = (extreme.reduceat(weights, starts, axis=axis) for extreme in (np.minimum, np.maximum))
        weights = np.where(-low > high, low, high)
    panel.imshow(weights, extent=extent, cmap=scale.cmap, norm=cast("Normalize", scale.norm), interpolation="none")


def _labels(scene: Scene, shown: Map) -> list[str]:
    return [name for name, role in scene.roles_of(shown).items() if role.held]


def _is_labelled(axis: Axis) -> bool:
    return len(axis.labels) <= _MOST_LABELLED and axis.picture is None


def _shortened(label: str) -> str:
    return label if len(label) <= _LONGEST_LABEL else label[: _LONGEST_LABEL - 1] + "…"
