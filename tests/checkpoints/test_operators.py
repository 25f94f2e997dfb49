"""Exported programs store the schemas of our operators, so those that were released must stay."""

import importlib
from pathlib import Path

import torch

import headwise as hw


def test_every_released_schema_is_still_registered():
    hw.explain(*[torch.ones(1, 2, 4)] * 3)
    importlib.import_module("headwise.backends.flex")
    released = (Path(__file__).parent / "fixtures" / "operators.txt").read_text().splitlines()
    assert released and set(released) <= set(map(str, torch._C._jit_get_all_schemas()))
