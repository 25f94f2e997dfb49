"""Run a module of the user's own on a copy, with their inputs or with inputs that are made up for it."""

import copy
import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from headwise.models.copies import Model, private_copy
from headwise.models.linear import Linear
from headwise.nn.cache import KVCache
from headwise.support.substitution import substituted

_SIZE = 4  # of the batch and of the length alike, so that either may come first


class Call(NamedTuple):
    """The arguments of one forward pass."""

    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = {}

    @classmethod
    def of(cls, inputs: object) -> "Call":
        if isinstance(inputs, Mapping):
            return cls((), dict(inputs))
        if not isinstance(inputs, Tensor | tuple):
            raise TypeError(
                f"inputs must be a tensor, a tuple of arguments or a dictionary of them; got {type(inputs).__name__}"
            )
        return cls(inputs if isinstance(inputs, tuple) else (inputs,))

    def run(self, module: nn.Module) -> Any:
        """The module may write into its arguments or draw random numbers, and the caller sees neither."""
        with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=[]):
            args, kwargs = substituted((self.args, dict(self.kwargs)), _unshared)
            return module(*args, **kwargs)


def sandbox(model: Model) -> Model:
    """A private copy whose pass cannot write into the original's buffers or caches."""
    twin = private_copy(model)
    with torch.inference_mode(False):
        for module in twin.modules():
            vars(module).update(substituted(vars(module), _unshared))
    return twin


def main_output(result: object) -> Tensor | None:
    """The logits if they are named, or else the first float tensor that is not a loss."""
    named = result if isinstance(result, Mapping) else {} if isinstance(result, Tensor) else _attributes(result)
    parts = tree_leaves([named.get("logits"), list(named.values()) or result])
    return next((part for part in parts if isinstance(part, Tensor) and part.is_floating_point() and part.ndim), None)


def made_up_call(module: nn.Module) -> Call | None:
    """Arguments that the module takes without raising, if any of a few usual kinds do.

    Checkpoints hold outputs for these, so a new kind must come after the others, and none may change.
    """
    twin = None
    for call in _guesses(module):
        twin = sandbox(module) if twin is None else twin
        with suppress(Exception), warnings.catch_warnings(action="ignore"):  # a wrong guess can cause anything
            call.run(twin)
            return call
    return None


def required_arguments(module: nn.Module) -> list[str]:
    return [
        each.name
        for each in inspect.signature(module.forward).parameters.values()
        if each.default is each.empty and each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]


def _guesses(module: nn.Module) -> Iterator[Call]:
    needed = required_arguments(module)
    for first in _inputs(module) if needed else ():
        for other in (first, None, 0) if needed[1:] else (None,):  # a target, an option or a starting position
            yield Call((first, *(None if "mask" in name else other for name in needed[1:])))


def _inputs(module: nn.Module) -> Iterator[Tensor]:
    weight = next((each for each in module.parameters() if each.is_floating_point()), torch.empty(0))
    if tables := [each.num_embeddings for each in module.modules() if isinstance(each, nn.Embedding)]:
        # Every table has these rows: on a GPU, a lookup out of range would end the process.
        yield (torch.arange(1, _SIZE**2 + 1, device=weight.device) * 7 % min(tables)).view(_SIZE, _SIZE)
    widths = (getattr(each, "embed_dim", 0) or Linear(each).in_features for each in module.modules())
    for width in list(dict.fromkeys(each for each in widths if each and isinstance(each, int)))[:2]:
        values = torch.arange(_SIZE**2 * width, dtype=torch.float64, device="cpu").square().sin()
        yield values.view(_SIZE, _SIZE, width).to(weight.device, weight.dtype)


def _attributes(result: object) -> Mapping[str, object]:
    return result._asdict() if hasattr(result, "_asdict") else getattr(result, "__dict__", {})


def _unshared(value: object) -> object:
    if isinstance(value, KVCache):
        return copy.deepcopy(value)
    return value.clone() if type(value) is Tensor else value
