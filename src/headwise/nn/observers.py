"""How attention modules show their queries and keys to whoever is recording."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from headwise.masks import Mask


class Pass(NamedTuple):
    """One call of an attention module: `attention_weights(q, k, mask, **options)` gives its weights."""

    q: Tensor
    k: Tensor
    mask: Mask | None
    options: dict[str, Any]
    extends_cache: bool  # its queries follow those of the module's last pass
    first_key: int = 0  # how many earlier keys a sliding cache has dropped


Observer = Callable[[Pass], None]

# Kept outside the modules, so that copying or saving a model never carries an observer along.
_observers: dict[int, tuple[Observer, ...]] = {}


def is_observed(module: nn.Module) -> bool:
    return len(_observers) > 0 and id(module) in _observers


def report(module: nn.Module, seen: Pass) -> None:
    for observer in _observers.get(id(module), ()):
        observer(seen)


@contextmanager
def observing(module: nn.Module, observer: Observer) -> Iterator[None]:
    key = id(module)
    _observers[key] = (*_observers.get(key, ()), observer)
    try:
        yield
    finally:
        _observers[key] = tuple(other for other in _observers[key] if other is not observer)
        if not _observers[key]:
            del _observers[key]
