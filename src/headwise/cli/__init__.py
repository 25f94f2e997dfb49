"""The command line. Commands only parse and print, and import torch only once they run."""

import io
import logging
import os
import sys
import traceback
import warnings

import typer

from headwise.cli import bench, compress, export, info, prune, roles, score, trace, view
from headwise.support.terminal import printable, progress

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


class _PrintableRecord(logging.LogRecord):
    def getMessage(self) -> str:
        return printable(super().getMessage())


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows cannot spell every path or name
        sys.stdout.reconfigure(errors="backslashreplace")
    # Python and other libraries print these themselves, often with a user's path in them.
    warnings.formatwarning = lambda message, *_, **__: printable(f"warning: {message}\n")
    logging.setLogRecordFactory(_PrintableRecord)
    # Its advice, such as on the arguments of `generate`, is for programmers.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        sys.exit(app(prog_name="headwise", standalone_mode=False))
    except typer.TyperException as error:  # a wrong or missing argument
        mistake = error.format_message()
        _fail(mistake and f"{mistake.removesuffix('.')}. See `headwise COMMAND --help`.", 2)
    except (ValueError, TypeError, OSError, ImportError) as error:
        _fail(str(error), 1)
    except Exception:
        progress.print(traceback.format_exc(), end="", soft_wrap=True)
        sys.exit(1)


def _fail(message: str, status: int) -> None:
    if message:
        progress.print("headwise:", *printable(message).split(), soft_wrap=True)
    sys.exit(status)
