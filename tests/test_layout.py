"""Imports point one way, and the public names are the documented ones."""

import ast
import graphlib
import importlib
import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import headwise
from headwise.models.adapters.families import FAMILIES

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src" / "headwise"

# A part may import only itself and the parts on later lines.
LAYERS = [
    ["__main__"],
    ["cli"],
    ["viewer", "bench"],
    ["compression", "mlx"],
    ["analysis"],
    ["checkpoints"],
    ["acceleration"],
    ["generation"],
    ["running"],
    ["data"],
    ["models"],
    ["distributed", "compat"],
    ["nn"],
    ["functional"],
    ["backends"],
    ["masks"],
    ["support"],
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}


def package_sources():
    """The text of each module, by its dotted name. That of a package is under "package.__init__"."""
    paths = SOURCE.rglob("*.py")
    return {".".join(path.relative_to(SOURCE.parent).with_suffix("").parts): path.read_text() for path in paths}


def imported_names(name, source):
    """Every absolute dotted name that a module imports, at any depth and in any spelling."""
    package = name.rpartition(".")[0]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            home = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{home}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            literals = (argument.value for argument in node.args[:1] if isinstance(argument, ast.Constant))
            yield from (importlib.util.resolve_name(literal, package) for literal in literals)


def import_graph(sources):
    """The modules of the package that each one imports."""

    def module_of(name):
        found = [module for module in (name, f"{name}.__init__") if module in sources]
        return found[0] if found else module_of(name.rpartition(".")[0])

    def is_ours(name):
        return name.partition(".")[0] == "headwise" and name not in ("headwise.__version__", "headwise._core")

    return {
        name: {module_of(found) for found in imported_names(name, source) if is_ours(found)} - {name}
        for name, source in sources.items()
    }


def upward_imports(sources):
    depth = {**DEPTH, "__init__": -1}  # through the top-level names, a part could reach any other
    pairs = ((name, other) for name, imported in import_graph(sources).items() for other in imported)
    parts = ((name, name.split(".")[1], other.split(".")[1]) for name, other in pairs)
    return [f"{name} imports {part}" for name, own, part in parts if part != own and depth[part] <= depth[own]]


def test_imports_point_down():
    assert not upward_imports(package_sources())


def test_no_imports_form_a_cycle():
    graphlib.TopologicalSorter(import_graph(package_sources())).prepare()


@pytest.mark.parametrize(
    "line",
    [
        "import headwise.compat",
        "from headwise import compat",
        "from .. import compat",
        "from ..compat import MultiheadAttention",
        "import headwise",
        "from headwise import patch",
        "def late(): import_module('headwise.compat')",
    ],
)
def test_an_upward_import_is_found_in_any_spelling(line):
    names = "headwise.__init__", "headwise.compat", "headwise.nn.__init__", "headwise.nn.layer"
    for name in names[2:]:
        assert len(upward_imports(dict.fromkeys(names, "") | {name: line})) == 1


def families_named(source):
    """In names and strings. A comment or a docstring may give one as an example, and a label as a size."""
    tree = ast.parse(source)
    prose = {id(node.value) for node in ast.walk(tree) if type(node) is ast.Expr and type(node.value) is ast.Constant}
    texts = [text for node in ast.walk(tree) if id(node) not in prose for _, text in ast.iter_fields(node)]
    code = " ".join(text for text in texts if isinstance(text, str))
    words = re.findall(r"[a-z0-9]+(?:-sized)?", re.sub(r"(?<=[a-z0-9])(?=[A-Z][a-z])", " ", code).lower())
    words = [word for word in words if word != "clip"]  # which is a verb and a piece of sound too
    return {family.partition("_")[0] for family in FAMILIES}.intersection(words)


@pytest.mark.slow
def test_only_adapters_name_a_family():
    sources = {name: source for name, source in package_sources().items() if ".adapters." not in name}
    assert {name: found for name, source in sources.items() if (found := families_named(source))} == {}


@pytest.mark.parametrize("line", ["kind == 'whisper'", "from transformers import T5Config", "GPT2_SIZE = 1", "x.bert"])
def test_a_family_is_found_in_any_spelling(line):
    assert families_named(line)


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
