"""What a fast path runs: something built for modules in one state, and dropped when they change."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import nn

from headwise.acceleration.packing import Packer
from headwise.models.structure import Structure

SETTINGS = "_headwise_acceleration"  # on an accelerated model: the arguments that `accelerate` had

# What the core raises for arguments that it does not take. The module then converts them, or raises its usual error.
REFUSALS = (TypeError, ValueError, IndexError, BufferError)


class Materials(NamedTuple):
    """What an engine is built from."""

    structure: Callable[[], Structure]  # of a model that holds the module
    packer: Packer
    original: Callable[..., Any]  # the method whose place it takes


class Engine:
    """Building it, or calling it, raises Unsupported where only the module's own code gives the right answer."""

    path: ClassVar[str | None] = None  # as `explain_model` names it. None for one that computes nothing itself
    reads_own_code = False  # it finds out for itself what the user's own classes compute
    keeps_inner_paths = False  # the modules inside get fast paths too, for the calls that it cannot serve

    def __init__(self, module: nn.Module, materials: Materials) -> None:
        raise NotImplementedError

    @staticmethod
    def inner_modules(module: nn.Module) -> Sequence[nn.Module]:
        """Those whose work it does, or on whose code it relies."""
        return ()

    @staticmethod
    def tables_read_in_place(module: nn.Module) -> Sequence[nn.Module]:
        """Of those, the embedding tables of which it keeps no copy unless they are packed, so writes are no change."""
        return ()

    def check(self) -> None:
        """Raises Unsupported for a change that a guard cannot see."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError
