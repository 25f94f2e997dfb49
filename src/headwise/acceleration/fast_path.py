"""What takes the place of a module's method: an engine while that gives the same answer, and the method otherwise."""

import inspect
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import nn

from headwise.acceleration.attention import FusedDropIn, FusedLayer
from headwise.acceleration.engine import Engine, Materials
from headwise.acceleration.exporting import check_not_lost_in_export
from headwise.acceleration.fused import FusedStack
from headwise.acceleration.generate import generate_of
from headwise.acceleration.guard import GRADIENTS, HOOKED, TRAINING, Guard, context_obstacle
from headwise.acceleration.language_model import FusedLanguageModel
from headwise.acceleration.packing import Packer, Unsupported, check_weights
from headwise.acceleration.padding import LanguageModelHead, PoolingPipeline, PoolingTaskHead
from headwise.acceleration.projections import (
    PackedFeedForward,
    PackedInputs,
    PackedLinear,
    PackedOwnFeedForward,
    RoundedEmbedding,
)
from headwise.acceleration.torch_stacks import FusedTorchStack
from headwise.backends.cpu import core
from headwise.models.adapters.base_models import is_fusable, is_language_model, task_head_of
from headwise.models.adapters.sentence import gives_pooled_output, is_pipeline, wanting_pooled_output
from headwise.models.adapters.torch_stacks import is_torch_stack
from headwise.models.copies import is_frozen_copy
from headwise.models.edits import is_hooked
from headwise.models.heads import structure_of
from headwise.models.structure import Structure
from headwise.nn.layer import MultiHeadAttention
from headwise.nn.observers import is_observed

SomeEngine = TypeVar("SomeEngine", bound=Engine)

_building = threading.RLock()


@dataclass
class _State:
    """For the modules as the guard found them. Nothing is built until a call could be served."""

    kind: type[Engine]
    guard: Guard
    engine: Engine | None = None
    unsupported: str | None = None


