"""Loads the C++ core and lends it PyTorch's threads."""

import ctypes
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

_OMP_PAUSE_SOFT = 1


@contextmanager
def safe_to_fork_afterwards() -> Iterator[None]:
    """Ends this thread's OpenMP workers after the block. GNU OpenMP would wait for them for ever in a forked child."""
    try:
        yield
    finally:
        with suppress(AttributeError, OSError):  # PyTorch was built without OpenMP, or this is Windows
            _torch_library().omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _torch_library() -> ctypes.CDLL:
    library = next(Path(torch.__file__).with_name("lib").glob("*torch_cpu.*"), None)
    return ctypes.CDLL(None if library is None else str(library))


def _load() -> tuple[Any, str | None]:
    """The core, or None and why."""
    try:
        module, library = import_module("headwise._core"), _torch_library()
        module.use_torch(torch.Tensor, lambda name: ctypes.cast(getattr(library, name), ctypes.c_void_p).value)
    except ModuleNotFoundError:
        return None, "the C++ core was not built (install GCC or Clang, then reinstall headwise)"
    except (ImportError, OSError, AttributeError, RuntimeError) as error:
        return None, f"the C++ core does not load ({error})"
    if wanted := os.environ.get("HEADWISE_ISA"):
        if wanted not in module.instruction_sets():
            choices = ", ".join(module.instruction_sets())
            raise ValueError(f"HEADWISE_ISA must be one of {choices} on this processor; got {wanted!r}")
        module.select_instruction_set(wanted)
    return module, None


def _matrix_unit_dtypes() -> tuple[torch.dtype, ...]:
    """The types in which PyTorch multiplies with AMX. Against mere bfloat16 dot products, the core is the faster."""
    if os.environ.get("HEADWISE_ISA"):  # whoever names an instruction set wants the core
        return ()
    has = {torch.bfloat16: torch.cpu._is_amx_tile_supported(), torch.float16: torch.cpu._is_amx_fp16_supported()}
    return tuple(dtype for dtype, present in has.items() if present)


native, absence = _load()
matrix_unit_dtypes = _matrix_unit_dtypes()
if absence is not None:
    warnings.warn(f"headwise is running on PyTorch's kernels, as {absence}", stacklevel=1)
