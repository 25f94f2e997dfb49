"""headwise view"""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from headwise.cli.options import Device, Dtype, HeadNames, Model
from headwise.support.files import check_output_file
from headwise.support.terminal import progress, results

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from headwise.data.media import File

_TABLE = re.compile(r"\.(csv|tsv|txt|jsonl?|parquet|xlsx?|ods)(\.\w+)?$", re.IGNORECASE)


def view(
    model: Model,
    text: Annotated[
        str,
        typer.Argument(
            metavar="TEXT",
            help="The text to read. Or an image or sound file; or a folder or table of them, for the first.",
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A page (.html), or a figure (.png, .svg, .pdf).")
    ] = Path("attention.html"),
    pair: Annotated[str | None, typer.Option(help="The second sentence of a pair.")] = None,
    target: Annotated[str | None, typer.Option(help="What a decoder reads. The default is the model's output.")] = None,
    heads: HeadNames = None,
    patch: Annotated[
        str | None, typer.Option(metavar="ROW,COLUMN", help="In a figure, the patch that an image is seen from.")
    ] = None,
    mean: Annotated[bool, typer.Option("--mean", help="In a figure, draw each layer's mean over its heads.")] = False,
    max_length: Annotated[int | None, typer.Option(min=1, help="Truncate the text to this many tokens.")] = None,
    roles: Annotated[bool, typer.Option(help="Measure roles on built-in text, and not on TEXT alone.")] = True,
    device: Device = "cpu",
    dtype: Dtype = "float32",
) -> None:
    """Draw every head of a model on a text, an image or a sound, as one HTML page or as a figure."""
    from headwise.models.names import split_names
    from headwise.viewer.paper import save_figure
    from headwise.viewer.view import is_figure
    from headwise.viewer.view import view as make_view

    check_output_file(output, inputs=[text] if _is_file(text) else [])
    if not is_figure(output) and (mean or patch is not None):
        raise ValueError("--patch and --mean are for figures: on a page, click a patch or a layer's name")
    place = re.fullmatch(r" *([0-9]{1,6}) *, *([0-9]{1,6}) *", patch or "")
    if patch is not None and place is None:
        raise ValueError(f"--patch must be a row and a column, such as 3,4; got {patch!r}")
    query = 0 if place is None else (int(place[1]), int(place[2]))
    names = None if heads is None else split_names(heads)

    from headwise.checkpoints.loading import load_pretrained
    from headwise.models.tasks import medium_of, task_of

    network, processor = load_pretrained(model, device, dtype)
    inputs: str | File = text
    if (medium := medium_of(network)) is None:
        raise ValueError(f"{model} is a {task_of(network)} model: in Python, give headwise.view a batch of its inputs")
    if medium != "text":
        inputs = _first_file(network, text, output)
    elif _is_file(text):
        progress.print(f'showing the words "{text}", not that file: for its contents, pass "$(cat {text})"')
    made = make_view(
        network, inputs, tokenizer=processor, pair=pair, target=target, heads=names, max_length=max_length, roles=roles
    )
    for note in made.notes:
        progress.print(note)
    if is_figure(output):
        save_figure(made.figure(query=query, mean=mean), output)
    else:
        made.save(output)
    results.print(str(output.expanduser()), soft_wrap=True)


def _is_file(text: str) -> bool:
    return os.path.isfile(text)  # noqa: PTH113 (Path.is_file raises on a text that is too long for a name)


def _first_file(network: "PreTrainedModel", name: str, output: Path) -> "File":
    """That file; or the first of a folder, or of a table of paths."""
    from headwise.data.examples import read_examples
    from headwise.data.for_task import examples_for

    if not (os.path.isdir(name) or _TABLE.search(name)):  # noqa: PTH112
        return Path(name)
    examples = examples_for(network, read_examples(name, label="none", medium=None))
    check_output_file(output, examples.files())
    progress.print(f"showing {examples.first.text}, the first of {len(examples):,} files", soft_wrap=True)
    return examples.file_of(examples.first)
