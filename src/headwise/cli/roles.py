"""headwise roles"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table

from headwise.cli.columns import Encoding, PairColumn, TextColumn
from headwise.cli.options import Device, Dtype, HeadNames, Json, Model, print_json
from headwise.support.terminal import progress, results

if TYPE_CHECKING:
    from headwise.analysis.roles.result import Roles

_FEWEST_SHOWN = 30  # rarer relations are in the JSON alone


def roles(
    model: Model,
    data: Annotated[
        Path | None,
        typer.Option(
            help="Text, CSV, TSV, Excel, JSON, SQuAD, CoNLL or Parquet. The default is built-in English text."
        ),
    ] = None,
    treebank: Annotated[Path | None, typer.Option(help="A CoNLL-U file, for the syntactic roles.")] = None,
    heads: HeadNames = None,
    limit: Annotated[int, typer.Option(min=1, help="The most texts to use from --data, spread through it.")] = 200,
    max_length: Annotated[int, typer.Option(min=8, help="Truncate texts to this many tokens.")] = 512,
    text: TextColumn = None,
    pair: PairColumn = None,
    encoding: Encoding = None,
    device: Device = "cpu",
    dtype: Dtype = "float32",
    json: Json = False,
) -> None:
    """Say what each head does, and how far that is from chance."""
    from headwise.data.examples import read_examples
    from headwise.data.treebank import read_treebank
    from headwise.models.names import split_names

    if data is None and (text, pair) != (None, None):
        raise ValueError("--text and --pair name columns of a file: give the file with --data")
    names = None if heads is None else split_names(heads)
    examples = None if data is None else read_examples(data, text, pair, label="none", encoding=encoding)
    sentences = None if treebank is None else read_treebank(treebank, encoding)

    from headwise.analysis.roles.find import find_roles
    from headwise.checkpoints.loading import load_pretrained

    network, processor = load_pretrained(model, device, dtype)
    found = find_roles(
        network,
        examples,
        tokenizer=getattr(processor, "tokenizer", processor),
        treebank=sentences,
        heads=names,
        limit=limit,
        max_length=max_length,
        progress=True,
    )
    for note in found.notes:
        progress.print(note, soft_wrap=True)
    if json:
        print_json({"model": model, **found.to_dict()})
        return
    results.print(_head_table(found), _role_table(found))
    if relations := [name for name, facts in found.relations.items() if facts["count"] >= _FEWEST_SHOWN]:
        results.print(_relation_table(found, relations))
    if rare := len(found.relations) - len(relations):
        results.print(f"{rare} relations with fewer than {_FEWEST_SHOWN} dependents are shown only by --json.")


def _table(title: str, *columns: str) -> Table:
    table = Table(title=f"\n{title}", title_justify="left", title_style="bold", box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    return table


def _head_table(found: "Roles") -> Table:
    from headwise.analysis.roles.result import figure_of

    table = _table("Heads", "head", "entropy", "distance", "roles: score (chance)")
    for head, figures in found.heads.items():
        earned = [(label, figure_of(label)) for label in found.labels[head]]
        shown = [f"{label} {figures[role]:.2f} ({found.baselines[head][role]:.2f})" for label, role in earned]
        spread = [f"{figures[name]:.1f}" if name in figures else "-" for name in ("entropy", "distance")]
        table.add_row(head, *spread, ", ".join(shown) or "-")
    return table


def _role_table(found: "Roles") -> Table:
    from headwise.analysis.roles.detectors import DESCRIPTIONS

    table = _table("Roles", "role", "a head that", "labelled", "strongest")
    for role, description in DESCRIPTIONS.items():
        if any(role in figures for figures in found.heads.values()):
            ranked = [(head, score) for head, score in found.top(role, len(found.heads)) if role in found.labels[head]]
            strongest = ", ".join(f"{head} ({score:.2f})" for head, score in ranked[:5])
            table.add_row(role, description, str(len(ranked)), strongest or "-")
    return table


def _relation_table(found: "Roles", relations: list[str]) -> Table:
    columns = ("relation", "count", "fixed offset", "dependent to governor", "governor to dependent")
    table = _table("Syntax: the best head for each relation (* clearly beats the offset)", *columns)
    for name in relations:
        facts, best = found.relations[name], []
        for role in (f"dep:{name}", f"gov:{name}"):
            top = found.top(role, 1) if any(role in figures for figures in found.heads.values()) else []
            best += [f"{score:.2f} {head}{' *' * (role in found.labels[head])}" for head, score in top] or ["-"]
        table.add_row(name, f"{facts['count']:,}", f"{facts['baseline']:.2f} at {facts['offset']:+}", *best)
    return table
