"""The command line. Commands only parse and print, and import torch only once they run."""

import io
import sys
import warnings

import typer

from headwise.cli import bench, compress, export, info, prune, roles, score, trace, view

app = typer.Typer(
    help="Run a transformer faster, see what each head does, and remove what it does not need.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    bench.bench,
    compress.compress,
    export.export,
    view.view,
    roles.roles,
    trace.trace,
    score.score,
    prune.prune,
    info.info,
):
    app.command()(command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows cannot spell every path or name
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        sys.exit(app(prog_name="headwise", standalone_mode=False))
    except typer.TyperException as error:  # a wrong or missing argument
        mistake = error.format_message()
        _fail(mistake and f"{mistake.removesuffix('.')}. See `headwise COMMAND --help`.", 2)
    except (ValueError, TypeError, OSError, ImportError) as error:
        _fail(str(error), 1)


def _fail(message: str, status: int) -> None:
    if message:
        print("headwise: " + " ".join(message.split()), file=sys.stderr)
    sys.exit(status)
