"""Loads the C++ core and lends it PyTorch's threads."""

import ctypes
import os
from importlib import import_module
from pathlib import Path
from typing import Any

import torch


def _load() -> tuple[Any, str | None]:
    """The core, or None and why."""
    try:
        module = import_module("headwise._core")
        library = next(Path(torch.__file__).with_name("lib").glob("libtorch_cpu.*"), None)
        symbols = ctypes.CDLL(None if library is None else str(library))
        functions = symbols.torch_parallel_for, symbols.torch_get_num_threads
    except ModuleNotFoundError:
        return None, "the C++ core was not built (install GCC or Clang, then reinstall headwise)"
    except (ImportError, OSError, AttributeError) as error:
        return None, f"the C++ core does not load ({error})"
    module.borrow_threads(*(ctypes.cast(function, ctypes.c_void_p).value for function in functions))
    if wanted := os.environ.get("HEADWISE_ISA"):
        if wanted not in module.instruction_sets():
            choices = ", ".join(module.instruction_sets())
            raise ValueError(f"HEADWISE_ISA must be one of {choices} on this processor; got {wanted!r}")
        module.select_instruction_set(wanted)
    return module, None


native, absence = _load()
