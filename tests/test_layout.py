"""Imports point one way, and the public names are the documented ones."""

import ast
import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

import headwise

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src" / "headwise"

# A part may import only itself and the parts on later lines.
LAYERS = [
    ["__main__"],
    ["cli"],
    ["viewer"],
    ["pruning"],
    ["analysis"],
    ["data"],
    ["models"],
    ["distributed", "mlx", "compat"],
    ["nn"],
    ["functional", "observers", "layer_settings"],
    ["backends"],
    ["mask_terms"],
    ["masks"],
    ["shapes", "extras", "files", "machine", "timing", "__version__"],
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "headwise" and len(name) > 1)


def test_imports_point_down():
    upward = []
    for path in SOURCE.rglob("*.py"):
        own = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        if own != "__init__":
            parts = set(imported_parts(path)) - {own}
            upward += [f"{path.relative_to(SOURCE)} imports {part}" for part in parts if DEPTH[part] <= DEPTH[own]]
    assert not upward


@pytest.mark.parametrize(
    "module", ["headwise", "headwise.masks", "headwise.compat", "headwise.mlx", "headwise.distributed"]
)
def test_every_public_name_exists_and_is_in_the_reference(module):
    reference = (ROOT / "docs" / "reference.md").read_text()
    loaded = importlib.import_module(module)
    for name in loaded.__all__:
        assert getattr(loaded, name).__doc__, name
        assert f"`{name}`" in reference


def test_help_and_masks_start_without_a_framework():
    code = (
        "import sys, headwise.masks, headwise.cli\n"
        "headwise.cli.app(['--help'], standalone_mode=False)\n"
        "assert not {'torch', 'transformers', 'mlx', 'numpy'} & set(sys.modules)"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "prune" in run.stdout


def test_info():
    run = subprocess.run([sys.executable, "-m", "headwise", "info", "--json"], capture_output=True, check=True)
    facts = json.loads(run.stdout)
    assert facts["headwise"] == headwise.__version__ == importlib.metadata.version("headwise")
    assert facts["instruction_set"] in facts["instruction_sets"]


@pytest.mark.parametrize("arguments", [["view"], ["--nope"], ["bench", "--rounds", "0"]])
def test_a_wrong_argument_gets_one_line(arguments):
    run = subprocess.run([sys.executable, "-m", "headwise", *arguments], capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr.count("\n")) == (2, "", 1)
    assert "--help" in run.stderr
