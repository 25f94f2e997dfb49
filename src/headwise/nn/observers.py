"""How attention modules show their queries and keys to whoever is recording."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from headwise.masks import Mask

# The id of each observed module's table of hooks. A copy of a module has another table, and so is not observed.
# torch.compile notices a change to this list, though not a new hook.
observed: list[int] = []


class Pass(NamedTuple):
    """One call of an attention module: `attention_weights(q, k, mask, **options)` gives its weights."""

    q: Tensor
    k: Tensor
    mask: Mask | None
    options: dict[str, Any]
    extends_cache: bool  # its queries follow those of the module's last pass
    first_key: int = 0  # how many earlier keys a sliding cache has dropped
    first_query: int | None = None  # where the queries start in the whole sequence, if the cache knows
    follows_gaps: bool = False  # tokens were taken from the middle of the cache since the last pass


class _PaddedInput(threading.local):
    length = 0  # of the batch that an observed nn.TransformerEncoder is running as a nested tensor


padded_input = _PaddedInput()


class Observer:
    """A forward pre-hook that does nothing when called. Being a hook stops fast paths from skipping the module."""

    def __init__(self, see: Callable[[Pass], None], applies: Callable[[], bool]) -> None:
        self.see, self.applies = see, applies

    def __call__(self, *_: object) -> None:
        pass


def is_observed(module: nn.Module) -> bool:
    return len(observed) > 0 and id(module._forward_pre_hooks) in observed and len(_observers(module)) > 0


def report(module: nn.Module, seen: Pass) -> None:
    for observer in _observers(module):
        observer.see(seen)


def _observers(module: nn.Module) -> list[Observer]:
    hooks = tuple(module._forward_pre_hooks.values())  # at once, as another thread may be adding one
    return [hook for hook in hooks if isinstance(hook, Observer) and hook.applies()]
