"""What every Matplotlib figure shares. Nothing here touches pyplot, so no window opens and no global state changes."""

from pathlib import Path
from typing import TYPE_CHECKING

from headwise.support.extras import require
from headwise.support.files import PathLike, atomic_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIGURE_SUFFIXES = (".png", ".svg", ".pdf")


def check_figure_name(path: PathLike) -> None:
    """Raise now, before any long work, if no figure can be saved under this name."""
    if Path(path).suffix.lower() not in FIGURE_SUFFIXES:
        raise ValueError(f"cannot tell the figure's format from {Path(path).name!r}: end it in .png, .svg or .pdf")
    require("matplotlib", "matplotlib")


def new_figure(width: float, height: float) -> "Figure":
    """An empty figure, in inches."""
    return require("matplotlib.figure", "matplotlib").Figure(figsize=(width, height), layout="constrained")


def save_figure(figure: "Figure", path: PathLike) -> None:
    check_figure_name(path)
    # Publishers refuse Matplotlib's default Type 3 fonts.
    with require("matplotlib", "matplotlib").rc_context({"pdf.fonttype": 42}), atomic_file(path) as draft:
        figure.savefig(draft, format=Path(path).suffix[1:].lower(), dpi=200)
