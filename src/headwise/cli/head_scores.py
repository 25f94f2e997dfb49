"""How `score` and `trace` show a number for each head."""

from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer

from headwise.models.names import Head
from headwise.support.files import check_output_file
from headwise.support.terminal import aligned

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


def ranking(scores: dict[Head, float]) -> list[Head]:
    return sorted(scores, key=lambda head: -scores[head])


def as_json(scores: dict[Head, float], name: str) -> dict[str, dict[str, float]]:
    ranks = {head: rank for rank, head in enumerate(ranking(scores), 1)}
    return {head.name: {name: value, "rank": ranks[head]} for head, value in scores.items()}


def table(scores: dict[Head, float], title: str, spell: Callable[[float], str]) -> str:
    columns = range(1 + max(head.index for head in scores))
    lines = [title]
    for stack in dict.fromkeys(head.stack for head in scores):
        rows = [["layer \\ head", *map(str, columns)]]
        for layer, heads in groupby((head for head in scores if head.stack == stack), lambda head: head.layer):
            cells = {head.index: spell(scores[head]) for head in heads}
            rows.append([str(layer), *(cells.get(index, "-") for index in columns)])
        lines += ["", *([stack] if stack else []), aligned(rows, ["right"] * len(rows[0]))]
    return "\n".join(lines)
