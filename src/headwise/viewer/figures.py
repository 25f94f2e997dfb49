"""Attention maps as a Matplotlib figure."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from headwise.support.extras import require
from headwise.viewer.axes import Axis
from headwise.viewer.paper import new_figure
from headwise.viewer.scene import Map, Scene

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize
    from matplotlib.figure import Figure
    from matplotlib.ft2font import FT2Font

_MOST_LARGE = 6
_MOST_LABELLED = 64  # tokens on an axis
_LONGEST_LABEL = 18
_TILE = 0.55  # inches
_DOTS = 150  # an inch, of a map that has more weights than that
_PITCH = (1.1, 1.32)  # of tiles across and down, which leaves room for a label under each


def draw_figure(scene: Scene, maps: list[Map]) -> "Figure":
    matplotlib = require("matplotlib", "matplotlib")
    require("matplotlib.figure", "matplotlib")
    # One scale for all heads. As on the page, the square root keeps small weights visible.
    peak = max(float(np.nanmax(shown.weights(), initial=0)) for shown in maps) or 1.0
    colours = matplotlib.colormaps["Blues"].with_extremes(bad="#e628a0")
    scale = matplotlib.cm.ScalarMappable(matplotlib.colors.PowerNorm(0.5, 0, peak), colours)
    figure = (_large if len(maps) <= _MOST_LARGE else _tiled)(scene, maps, scale)
    if not all(shown.keys.picture for shown in maps):
        height = figure.get_figheight()
        bar = figure.colorbar(scale, ax=figure.axes, shrink=min(0.6, 2.2 / height), aspect=24, pad=0.02)
        bar.set_label("attention weight", fontsize=8)
        bar.ax.tick_params(labelsize=7, length=2)
        bar.outline.set_visible(False)
    return figure


def _large(scene: Scene, maps: list[Map], scale: "ScalarMappable") -> "Figure":
    columns = 2 if len(maps) == 4 else min(len(maps), 3)
    rows = math.ceil(len(maps) / columns)
    axes = [axis for shown in maps for axis in (shown.queries, shown.keys) if _is_labelled(axis)]
    side = max([2.6, *(0.125 * len(axis.labels) for axis in axes)])
    figure = new_figure(columns * (side + 0.9) + 0.7, rows * (side + 1.1))
    titles = [", ".join([f"Head {shown.head}", *_labels(scene, shown)[:2]]).replace(", ", ": ", 1) for shown in maps]
    fonts = _Fonts([*titles, *(label for axis in axes for label in axis.labels)])
    for number, (shown, title) in enumerate(zip(maps, titles, strict=True), start=1):
        panel = figure.add_subplot(rows, columns, number)
        panel.set_title(fonts.spell(title), fontsize=10, **fonts.style)
        height, width = shown.steps.shape
        if picture := shown.keys.picture:
            _draw(panel, shown, scale, (0, picture.columns, picture.rows, 0), side)
            panel.set_axis_off()
            continue
        _draw(panel, shown, scale, (-0.5, width - 0.5, height - 0.5, -0.5), side)
        panel.set_aspect("equal" if 0.25 <= height / width <= 4 else "auto")
        for ticks, axis, name in ((panel.xaxis, shown.keys, "key"), (panel.yaxis, shown.queries, "query")):
            ticks.set_label_text(name, fontsize=8, color="0.35")
            if _is_labelled(axis):
                labels = [fonts.spell(_shortened(label)) for label in axis.labels]
                ticks.set_ticks(range(len(labels)), labels, rotation=90 * (name == "key"), **fonts.style)
            if axis.second:
                (panel.axvline if name == "key" else panel.axhline)(axis.second - 0.5, color="#d9480f", linewidth=0.6)
        panel.tick_params(length=0, labelsize=7.5)
        panel.spines[:].set(color="0.8", linewidth=0.6)
    return figure


def _tiled(scene: Scene, maps: list[Map], scale: "ScalarMappable") -> "Figure":
    """One panel a stack holds all its tiles: a panel a head would take many times as long."""
    stacks = [
        [shown for shown in maps if shown.head.stack == name] for name in dict.fromkeys(m.head.stack for m in maps)
    ]
    layers = [sorted({shown.head.layer for shown in stack}) for stack in stacks]
    indices = sorted({shown.head.index for shown in maps})
    across, down = _PITCH
    figure = new_figure(len(indices) * across * _TILE + 1.3, sum(len(rows) * down * _TILE + 0.65 for rows in layers))
    panels = figure.subplots(len(stacks), squeeze=False, height_ratios=[len(rows) for rows in layers])[:, 0]
    fonts = _Fonts(label for shown in maps for label in (shown.head.stack, *_labels(scene, shown)))
    for panel, stack, rows in zip(panels, stacks, layers, strict=True):
        for shown in stack:
            left, top = across * indices.index(shown.head.index), down * rows.index(shown.head.layer)
            _draw(panel, shown, scale, (left, left + 1, top + 1, top), _TILE)
            for label in _labels(scene, shown)[:1]:
                text = fonts.spell(_shortened(label))
                panel.text(left + 0.5, top + 1.04, text, ha="center", va="top", fontsize=6, color="0.25", **fonts.style)
        panel.set(xlim=(0, across * len(indices)), ylim=(down * len(rows), 0))
        panel.set_xticks(across * np.arange(len(indices)) + 0.5, map(str, indices))
        panel.set_yticks(down * np.arange(len(rows)) + 0.5, map(str, rows))
        panel.xaxis.set(ticks_position="top", label_position="top")
        panel.set_xlabel("head", fontsize=9)
        panel.set_ylabel(fonts.spell(f"{stack[0].head.stack} layer".strip()), fontsize=9, **fonts.style)
        panel.tick_params(length=0, labelsize=8)
        panel.spines[:].set_visible(False)
    return figure


def _draw(
    panel: "Axes", shown: Map, scale: "ScalarMappable", extent: tuple[float, float, float, float], inches: float
) -> None:
    weights = shown.weights()
    if picture := shown.keys.picture:
        # As on the page: what the first query does not look at goes dark.
        patches = np.nan_to_num(weights[0, picture.first :]).reshape(picture.rows, picture.columns)
        veil = np.zeros((*patches.shape, 4))
        veil[..., 3] = 0.92 * (1 - np.sqrt(patches / (patches.max() or 1)))
        panel.imshow(picture.pixels, extent=extent)
        panel.imshow(veil, extent=extent, interpolation="none")
        return
    # A dot shows its largest weight, so that a line one weight wide survives.
    for axis, length in enumerate(weights.shape):
        weights = np.maximum.reduceat(weights, np.arange(0, length, math.ceil(length / (_DOTS * inches))), axis=axis)
    panel.imshow(weights, extent=extent, cmap=scale.cmap, norm=cast("Normalize", scale.norm), interpolation="none")


def _labels(scene: Scene, shown: Map) -> list[str]:
    return [name for name, role in scene.roles_of(shown).items() if role.held]


def _is_labelled(axis: Axis) -> bool:
    return len(axis.labels) <= _MOST_LABELLED and axis.picture is None


def _shortened(label: str) -> str:
    return label if len(label) <= _LONGEST_LABEL else label[: _LONGEST_LABEL - 1] + "…"


class _Fonts:
    """The user's font, then whichever installed ones have the characters that it lacks."""

    def __init__(self, texts: Iterable[str]) -> None:
        manager = require("matplotlib.font_manager", "matplotlib")
        usual = manager.FontProperties()
        families = list(usual.get_family())
        self.missing = self._lacking(manager.get_font(manager.findfont(usual)), set("".join(texts)))
        plain = [font for font in manager.fontManager.ttflist if font.style == "normal" and font.weight == 400]
        for font in sorted(plain, key=lambda font: ("Sans" not in font.name, font.name)):
            # The Last Resort font has a placeholder for every character.
            if self.missing and "Last Resort" not in font.name and font.name not in families:
                try:
                    still_missing = self._lacking(manager.get_font(font.fname), self.missing)
                except (OSError, RuntimeError):  # removed since Matplotlib listed it
                    continue
                families += [font.name] * (still_missing != self.missing)
                self.missing = still_missing
        self.style: dict[str, Any] = {"fontfamily": families, "parse_math": False, "usetex": False}

    @staticmethod
    def _lacking(font: "FT2Font", characters: set[str]) -> set[str]:
        return {character for character in characters if not font.get_char_index(ord(character))}

    def spell(self, text: str) -> str:
        """With code points for the characters that no font has, where Matplotlib would draw empty boxes."""
        return "".join(f"U+{ord(character):04X}" if character in self.missing else character for character in text)
