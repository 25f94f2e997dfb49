"""Control characters in users' names stay text, whoever prints them."""

import io
import os
import re
import subprocess
import sys
from collections import OrderedDict
from dataclasses import replace

import pytest
import torch
from rich.table import Table
from torch import nn

import headwise as hw
from headwise.support import terminal
from headwise.support.progress import Progress

RED = "\x1b[31m\x9b2J\x07"
SPELT = r"\x1b[31m\x9b2J\x07"


def assert_is_text(printed):
    assert SPELT in printed and not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f]", printed), printed


def test_lines_titles_and_cells(capsys):
    table = Table(f"a{RED}", title=f"b{RED}", box=None)
    table.add_row(f"[bold]c{RED}")
    terminal.results.print(f"d{RED}", table)
    assert_is_text(printed := capsys.readouterr().out)
    assert printed.count(SPELT) == 4 and "[bold]" in printed
    assert terminal.printable("café\t語\n\r\u202e\udcff") == "café\t語\n\\r\\u202e\\udcff"


def test_a_plain_table_is_aligned_and_never_cut():
    rows = [("語\x1b", "1", "x" * 500), ("a", "22", "")]
    assert terminal.aligned(rows, ["left", "right", "left"]) == f"語\\x1b   1  {'x' * 500}\na       22"


def test_a_printed_report_with_a_users_names():
    model = nn.Sequential(OrderedDict({f"block{RED}": nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)})).eval()
    report = hw.compress(model, [torch.randn(16, 5, 16)], keep=0.75, curves=False, progress=False)
    assert_is_text(str(replace(report, notes=[RED])))
    assert_is_text(repr(hw.explain_model(model)))


def test_a_terminal_gets_a_bar_and_every_item(monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(
        terminal, "progress", terminal._Console(file=screen, force_terminal=True, force_interactive=True)
    )
    progress = Progress(True)
    found = [(a, b) for a in progress.track("ab", "outer") for b in progress.track(iter("c"), "inner")]
    assert found == [("a", "c"), ("b", "c")] and "100%" in screen.getvalue()


@pytest.mark.skipif(os.name == "nt", reason="no file can have such a name")
@pytest.mark.parametrize(
    "command",
    [
        "score MODEL --data DATA --limit 2 -o OUT.html",
        "roles MODEL --data DATA --limit 2 --heads 0.0",
        "view MODEL DATA --no-roles -o OUT.html",
        "trace MODEL --clean a --corrupt b --answer nothing",
        "bench MODEL --data DATA --limit 2 --rounds 1",
        "prune MODEL --data DATA --tokens 100 --keep 0.75 -o OUT",
        pytest.param("compress MODEL --data DATA --tokens 100 --keep 0.75 -o OUT", marks=pytest.mark.slow),
        pytest.param("export MODEL -o OUT.onnx", marks=pytest.mark.slow),
    ],
)
def test_every_command(command, saved, data, run, tmp_path):
    model = saved(id2label={0: f"bad{RED}", 1: "good"}, label2id={f"bad{RED}": 0, "good": 1})
    names = {"MODEL": model.rename(tmp_path / f"m{RED}"), "DATA": data.rename(tmp_path / f"d{RED}.tsv")}
    arguments = [str(names.get(word, word)).replace("OUT", f"{tmp_path}/o{RED}") for word in command.split()]
    code, printed, log = run(*arguments)
    assert code == command.startswith("trace"), log  # whose message lists the classes
    assert_is_text(printed + log)


@pytest.mark.parametrize("arguments", [["roles", "any", "--data", RED], ["score", f"--{RED}"], [RED]])
def test_errors(arguments, run):
    code, _, log = run(*arguments)
    assert code
    assert_is_text(log)


def test_warnings_other_libraries_logs_and_tracebacks():
    script = """
import logging, sys, warnings, headwise.cli as cli
@cli.app.command()
def fail(name: str):
    warnings.warn(name)
    logging.getLogger("other").warning("in %s", name)
    raise RuntimeError(name)
cli.main()
"""
    done = subprocess.run([sys.executable, "-c", script, "fail", RED], capture_output=True, text=True)
    assert_is_text(done.stderr)
    assert done.returncode == 1 and done.stderr.count(SPELT) == 3 and "Traceback" in done.stderr
