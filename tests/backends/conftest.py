import os
import sys

import pytest
import torch

import headwise as hw
from headwise.backends.cpu import core, packed
from tests.backends import driver

NATIVE = core.native.instruction_sets() if core.native else []
BUILDS = [pytest.param(name, marks=pytest.mark.slow) for name in driver.BUILDS]


def use_kernels(name, monkeypatch):
    if name in driver.BUILDS:
        if missing := driver.missing_tools(name):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {' and '.join(missing)}")
        monkeypatch.setattr(core, "native", driver.start(name))
    elif name != "reference":
        core.native.select_instruction_set(name)
    with hw.use_backend("reference" if name == "reference" else "cpu"):
        yield name
    if name in NATIVE:
        core.native.select_instruction_set(os.environ.get("HEADWISE_ISA") or NATIVE[0])


@pytest.fixture(params=[*NATIVE, *BUILDS])
def kernels(request, monkeypatch):
    """The core on each instruction set of this processor, and in each build that runs as a program of its own."""
    yield from use_kernels(request.param, monkeypatch)


@pytest.fixture(params=["reference", *NATIVE, *BUILDS])
def backend(request, monkeypatch):
    yield from use_kernels(request.param, monkeypatch)


@pytest.fixture(params=[True, False], ids=["dot", "no-dot"])
def packing(request, kernels, monkeypatch):
    """Each of those kernels, with and without the processor's dot instruction."""
    monkeypatch.setattr(packed, "uses_dot_instructions", request.param)


@pytest.fixture
def needs_core():
    if sys.platform == "win32":
        pytest.skip("the core is not built on Windows")
    assert core.absence is None


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
