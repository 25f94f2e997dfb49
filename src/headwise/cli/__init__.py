"""The command line. Commands only parse and print, and import torch only once they run."""

import sys
from importlib import import_module
from importlib.util import find_spec

import typer

app = typer.Typer(
    help="Run attention faster, see what each head does, and prune the heads that a model does not need.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.callback()(lambda: None)

for _name in ("bench", "view", "roles", "score", "prune", "export", "info"):
    if find_spec(f"headwise.cli.{_name}"):
        app.command(_name)(getattr(import_module(f"headwise.cli.{_name}"), _name))


def main() -> None:
    try:
        app(prog_name="headwise")
    except (ValueError, TypeError, OSError, ImportError) as error:
        print("headwise: " + " ".join(str(error).split()), file=sys.stderr)
        sys.exit(1)