class FastPath:
    """An attribute of `module`. A copy or a pickle says only where it stands, and builds its engine when it is called.

    A feed-forward module needs the `block` that holds it. One that the user wrote is its own.
    """

    is_fast_path = True  # so that a copy made for measuring leaves it out

    fallback_reason: str | None = None  # why the last call took the module's own code
    _state: _State | None = None
    _packer: Packer | None = None

    def __init__(self, module: nn.Module, method: str = "forward", block: nn.Module | None = None) -> None:
        self.module, self.method, self.block = module, method, block

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if not torch.compiler.is_compiling():
            try:
                result = self._engine()(*args, **kwargs)
            except Unsupported as reason:
                self.fallback_reason = str(reason)
            else:
                self.fallback_reason = None
                return result
        check_not_lost_in_export(self.module)
        return self.original(*args, **kwargs)

    def original(self, *args: object, **kwargs: object) -> Any:
        return getattr(type(self.module), self.method)(self.module, *args, **kwargs)

    @property
    def kind(self) -> type[Engine]:
        module = self.module
        if is_pipeline(module):
            return PoolingPipeline
        if self.block is not None:
            return PackedOwnFeedForward if self.block is module else PackedFeedForward
        if (fused := fused_kind(module)) is not None:
            return fused
        if is_language_model(module):
            return LanguageModelHead
        if task_head_of(module) is not None:
            return PoolingTaskHead
        if isinstance(module, nn.MultiheadAttention):
            return FusedDropIn if self.method == "forward" else PackedInputs
        return RoundedEmbedding if isinstance(module, nn.Embedding) else PackedLinear

    def prepare(self, structure: Structure | None = None) -> Engine:
        """Build now, or raise Unsupported. `structure` is that of a model which holds the module, if it is at hand."""
        if core.absence is not None:
            raise Unsupported(core.absence)
        return self._built(self._current_state(), structure)

    @property
    def guard(self) -> Guard:
        """As of the last call or `prepare`."""
        assert self._state is not None
        return self._state.guard

    @property
    def precision(self) -> str:
        return " and ".join(sorted(self._packer.precisions if self._packer else ())) or "float32"

    def _engine(self) -> Engine:
        if obstacle := TRAINING if self.module.training else context_obstacle():
            raise Unsupported(obstacle)
        # A gate or a recording changes the modules' attributes, and a new guard would cost more than many passes.
        if self._state is not None and self._state.guard.is_being_watched():
            raise Unsupported(HOOKED)
        if is_observed(self.module) and self.method == "forward":
            raise Unsupported(HOOKED)
        state = self._current_state()
        if obstacle := state.guard.obstacle():
            raise Unsupported(obstacle)
        if state.kind.path and state.guard.needs_gradients():
            raise Unsupported(GRADIENTS)
        engine = state.engine or self._built(state, None)
        engine.check()
        return engine

    def _current_state(self) -> _State:
        state = self._state
        if state is None or not state.guard.holds():
            kind = self.kind
            guard = Guard(self.module, self.method, kind.inner_modules(self.module), own_code=kind.reads_own_code)
            state = self._state = _State(kind, guard)
        return state

    def _built(self, state: _State, structure: Structure | None) -> Engine:
        with _building:
            if state.engine is None and state.unsupported is None:
                packer = Packer()
                try:
                    state.engine = self._build(
                        state, Materials(partial(self._describe, structure), packer, self.original)
                    )
                except (Unsupported, ValueError) as reason:  # the second for parts whose shapes do not fit
                    state.unsupported, packer = str(reason), Packer()
                self._packer = packer
        if state.engine is None:
            raise Unsupported(state.unsupported)
        return state.engine

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def _build(self, state: _State, materials: Materials) -> Engine:
        if (foreign := state.guard.foreign_code()) is not None:
            raise Unsupported(foreign)
        if state.kind.path:
            check_weights(state.guard.weights)
            if not is_frozen_copy(self.module):  # whose weights stay as they are, and are all views
                state.guard.follow_values(state.kind.tables_read_in_place(self.module))
        return state.kind(self.module, materials)

    def _describe(self, structure: Structure | None) -> Structure:
        return structure or structure_of(self.module if self.block is None else self.block)

    def __getstate__(self) -> dict[str, object]:
        return {"module": self.module, "method": self.method, "block": self.block}

    def __setstate__(self, state: dict[str, Any]) -> None:
        usual = "_linear" if isinstance(state["module"], nn.MultiheadAttention) else "forward"  # for older pickles
        self.module, self.method, self.block = state["module"], state.get("method", usual), state.get("block")

    # Libraries read a forward's signature to learn which arguments the model takes.

    @property
    def __wrapped__(self) -> Callable:
        return MethodType(getattr(type(self.module), self.method), self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return _bound_signature(getattr(type(self.module), self.method))

    def __getattr__(self, name: str) -> object:
        if name not in ("__name__", "__qualname__", "__code__", "__globals__", "__annotations__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)


@lru_cache
def _bound_signature(method: Callable) -> inspect.Signature:
    """`generate` asks for it five times in each call."""
    return inspect.signature(MethodType(method, ...))


def fused_kind(module: nn.Module) -> type[Engine] | None:
    """The engine that would run all of the module in one native call."""
    if isinstance(module, MultiHeadAttention):
        return FusedLayer
    return FusedTorchStack if is_torch_stack(module) else FusedStack if is_fusable(module) else None


class PipelineEntry(FastPath):
    """For `encode` or `predict`. It tells the pipeline's forward when the tokens' states will be thrown away."""

    def __call__(self, *args: object, **kwargs: object) -> Any:
        is_pooled = isinstance(self.module.forward, FastPath) and gives_pooled_output(self.module, args, kwargs)
        with wanting_pooled_output(is_pooled):
            return self.original(*args, **kwargs)


class GenerateEntry(FastPath):
    """For a language model's `generate`. It holds no engine: the loop asks the model's parts for theirs."""

    def _engine(self) -> Any:
        return generate_of(self.module, partial(language_model_of, self.module))


def language_model_of(model: nn.Module) -> FusedLanguageModel:
    """Raises Unsupported where, as things stand now, only a call of the model gives its logits."""
    if is_hooked([model]) or type(model).__call__ is not nn.Module.__call__:
        raise Unsupported(HOOKED)
    head = _engine_of(model, LanguageModelHead)
    stack, output_layer = _engine_of(head.encoders[0], FusedStack), head.output_layer
    projection = _engine_of(output_layer.linear.module, PackedLinear).projection
    return FusedLanguageModel(stack, projection, output_layer.scale, output_layer.bias, output_layer.softcap)


def _engine_of(module: nn.Module, kind: type[SomeEngine]) -> SomeEngine:
    fast_path = vars(module).get("forward")
    if not isinstance(fast_path, FastPath) or not isinstance(engine := fast_path._engine(), kind):
        raise Unsupported(f"its {type(module).__name__} is not accelerated")
    return engine


def fast_paths_of(module: nn.Module) -> list[FastPath]:
    return [value for value in vars(module).values() if isinstance(value, FastPath)]
