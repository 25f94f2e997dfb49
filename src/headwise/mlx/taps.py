"""How a layer shows its passes to whoever records or gates its heads. MLX's modules have no hooks."""

import copy
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import mlx.core as mx
from mlx import nn

from headwise.masks import Mask


class Pass(NamedTuple):
    """One call of a layer: `attention_weights(q, k, mask, **options)` gives its weights."""

    q: mx.array
    k: mx.array
    mask: Mask | None
    options: dict[str, Any]


Visit = Callable[[Pass, mx.array], mx.array]  # from the heads' outputs [B, ..., H, Q, Dv] to those to hand on


class _Block(NamedTuple):
    visits: dict[int, Visit]  # by the id of their layer, so that a copy of it is not tapped
    thread: int | None
    reaches_twins: bool


_blocks: dict[object, _Block] = {}
_lock = threading.Lock()
_was_compiling = False


def tapped(layer: nn.Module, seen: Pass, heads: mx.array) -> mx.array:
    for visits, thread, reaches_twins in list(_blocks.values()):  # outer blocks first, as in torch
        key = getattr(layer, "_twin_of", id(layer)) if reaches_twins else id(layer)
        if key in visits and thread in (None, threading.get_ident()):
            heads = visits[key](seen, heads if heads.ndim > 3 else heads[None]).reshape(heads.shape)
    return heads


def twin_of(model: nn.Module) -> nn.Module:
    """A private copy in eval mode, which shares the arrays' memory. The model's gates hold in it too."""
    twin = copy.deepcopy(model)
    for own, original in zip(twin.modules(), model.modules(), strict=True):
        own._twin_of = id(original)
    twin.eval()
    return twin


def call_with(model: nn.Module, inputs: object) -> Any:
    """`inputs` is one argument, a tuple of them, or a mapping of keyword arguments."""
    return model(**inputs) if isinstance(inputs, Mapping) else model(*inputs if isinstance(inputs, tuple) else [inputs])


def is_tapped(layer: nn.Module) -> bool:
    return any(id(layer) in block.visits for block in list(_blocks.values()))


@contextmanager
def tapping(visits: Iterable[tuple[nn.Module, Visit]], *, local: bool, reaches_twins: bool = False) -> Iterator[None]:
    """A compiled function would skip the visits, or keep them after the block, so compiling is off within it."""
    global _was_compiling
    key, pairs = object(), list(visits)  # which keeps the layers alive, and their ids theirs
    try:
        with _lock:
            if not _blocks:
                _was_compiling = _is_compiling()
            thread = threading.get_ident() if local else None
            _blocks[key] = _Block({id(layer): visit for layer, visit in pairs}, thread, reaches_twins)
            mx.disable_compile()
        yield
    finally:
        with _lock:
            _blocks.pop(key, None)
            if _was_compiling and not _blocks:
                mx.enable_compile()


def _is_compiling() -> bool:
    """MLX does not say. A compiled function runs its Python only once."""
    runs: list[None] = []

    @mx.compile
    def counted(x: mx.array) -> mx.array:
        runs.append(None)
        return x

    counted(counted(mx.array(0)))
    return len(runs) == 1
