"""The bar chart of the docs: python -m benchmarks.chart FIGURES.json PICTURE.png"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

_COLOURS = {"ONNX Runtime": "#c3c8d0", "OpenVINO": "#7d8694", "headwise": "#2a6fdb"}


def draw(figures, path):
    """A panel for each model that was served, from the JSON of `benchmarks.served`."""
    rows = [row for row in figures["Speed, ms"] if "from text" not in row["work"]]
    models = list(dict.fromkeys(row["model"] for row in rows))
    figure = Figure(figsize=(4.2 * len(models) + 1.4, 5.4), layout="constrained")
    for axes, model in zip(figure.subplots(1, len(models), sharey=True, squeeze=False)[0], models, strict=True):
        _draw_model(axes, sorted((row for row in rows if row["model"] == model), key=lambda row: row["precision"]))
        axes.set_title(model, fontsize=11)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=len(_COLOURS), frameon=False)
    figure.supxlabel(f"Times as fast as stock PyTorch in float32\n{figures['machine']}", fontsize=9)
    figure.savefig(path, dpi=130, facecolor="white")


def _draw_model(axes, rows):
    height = 0.8 / len(_COLOURS)
    for place, (runner, colour) in enumerate(_COLOURS.items()):
        ratios = [row["ms"]["stock"] / row["ms"][runner] for row in rows]
        places = [index + (place - 1) * height for index in range(len(rows))]
        axes.bar_label(axes.barh(places, ratios, height, color=colour, label=runner), fmt="%.1f", padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [f"{row['work'].partition(':')[0]}\n{row['precision']}" for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.margins(x=0.1)
    axes.axvline(1, color="#222222", linewidth=1, linestyle=(0, (3, 2)))
    axes.tick_params(axis="y", length=0, labelsize=9)
    axes.spines[["top", "right", "left"]].set_visible(False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, help="what benchmarks.served wrote with --json")
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    draw(json.loads(arguments.figures.read_text()), arguments.picture)
