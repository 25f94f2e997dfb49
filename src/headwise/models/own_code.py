"""What the bytecode of the user's own `forward` shows, where no pass can be run."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType

from torch import nn

from headwise.models.stock_code import dotted_names, is_library_class
from headwise.support.bytecode import names_in

_DESCRIBING = {"dtype", "device", "shape", "size"}


def names_used(module: nn.Module) -> set[str]:
    """The attributes and keywords in it."""
    return {name for code in _code_of(module) for name in names_in(code)}


def weights_read_directly(model: nn.Module) -> set[nn.Module]:
    """The modules whose weight it computes with itself, as in `x @ self.embedding.weight.T`."""
    found = set()
    for module in model.modules():
        for first, *names in (chain for code in _code_of(module) for chain in dotted_names(code)):
            if first == "self" and "weight" in names[1:] and names[-1] not in _DESCRIBING:
                with suppress(AttributeError):
                    found.add(module.get_submodule(".".join(names[: names.index("weight")])))
    return found


def _code_of(module: nn.Module) -> Iterator[CodeType]:
    """Of its `forward`, and of the methods that this names in turn, where no library wrote them."""
    kinds, names = [kind for kind in type(module).__mro__ if not is_library_class(kind)], ["forward"]
    for name in names:
        for method in filter(inspect.isfunction, (vars(kind).get(name) for kind in kinds)):
            yield (code := inspect.unwrap(method).__code__)
            names += set(names_in(code)).difference(names)
