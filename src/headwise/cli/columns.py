"""The flags that say how to read a data file. Their values go to `read_examples` as they are."""

from typing import Annotated

import typer


def _column(flag: str, purpose: str) -> typer.models.OptionInfo:
    return typer.Option(flag, metavar="COLUMN", help=purpose, rich_help_panel="Columns of the data file")


TextColumn = Annotated[
    str | None, _column("--text", "The text: a name, or a number from 1 if there is no header. Found if not given.")
]
PairColumn = Annotated[str | None, _column("--pair", "The second text of a pair, or 'none'. Found if not given.")]
LabelColumn = Annotated[
    str | None,
    _column("--label", "The label, score, answers, transcript or target text, or 'none'. Found if not given."),
]
FileColumn = Annotated[str | None, _column("--file", "The paths of sounds or images. Found if not given.")]
Encoding = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Of the data file, such as cp850.", show_default="detected"),
]
