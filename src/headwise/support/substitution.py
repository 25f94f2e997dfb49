"""Swap objects for others inside containers and wrapped functions."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any


def substituted(value: Any, swap: Callable[[Any], Any], within: tuple[object, ...] = ()) -> Any:
    """`value` with `swap` applied to what it holds. Only what holds a change is rebuilt.

    A list or dict that a function holds is left alone, since the function may be filling it for someone else.
    """
    if (other := swap(value)) is not value or any(value is outer for outer in within):
        return other
    kind, parts = type(value), []
    if isinstance(value, tuple):
        parts = list(value)
    elif kind in (list, dict, OrderedDict) and not any(map(callable, within)):
        parts = list(value if kind is list else value.values())
    elif kind is MethodType:
        parts = [value.__func__, value.__self__]
    elif kind is partial:
        parts = [value.func, value.args, tuple(value.keywords.values())]
    elif kind is FunctionType:
        parts = [value.__defaults__, value.__closure__]
    elif kind is CellType:
        with suppress(ValueError):  # not yet assigned
            parts = [value.cell_contents]
    new = [substituted(part, swap, (*within, value)) for part in parts]
    if all(one is old for one, old in zip(new, parts, strict=True)):
        return value
    rebuilt: Any
    if kind is partial:
        rebuilt = partial(new[0], *new[1], **dict(zip(value.keywords, new[2], strict=True)))
    elif kind is FunctionType:
        rebuilt = FunctionType(value.__code__, value.__globals__, value.__name__, *new)
        rebuilt.__kwdefaults__ = value.__kwdefaults__
    elif kind in (dict, OrderedDict):
        return kind(zip(value, new, strict=True))
    else:
        return kind(*new) if kind in (MethodType, CellType) or hasattr(kind, "_fields") else kind(new)
    vars(rebuilt).update(vars(value))  # such as the signature of what it wraps
    return rebuilt
