"""How `score` and `trace` show a number for each head."""

from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from headwise.support.files import check_output_file

if TYPE_CHECKING:
    from headwise.models.names import Head

Page = Annotated[
    Path | None,
    typer.Option(
        "--output", "-o", help="Show the first example's heads, coloured by these figures, in this page or figure."
    ),
]
NAMED = 5


def check_page(page: Path | None, inputs: Sequence[Path]) -> None:
    if page is not None:
        from headwise.viewer.view import is_figure

        check_output_file(page, inputs)
        is_figure(page)


def ranking(scores: dict["Head", float]) -> list["Head"]:
    return sorted(scores, key=lambda head: -scores[head])


def as_json(scores: dict["Head", float], name: str) -> dict[str, dict[str, float]]:
    ranks = {head: rank for rank, head in enumerate(ranking(scores), 1)}
    return {head.name: {name: value, "rank": ranks[head]} for head, value in scores.items()}


def table(scores: dict["Head", float], title: str, spell: Callable[[float], str]) -> str:
    """Plain text, since a table made to fit the terminal would drop digits where there are many heads."""
    columns = range(1 + max(head.index for head in scores))
    lines = [title]
    for stack in dict.fromkeys(head.stack for head in scores):
        lines += ["", *([stack] if stack else []), "layer \\ head" + "".join(f"{index:>7}" for index in columns)]
        for layer, heads in groupby((head for head in scores if head.stack == stack), lambda head: head.layer):
            cells = {head.index: spell(scores[head]) for head in heads}
            lines.append(f"{layer:>5}       " + "".join(f" {cells.get(index, '-'):>6}" for index in columns))
    return "\n".join(lines)
