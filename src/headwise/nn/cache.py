"""The keys and values that a layer keeps between decoding steps."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from headwise.backends.call import TorchFramework, is_eager, is_transformed
from headwise.masks.shapes import Numbers, element_kind

_FIRST_CAPACITY = 16


class Tokens(NamedTuple):
    """Keys or values."""

    held: Tensor  # [..., G, K, D]
    buffer: Tensor | None = None  # [..., G, capacity, D], whose start is `held`; it has no gradient


class Contents(NamedTuple):
    """What a cache holds. A layer stores new contents only once its call has succeeded."""

    keys: Tokens
    values: Tokens
    memory: tuple[Tensor, ...]  # the `key` and `value` that a fixed cache was made from; empty if it grows


class KVCache:
    """The projected keys and values of one layer. Pass the same cache to each of that layer's decoding steps.

    Args:
        fixed: True keeps the first call's keys and values for all later calls, as cross attention needs. False appends
            those of every call. By default a cache is fixed if its first call has a `key` other than its `query`.
    """

    def __init__(self, *, fixed: bool | None = None) -> None:
        self._fixed = fixed
        self._contents: Contents | None = None
        self._owner: int | None = None

    def __len__(self) -> int:
        return 0 if self._contents is None else self._contents.keys.held.shape[-2]

    def __repr__(self) -> str:
        return f"<KVCache of {len(self)} keys>"

    def __getstate__(self) -> dict[str, object]:
        # A copy gets no spare room, so it never writes where the original will.
        old = self._contents
        trimmed = None if old is None else Contents(Tokens(old.keys.held), Tokens(old.values.held), old.memory)
        return {**self.__dict__, "_contents": trimmed, "_owner": None}

    @property
    def keys(self) -> Tensor | None:
        """[..., G, K, D], after any rotary embedding; None before the first call."""
        return None if self._contents is None else self._contents.keys.held

    @property
    def values(self) -> Tensor | None:
        """[..., G, K, Dv]; None before the first call."""
        return None if self._contents is None else self._contents.values.held

    def reset(self) -> None:
        """Forget everything, ready for another sequence."""
        self._contents = self._owner = None

    def reorder(self, samples: Numbers) -> None:
        """Make sample i the old sample `samples[i]`, as beam search needs. Samples may repeat or be left out."""
        if element_kind(samples) not in ("int", "empty"):
            raise TypeError(f"reorder takes integers; got {element_kind(samples)}")
        if self._contents is None:
            return
        keys, values, memory = self._contents
        if keys.held.ndim < 4:
            raise ValueError("this cache was filled from unbatched input, so it has no samples to reorder")
        framework, count = TorchFramework(keys.held), keys.held.shape[0]
        index = framework.convert(samples, "samples")
        if index.ndim != 1:
            raise ValueError(f"expected one list of samples; got shape {list(index.shape)}")
        extremes = framework.extremes(index)
        if extremes is not None and (extremes[0] < 0 or extremes[1] >= count):
            raise ValueError(f"expected samples from 0 to {count - 1}; got {extremes[0]} to {extremes[1]}")
        memory = tuple(source.index_select(0, index) for source in memory)
        self._contents = Contents(_reordered(keys, index), _reordered(values, index), memory)

    def _recall(self, layer: object, key: Tensor | None, value: Tensor | None) -> Contents | None:
        """The fixed contents, if there are any, after checking that they belong to this layer and these inputs."""
        contents = self._contents
        if not torch.compiler.is_compiling() and self._owner not in (None, id(layer)):
            raise ValueError("this cache holds another layer's keys: give each layer a KVCache of its own")
        if contents is None or not contents.memory:
            return None
        if not (_same(key, contents.memory[0]) and _same(value, contents.memory[-1])):
            raise ValueError(
                "this cache holds the fixed memory of its first call, and `key` or `value` differs. Leave them out to "
                "use that memory, call reset() to start on a new one, or make a KVCache(fixed=False) to append"
            )
        return contents

    def _extended(self, k: Tensor, v: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Contents:
        """The contents with k and v added. Until they are stored, the cache reads as before."""
        if self._contents is None:
            fixed = not _is_view_of(query, key) if self._fixed is None else self._fixed
            memory = (key,) if value is key else (key, value)
            return Contents(Tokens(k.contiguous()), Tokens(v.contiguous()), memory if fixed else ())
        in_place = is_eager(k) and not is_transformed()
        return Contents(_appended(self._contents.keys, k, in_place), _appended(self._contents.values, v, in_place), ())

    def _store(self, layer: object, contents: Contents) -> None:
        self._contents = contents
        if not torch.compiler.is_compiling():
            self._owner = id(layer)


def _appended(tokens: Tokens, new: Tensor, in_place: bool) -> Tokens:
    held, buffer = tokens
    *leading, length, width = held.shape
    *new_leading, count, new_width = new.shape
    if new_leading != leading or new_width != width or new.device != held.device:
        raise ValueError(
            f"the cache holds {list(held.shape)} on {held.device}, which {list(new.shape)} on {new.device} cannot "
            "extend: reorder() changes the batch, and reset() starts again"
        )
    if new.dtype != held.dtype:
        raise TypeError(f"the cache holds {held.dtype}; got {new.dtype}")
    if not in_place:
        return Tokens(torch.cat([held, new], -2))
    end = length + count
    if buffer is None or end > buffer.shape[-2] or (buffer.is_inference() and not torch.is_inference_mode_enabled()):
        buffer = new.new_empty((*leading, max(end + end // 2, _FIRST_CAPACITY), width))
        buffer[..., :length, :] = held.detach()
    if torch.is_grad_enabled():
        return Tokens(_AppendInPlace.apply(held, new, buffer), buffer)
    buffer[..., length:end, :] = new
    return Tokens(buffer[..., :end, :], buffer)


class _AppendInPlace(torch.autograd.Function):
    """`cat([held, new], -2)` inside `buffer`. With a copy for each step, the graph would take quadratic memory."""

    @staticmethod
    def forward(ctx: Any, held: Tensor, new: Tensor, buffer: Tensor) -> Tensor:
        ctx.counts = length, count = held.shape[-2], new.shape[-2]
        buffer[..., length : length + count, :] = new
        # Later steps write only beyond this part. Through `data`, autograd does not take that for a change to it.
        return buffer[..., : length + count, :].data

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        held, new = upstream.split(ctx.counts, -2)
        return held, new.clone(), None  # a view would keep all of `upstream` alive


def _reordered(tokens: Tokens, index: Tensor) -> Tokens:
    if tokens.buffer is None or torch.is_grad_enabled():
        return Tokens(tokens.held.index_select(0, index))
    buffer = tokens.buffer.index_select(0, index)  # with its spare room, or the next step would copy it again
    return Tokens(buffer[..., : tokens.held.shape[-2], :], buffer)


def _is_view_of(query: Tensor, key: Tensor) -> bool:
    """Whether both are the same elements, as two slices x[:, t : t + 1] are."""
    if key is query or not (is_eager(key) and is_eager(query)) or key.is_meta or is_transformed():
        return key is query
    return key.data_ptr() == query.data_ptr() and key.shape == query.shape


def _same(given: object, held: Tensor) -> bool:
    if given is None or given is held:
        return True
    if not isinstance(given, Tensor) or given.shape != held.shape:
        return False
    if given.dtype != held.dtype or given.device != held.device:
        return False
    if torch.compiler.is_compiling():  # the values are not known yet, so the program compares them as it runs
        torch._check(torch.isclose(given, held, equal_nan=True).all().item())
    if not is_eager(given) or given.is_meta or is_transformed():
        return True
    return torch.equal(given, held) or torch.allclose(given, held, equal_nan=True)
