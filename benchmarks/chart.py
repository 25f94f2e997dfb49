"""The README's bar chart: python -m benchmarks.chart SERVED.json GENERATING.json SEQ2SEQ.json -o PICTURE.png"""

import argparse
import json
import re
from pathlib import Path

from matplotlib.figure import Figure

# Each panel's title, and the works that it shows in int8.
_PANELS = {
    "Encoders": "one sentence|batches of 32, in file order",
    "Generation": "48 tokens from 16, greedy|a prompt of 512",
    "Translation and speech": "one sentence|8 sentences, 4 beams|30 seconds(, 5 beams)?",
}
_OURS, _PEER = "#2a6fdb", "#9aa2ae"
_BAR = 0.36


def draw(runs, path):
    """`runs` holds what each panel's benchmark wrote with --json."""
    figure = Figure(figsize=(13, 3.6), layout="constrained")
    for axes, (title, works), run in zip(figure.subplots(1, len(runs)), _PANELS.items(), runs, strict=True):
        _draw_panel(axes, dict(_rows(run, works)))
        axes.set_title(title, fontsize=11, loc="left")
    machines = "; ".join(dict.fromkeys(run["machine"] for run in runs))
    figure.supxlabel(
        f"Times as fast as stock PyTorch in float32: headwise and its fastest peer, in int8\n{machines}", size=9
    )
    figure.savefig(path, dpi=120, facecolor="white")


def _rows(run, works):
    """A label, and each runner's time."""
    for row in (row for table in run.values() if isinstance(table, list) for row in table):
        row = {name.lower(): value for name, value in row.items()}
        times = row.get("ms") or row.get("seconds")
        if isinstance(times, dict) and row["precision"] == "int8" and (work := re.match(works, row["work"])):
            yield f"{row['model']}\n{work[0]}", times


def _draw_panel(axes, rows):
    for place, times in enumerate(rows.values()):
        peer = min(times.keys() - {"stock", "headwise"}, key=times.get)
        for runner, side, colour in ((peer, -0.5, _PEER), ("headwise", 0.5, _OURS)):
            ratio = times["stock"] / times[runner]
            bar = axes.barh(place + side * _BAR, ratio, _BAR, color=colour)
            axes.bar_label(bar, [f"{ratio:.1f}  {runner}"], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.margins(x=0.45)
    axes.set_xticks([])
    axes.tick_params(axis="y", length=0, labelsize=9)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs=len(_PANELS), help="what the three benchmarks wrote with --json")
    parser.add_argument("-o", "--output", type=Path, required=True)
    arguments = parser.parse_args()
    draw([json.loads(path.read_text()) for path in arguments.runs], arguments.output)
