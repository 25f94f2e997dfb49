"""Attention weights in the forms that people have them, from any framework and without importing one."""

from collections.abc import Mapping
from typing import Any, Protocol, cast

import numpy as np

from headwise.models.names import Head, parse_head

_OUTPUT_STACKS = {
    "attentions": "",
    "encoder_attentions": "encoder",
    "decoder_attentions": "decoder",
    "cross_attentions": "cross",
}
_NO_WEIGHTS = (
    "there are no attention weights here. Fast attention returns none: pass the model and its inputs to view, "
    "or the maps that headwise.record gives"
)


class Array(Protocol):
    """NumPy's, torch's or MLX's."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def ndim(self) -> int: ...
    def __getitem__(self, index: Any, /) -> "Array": ...


def to_numpy(array: Any) -> np.ndarray:
    if hasattr(array, "detach"):  # torch
        array = array.detach().cpu()
        return (array.float() if "bfloat16" in str(array.dtype) else array).numpy()
    if "mlx.core.bfloat16" in str(getattr(array, "dtype", "")):
        array = array.astype(array.__array_namespace__().float32)
    return np.asarray(array)


def split_heads(source: object, *, samples: int | None) -> dict[Head, Array]:
    """Each head's [B, Q, K] weights, still in their own framework. `samples` tells [B, H, Q, K] from [L, H, Q, K]."""
    if source is None:
        raise ValueError(_NO_WEIGHTS)
    if not isinstance(source, Mapping):
        maps = _split_stack("", source, samples)
    elif hasattr(source, "to_tuple") or any(key in _OUTPUT_STACKS for key in source):  # a transformers output
        maps = {}
        for key, stack in _OUTPUT_STACKS.items():
            maps |= _split_stack(stack, source[key], samples) if key in source and source[key] is not None else {}
    else:
        maps = {parse_head(head): _of_rank(_as_array(weights), 3, f"head {head}") for head, weights in source.items()}
    if not maps:
        raise ValueError(_NO_WEIGHTS)
    return maps


def _split_stack(stack: str, source: object, samples: int | None) -> dict[Head, Array]:
    if isinstance(source, list | tuple) and all(layer is None or getattr(layer, "shape", ()) for layer in source):
        layers = list(source)
    elif isinstance(source, tuple) and all(isinstance(step, tuple) and hasattr(step[0], "shape") for step in source):
        raise ValueError("these are the pieces of each step of generate: run it inside headwise.record to join them")
    else:
        array = _as_array(source)
        has_layers = array.ndim >= 5 or (array.ndim == 4 and _starts_with_layers(array, samples))
        layers = [array[number] for number in range(array.shape[0])] if has_layers else [array]
    maps: dict[Head, Array] = {}
    for number, layer in enumerate(layers):
        if layer is not None:
            layer = _of_rank(layer, 4, "a layer")
            maps |= {Head(stack, number, index): layer[:, index] for index in range(layer.shape[1])}
    return maps


def _starts_with_layers(array: object, samples: int | None) -> bool:
    """Of four axes. Where no tokens say, a torch or MLX array is a batch, as every attention function gives."""
    return isinstance(array, np.ndarray) if samples is None else samples == 1


def guessed_axes(source: object, samples: int | None) -> list[str]:
    """A note for the page, if nothing told what the first of four axes counts."""
    shape: tuple[int, ...] = getattr(source, "shape", ())
    if samples is not None or len(shape) != 4 or shape[0] == 1:
        return []
    if _starts_with_layers(source, None):
        return [f"first axis read as {shape[0]} layers: for samples, view [weights]"]
    return [f"first axis read as {shape[0]} samples: for layers, view list(weights)"]


def _as_array(source: object) -> Array:
    if hasattr(source, "shape"):
        return cast("Array", source)
    if not isinstance(source, list | tuple):
        raise TypeError(f"view takes a model, a model's name, or attention weights, not {type(source).__name__}")
    try:
        return np.asarray(source, dtype=float)
    except (ValueError, TypeError):
        raise ValueError("attention weights in lists must be numbers, in rows of equal length") from None


def _of_rank(array: Array, rank: int, what: str) -> Array:
    if not 1 <= array.ndim <= rank:
        shapes = " or ".join(["[K]", "[Q, K]", *(["[B, Q, K]"] if rank == 3 else ["[H, Q, K]", "[B, H, Q, K]"])])
        raise ValueError(f"the weights of {what} must be {shapes}, not {list(array.shape)}")
    return array[(None,) * (rank - array.ndim)] if array.ndim < rank else array
