"""headwise view"""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from headwise.cli.options import Device, Dtype, HeadNames, Model
from headwise.support.extras import require
from headwise.support.files import check_output_file
from headwise.support.terminal import progress, results

if TYPE_CHECKING:
    from PIL.Image import Image


def view(
    model: Model,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="The text to read; for a vision model, an image file.")],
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
    """Draw every head of a model on a text or an image, as one HTML page or as a figure."""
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
    from headwise.models.adapters.sentence import network_of
    from headwise.models.tasks import task_of

    network, processor = load_pretrained(model, device, dtype)
    inputs: str | Image = text
    reads = network_of(network).main_input_name
    if reads == "pixel_values":
        inputs = _read_image(text)
    elif reads != "input_ids":
        raise ValueError(f"{model} is a {task_of(network)} model: in Python, give headwise.view a batch of its inputs")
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


def _read_image(name: str) -> "Image":
    if not _is_file(name):
        raise FileNotFoundError(f"this model reads images, and there is no file {name[:80]!r}: give an image's path")
    images = require("PIL.Image", "transformers")
    try:
        with images.open(name) as image:
            return require("PIL.ImageOps", "transformers").exif_transpose(image).convert("RGB")
    except (OSError, images.DecompressionBombError) as error:
        raise ValueError(f"cannot read {name} as an image ({error}): give a whole PNG or JPEG file") from None
