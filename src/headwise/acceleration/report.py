"""Which parts of a model run on which path, and why."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from headwise.acceleration.accelerate import obstacle_of
from headwise.acceleration.encoder import FusedEncoder
from headwise.acceleration.parts import linears_of
from headwise.acceleration.shortcut import Shortcut, stand_ins_of
from headwise.acceleration.storage import settings_of
from headwise.models.adapters.encoders import is_encoder
from headwise.models.heads import unwrapped
from headwise.models.linear import Linear
from headwise.support.terminal import aligned


class Part(NamedTuple):
    name: str  # as in `named_modules`
    path: str  # "fused", "packed", "rounded" or "torch"
    precision: str
    reason: str  # why it is on PyTorch's operations, or why its last call was


class Parts(list[Part]):
    """Prints as a table, with one line for the parts that differ only in their layer."""

    def __repr__(self) -> str:
        rows = [("part", "path", "precision", "why")]
        rows += dict.fromkeys((re.sub(r"\b\d+\b", "*", part[0]) or "(the model)", *part[1:]) for part in self)
        return aligned(rows, ["left"] * 4)


def explain_model(model: nn.Module) -> Parts:
    """The path that each part of `model` takes in inference, as a list of (name, path, precision, reason).

    A "fused" encoder is one native call; "packed" is a projection or a feed-forward sublayer; "rounded" is an int8
    embedding table; and "torch" runs as in a patched model, for the reason given.
    """
    model = unwrapped(model)
    if settings_of(model) is None:
        return Parts([Part("", "torch", _dtype(model), obstacle_of(model) or "it has not been accelerated")])
    return Parts(_parts(model))


def _parts(model: nn.Module) -> Iterator[Part]:
    covered: set[nn.Module] = set()
    for name, module in model.named_modules():
        if module in covered:
            continue
        shortcut = next((each for each in stand_ins_of(module) if isinstance(each, Shortcut)), None)
        if shortcut is not None:
            covered.update(shortcut.passed_over())
            if (obstacle := shortcut.obstacle()) is not None:
                yield Part(name, "torch", _dtype(module), obstacle)
            else:
                detour = f"its last call ran on torch, as {shortcut.detour}" if shortcut.detour else ""
                yield Part(name, shortcut.path, shortcut.precision(), detour)
        elif is_encoder(module):
            obstacle = FusedEncoder(module, True).prepare() or "it could not be fused when it was accelerated"
            yield Part(name, "torch", _dtype(module), f"only its projections are packed, as {obstacle}")
        elif Linear(module).in_features and Linear(module).base is module:
            is_plain = linears_of(module) and "forward" not in vars(module)
            reason = (
                "it is an adapter, is empty, or came after accelerate" if is_plain else "it is not a plain projection"
            )
            yield Part(name, "torch", _dtype(module), reason)


def _dtype(module: nn.Module) -> str:
    return next((str(weight.dtype).removeprefix("torch.") for weight in module.parameters()), "float32")
