"""Which parts of a model run on which path, and why."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from torch import nn

from headwise.acceleration.accelerate import obstacle_of
from headwise.acceleration.fast_path import FastPath, fast_paths_of, fused_kind
from headwise.acceleration.fused import FusedStack
from headwise.acceleration.packing import Unsupported
from headwise.acceleration.padding import Pooling
from headwise.acceleration.parts import linears_of
from headwise.acceleration.storage import settings_of
from headwise.acceleration.torch_stacks import FusedTorchStack
from headwise.models.adapters.base_models import is_language_model
from headwise.models.adapters.transformers import model_in_pipeline
from headwise.models.copies import frozen_copy
from headwise.models.heads import unwrapped
from headwise.models.linear import Linear
from headwise.support.terminal import aligned

_LARGE = 1 << 20  # weights
_LARGE_SHARE = 0.01  # of a small model's weights


class Part(NamedTuple):
    name: str  # as in `named_modules`
    path: str  # "fused", "packed", "rounded" or "torch"
    precision: str
    reason: str  # why it is on PyTorch's operations, or why its last call was; and what a fused part does with padding


class Parts(list[Part]):
    """Prints as a table, with one line for the parts that differ only in their layer."""

    def __repr__(self) -> str:
        rows = [("part", "path", "precision", "why")]
        rows += dict.fromkeys((re.sub(r"\b\d+\b", "*", part[0]) or "(the model)", *part[1:]) for part in self)
        return aligned(rows, ["left"] * 4)


def explain_model(model: nn.Module) -> Parts:
    """The path that each part of `model` takes in inference, as a list of (name, path, precision, reason).

    A "fused" stack or attention layer is one native call, and a stack's reason says whether it skips padded positions;
    "packed" is a projection or a feed-forward sublayer; "rounded" is a packed embedding table; and "torch" runs as in
    a patched model. Every large weight lies in one of these parts.
    """
    model = unwrapped(model_in_pipeline(model))
    if settings_of(model) is None:
        return Parts([Part("", "torch", _dtype(model), obstacle_of(model) or "it has not been accelerated")])
    accounted_for: set[nn.Module] = set()
    return Parts([*_parts(model, accounted_for), *_large_weights_left(model, accounted_for)])


def _parts(model: nn.Module, covered: set[nn.Module]) -> Iterator[Part]:
    """It adds to `covered` the modules that its rows speak for."""
    pooled_by: dict[nn.Module, nn.Module] = {}
    for name, module in model.named_modules():
        if module in covered:
            continue
        fast_path = next(iter(fast_paths_of(module)), None)
        if fast_path is not None and fast_path.kind.path:
            part, inner = _fast_part(name, fast_path, pooled_by.get(module)), fast_path.kind.inner_modules(module)
            covered.update([module], () if part.path == "torch" and any(map(fast_paths_of, inner)) else inner)
            yield part
        elif fast_path is not None:
            with suppress(Unsupported):
                if isinstance(engine := fast_path.prepare(), Pooling):
                    pooled_by |= dict.fromkeys(engine.encoders, module)
        elif (kind := fused_kind(module)) is not None:
            left = "its parts run one by one" if kind is FusedTorchStack else "only its projections are packed"
            yield Part(name, "torch", _dtype(module), f"{left}, as {_why_not_fused(module)}")
        elif Linear(module).in_features and Linear(module).base is module:
            is_plain = linears_of(module) and "forward" not in vars(module)
            reason = (
                "it is an adapter, is empty, or came after accelerate" if is_plain else "it is not a plain projection"
            )
            covered.add(module)
            yield Part(name, "torch", _dtype(module), reason)


def _large_weights_left(model: nn.Module, covered: set[nn.Module]) -> Iterator[Part]:
    known = {id(weight) for module in covered for weight in module.parameters(recurse=False)}
    large = min(_LARGE, _LARGE_SHARE * sum(weight.numel() for weight in model.parameters()))
    for name, module in model.named_modules():
        is_table = isinstance(module, nn.Embedding)
        weights = [(key, each) for key, each in module.named_parameters(recurse=False) if id(each) not in known]
        if keys := [key for key, each in weights if each.ndim > 1 and each.numel() >= (_LARGE if is_table else large)]:
            known.update(id(each) for _, each in weights)
            reason = f"{type(module).__name__} computes with its {' and '.join(keys)} itself, and not as a projection"
            yield Part(name, "torch", _dtype(module), "its rows are read where they lie" if is_table else reason)


def _fast_part(name: str, fast_path: FastPath, pooled_by: nn.Module | None) -> Part:
    try:
        engine = fast_path.prepare()
        if (obstacle := fast_path.guard.obstacle()) is not None:
            raise Unsupported(obstacle)
    except Unsupported as reason:
        return Part(name, "torch", _dtype(fast_path.module), str(reason))
    instead = "was not fused" if engine.keeps_inner_paths else "ran on torch"
    notes = [f"its last call {instead}, as {fast_path.fallback_reason}"] if fast_path.fallback_reason else []
    if isinstance(engine, FusedTorchStack) or (isinstance(engine, FusedStack) and engine.has_padding_to_skip):
        notes.append(_padding_note(engine.skip_padding, pooled_by))
    if fast_path.guard.hashed_weights():
        notes.append("some weights are read again at each call, as a view, an output's graph or a process holds them")
    return Part(name, str(engine.path), fast_path.precision, "; ".join(notes))


def _padding_note(skip_padding: bool | None, pooled_by: nn.Module | None) -> str:
    if skip_padding is not None:
        return f"it {'skips' if skip_padding else 'computes'} padded positions, as skip_padding={skip_padding}"
    if pooled_by is not None and is_language_model(pooled_by):
        return "it skips padded positions in generate, and computes them where their logits are returned"
    if pooled_by is not None:
        return f"it skips padded positions, which {type(pooled_by).__name__} does not read"
    return "it computes padded positions: if nothing reads them, pass skip_padding=True"


def _why_not_fused(encoder: nn.Module) -> str:
    """It is tried on a copy without fast paths, since those of its projections would count against it."""
    try:
        FastPath(frozen_copy(encoder)).prepare()
    except Unsupported as reason:
        return str(reason)
    return "it could not be fused when it was accelerated"


def _dtype(module: nn.Module) -> str:
    return next((str(weight.dtype).removeprefix("torch.") for weight in module.parameters()), "float32")
