"""Whether the user's own code may count on all of a layer's heads."""

import inspect
from collections.abc import Iterator
from types import FunctionType

from mlx import nn

from headwise.support.bytecode import names_in

# Code that uses none of these names takes an attention layer's output as a whole.
_INSIDES = {"head_outputs", "attention_weights", "num_heads", "q_proj", "k_proj", "v_proj", "gate_proj", "out_proj"}
_LIBRARIES = ("mlx", "headwise", "builtins")
_WRAPPED = ("__wrapped__", "__func__", "func", "fget")  # where decorators, methods, partials and properties hold code


def reader_of_heads(model: nn.Module, layer: nn.Module) -> nn.Module | None:
    """A module around `layer` whose code looks inside an attention layer, or may hand one a bias for each head."""
    for module in model.modules():
        if any(part is layer for part in module.modules()) and _INSIDES.intersection(_names_used(module)):
            return module
    # Such a bias may be made anywhere, and handed down through any number of modules.
    return next((module for module in model.modules() if "score_bias" in _names_used(module)), None)


def _names_used(module: nn.Module) -> Iterator[str]:
    """In its methods, in the functions that it holds, and in the functions that those reach."""
    tables = [vars(kind) for kind in type(module).__mro__ if _is_users(kind.__module__)]
    found = [value for table in (*tables, vars(module)) for name, value in table.items() if name != "__init__"]
    seen = set()
    for value in found:
        if callable(value) or isinstance(value, property):
            found += [getattr(value, name) for name in _WRAPPED if hasattr(value, name) and not isinstance(value, type)]
        if isinstance(value, FunctionType) and value not in seen and _is_users(value.__globals__.get("__name__", "")):
            seen.add(value)
            yield from (names := set(names_in(value.__code__)))
            found += [value.__globals__.get(name) for name in names]
            found += inspect.getclosurevars(value).nonlocals.values()


def _is_users(home: str) -> bool:
    return home.partition(".")[0] not in _LIBRARIES
