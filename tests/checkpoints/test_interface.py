"""A program written for version 0.1.0 still runs. Things may be added, and nothing else may change."""

import inspect
import json
import pkgutil
from pathlib import Path

import pytest

from tests.checkpoints.interface import bare_signature, commands, operators

RELEASED = json.loads((Path(__file__).parent / "fixtures" / "interface.json").read_text())


def parsed(signature):
    return inspect.signature(eval(f"lambda {signature[1:-1]}: None"))


def breaks(old, new):
    """The parameters because of which some call that fitted `old` fails or means something else under `new`."""
    found = []
    for place, before in enumerate(old.parameters.values()):
        if before.kind in (before.VAR_POSITIONAL, before.VAR_KEYWORD):
            kept = any(after.kind == before.kind for after in new.parameters.values())
        elif kept := before.name in new.parameters:
            after = new.parameters[before.name]
            in_place = after.kind == before.kind and list(new.parameters).index(before.name) == place
            kept = (before.kind == before.KEYWORD_ONLY or in_place) and before.default in (before.empty, after.default)
        if not kept:
            found.append(before.name)
    added = [after for name, after in new.parameters.items() if name not in old.parameters]
    return found + [after.name for after in added if after.default is after.empty and "*" not in str(after)]


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        ("(a, b=1, d=0, *, e=0, c=2)", []),
        ("(a=0, b=1, c=2, **more)", []),
        ("(a, d=0, b=1, *, c=2)", ["b"]),
        ("(a, *, b=1, c=2)", ["b"]),
        ("(a, b=1, *, c=3)", ["c"]),
        ("(z, b=1, *, c=2, d)", ["a", "z", "d"]),
    ],
)
def test_only_additions_pass(new, broken):
    assert breaks(parsed("(a, b=1, *, c=2)"), parsed(new)) == broken


def test_signatures():
    found = {
        name: breaks(parsed(old), bare_signature(pkgutil.resolve_name(name)))
        for name, old in RELEASED["signatures"].items()
    }
    assert not {name: broken for name, broken in found.items() if broken}


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_flags(command):
    old, new = RELEASED["commands"][command], commands()[command]
    for key, before in old.items():
        assert new.get(key, "").startswith(before.removesuffix("required")), key
    assert not [key for key in new.keys() - old.keys() if new[key].endswith("required")]


def test_operator_schemas():
    """Exported programs name these."""
    assert set(RELEASED["operators"]) <= set(operators())
