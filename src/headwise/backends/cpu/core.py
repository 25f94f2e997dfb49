"""Loads the C++ core and lends it PyTorch's threads."""

import ctypes
import os
import warnings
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
        module.use_tensor_type(torch.Tensor)
    except ModuleNotFoundError:
        return None, "the C++ core was not built (install GCC or Clang, then reinstall headwise)"
    except (ImportError, OSError, AttributeError, RuntimeError) as error:
        return None, f"the C++ core does not load ({error})"
    module.borrow_threads(*(ctypes.cast(function, ctypes.c_void_p).value for function in functions))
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
