"""Arguments and output that the commands share."""

import json
from typing import Annotated, Any

import typer

from headwise.support.terminal import results

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face model name, or a folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")]
HeadNames = Annotated[str | None, typer.Option(help='Only these heads, such as "4.11,5.*".')]
Device = Annotated[str, typer.Option(help="Where to run: cpu, cuda, cuda:1, mps ...")]
Dtype = Annotated[str, typer.Option(help="float32, bfloat16 or float16.")]


def print_json(value: Any) -> None:
    results.print(json.dumps(value, indent=2, allow_nan=False), soft_wrap=True)
