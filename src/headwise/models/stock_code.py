"""Tell whether a module would run its library's own code, or something that was put in the place of that."""

import dis
import inspect
from collections.abc import Iterator
from functools import cache
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

from headwise.backends.cpu import core

_LIBRARIES = ("torch", "transformers", "sentence_transformers", "peft", "kernels", "headwise")
# Their decorators check arguments, collect outputs or turn gradients off. Any other might change a result.
_DECORATOR_HOMES = ("transformers.", "sentence_transformers.", "kernels.", "headwise.", "torch.utils._contextlib")
_SHAPE_HELPERS = "torch.nn.modules.utils"  # a convolution's. A factory makes them, so their code has another name


class StockCode:
    """Follows methods to what they call in their class, in torch.nn.functional and in another library's file."""

    def __init__(self, *, own_code: bool = False) -> None:
        """With `own_code`, a method of the user's own class is followed as a library's is."""
        self._own_code = own_code
        self.replaced: str | None = None  # the first thing that was not its library's own
        self._found: dict[tuple[Any, str], object] = {}
        self._own_methods: dict[type, set[str]] = {}
        self._owners: tuple[object, ...] = ()
        self._names: tuple[str, ...] = ()
        self._values: tuple[object, ...] = ()

    def follow(self, module: nn.Module, *methods: str) -> None:
        kind = type(module)
        known = len(self._found)
        for method in methods:
            self._follow_method(kind, method)
        for name in self._own_methods.get(kind, set()) & vars(module).keys():
            if not hasattr(type(vars(module)[name]), "is_fast_path"):
                self.replaced = self.replaced or f"{name} of a {kind.__name__}"
        if len(self._found) > known:
            self._owners, self._names = zip(*self._found, strict=True)
            self._values = tuple(self._found.values())

    def holds(self) -> bool:
        """Whether each name that was followed still stands for the same thing."""
        return core.native.has_attributes(self._owners, self._names, self._values)

    def _is_new(self, owner: object, name: str) -> bool:
        is_new = (owner, name) not in self._found
        self._found[owner, name] = getattr(owner, name, None)
        return is_new

    def _follow_method(self, kind: type, name: str) -> None:
        if not self._is_new(kind, name) or (home := class_defining(kind, name)) is nn.Module:
            return
        is_own = self._own_code and not is_library_class(home)
        if not isinstance(function := vars(home)[name] if is_own else stock_method(home, name), FunctionType):
            self.replaced = self.replaced or f"{home.__name__}.{name}"
            return
        self._follow_calls(function, kind)
        if is_ours(home) and (base := class_defining(home.__mro__[1], name)) is not nn.Module and not is_ours(base):
            self._follow_method(base, name)  # the method that ours does the work of

    def _follow_calls(self, function: FunctionType, kind: type | None) -> None:
        self._is_new(function, "__code__")
        home = inspect.getmodule(function)
        for first, *attributes in dotted_names(function.__code__):
            if first == "self":
                if kind and attributes and _is_method(kind, attributes[0]):
                    self._own_methods.setdefault(kind, set()).add(attributes[0])
                    self._follow_method(kind, attributes[0])
                continue
            owner, name = home, first
            while isinstance(inner := getattr(owner, name, None), ModuleType) and attributes:
                owner, name = inner, attributes.pop(0)
            is_followed = owner is nn.functional or (owner is home and not is_ours(function))
            if is_followed and callable(inner) and not isinstance(inner, type):
                self._follow_function(owner, name, inner)

    def _follow_function(self, owner: Any, name: str, value: Any) -> None:
        if not self._is_new(owner, name):
            return
        function = _undecorated(value)
        if isinstance(function, BuiltinFunctionType) and function.__name__ in (name, f"{name}_"):
            return
        if (home := _home_of(function)) == _SHAPE_HELPERS and function.__name__ == name:
            return
        is_other_models = home.startswith("transformers.models.") and home != owner.__name__
        if not home or function.__code__.co_name != name or is_other_models:
            self.replaced = self.replaced or f"{owner.__name__}.{name}"
        elif home == owner.__name__ and owner is not nn.functional:
            self._follow_calls(function, None)


def is_ours(kind: type | FunctionType) -> bool:
    return kind.__module__.startswith("headwise.")


def class_defining(kind: type, name: str) -> type:
    return next((base for base in kind.__mro__ if name in vars(base)), nn.Module)


def stock_method(home: type, name: str) -> FunctionType | None:
    """The function, less its decorators, if it is the one that a known library wrote in this class."""
    function = _undecorated(getattr(home, name))
    is_in_place = _home_of(function) == home.__module__
    return function if is_in_place and function.__code__.co_qualname == f"{home.__qualname__}.{name}" else None


def has_stock_method(kind: type, name: str) -> bool:
    return stock_method(class_defining(kind, name), name) is not None


def is_library_class(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in _LIBRARIES


def is_library_function(function: object) -> bool:
    return isinstance(function, BuiltinFunctionType) or bool(_home_of(function))


def classes_built_by(kind: type) -> tuple[type, ...]:
    """The classes of its own file that a library's module names as it makes its children."""
    constructors = filter(None, (stock_method(base, "__init__") for base in kind.__mro__ if "__init__" in vars(base)))
    named = [
        (function.__globals__.get(name), function.__module__)
        for function in constructors
        for name, *_ in dotted_names(function.__code__)
    ]
    return tuple(found for found, home in named if isinstance(found, type) and found.__module__ == home)


@cache
def dotted_names(code: CodeType) -> list[tuple[str, ...]]:
    """Each global, or `self`, that the code reads, with the attributes that it then reads from it."""
    return list(dict.fromkeys(map(tuple, _name_chains(code))))


def _name_chains(code: CodeType) -> Iterator[list[str]]:
    chain: list[str] = []
    for step in dis.get_instructions(code):
        if chain and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(step.argval)
        elif step.opname != "EXTENDED_ARG":
            if chain:
                yield chain
            loads_local = "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF"
            name = step.argval[-1] if loads_local and isinstance(step.argval, tuple) else step.argval
            chain = [name] if step.opname == "LOAD_GLOBAL" or (loads_local and name == "self") else []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _name_chains(constant)


def _is_method(kind: type, name: str) -> bool:
    found = vars(class_defining(kind, name)).get(name)
    return not isinstance(found, type | classmethod) and callable(found)


def _undecorated(function: Any) -> Any:
    """A decorator copies the names of what it wraps, so only its own code says who wrote it."""
    if isinstance(function, nn.Module) and _home_of(type(function).forward).startswith("kernels."):
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")  # a function made a module
    while hasattr(function, "__wrapped__") and (
        hasattr(function, "cache_info") or _home_of(function).startswith(_DECORATOR_HOMES)
    ):
        function = function.__wrapped__
    return function


def _home_of(function: object) -> str:
    """The library's module in whose file the function was written, or "" if there is none."""
    if not isinstance(function, FunctionType):
        return ""
    name, file = function.__globals__.get("__name__", ""), function.__globals__.get("__file__") or ""
    is_in_file = _stem(function.__code__.co_filename) == _stem(file)
    return name if is_in_file and name.partition(".")[0] in _LIBRARIES else ""


@cache
def _stem(file: str) -> str:
    return PurePath(file).stem
