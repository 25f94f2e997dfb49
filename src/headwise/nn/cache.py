"""The keys and values that a layer keeps between decoding steps."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from headwise.backends.call import TorchFramework, is_eager, is_transformed
from headwise.shapes import element_kind

_FIRST_CAPACITY = 16


class Contents(NamedTuple):
    """What a cache holds. A layer stores new contents only once its call has succeeded."""

    key_buffer: Tensor  # [..., G, capacity, D]
    value_buffer: Tensor  # [..., G, capacity, Dv]
    length: int
    memory: tuple[Tensor, ...]  # the `key` and `value` that a fixed cache was made from; empty if it grows

    def keys(self) -> Tensor:  # not a property, which torch 2.10 cannot compile on a named tuple
        return self.key_buffer[..., : self.length, :]

    def values(self) -> Tensor:
        return self.value_buffer[..., : self.length, :]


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
        return 0 if self._contents is None else self._contents.length

    def __repr__(self) -> str:
        return f"<KVCache of {len(self)} keys>"

    def __getstate__(self) -> dict[str, Any]:
        # A copy gets no spare room, so it never writes where the original will.
        held = self._contents
        trimmed = None if held is None else held._replace(key_buffer=held.keys(), value_buffer=held.values())
        return {**self.__dict__, "_contents": trimmed, "_owner": None}

    @property
    def keys(self) -> Tensor | None:
        """[..., G, K, D], after any rotary embedding; None before the first call."""
        return None if self._contents is None else self._contents.keys()

    @property
    def values(self) -> Tensor | None:
        """[..., G, K, Dv]; None before the first call."""
        return None if self._contents is None else self._contents.values()

    def reset(self) -> None:
        """Forget everything, ready for another sequence."""
        self._contents = self._owner = None

    def reorder(self, samples: Any) -> None:
        """Make sample i the old sample `samples[i]`, as beam search needs. Samples may repeat or be left out."""
        if element_kind(samples) not in ("int", "empty"):
            raise TypeError(f"reorder takes integers; got {element_kind(samples)}")
        held = self._contents
        if held is None:
            return
        if held.key_buffer.ndim < 4:
            raise ValueError("this cache was filled from unbatched input, so it has no samples to reorder")
        framework, count = TorchFramework(held.key_buffer), held.key_buffer.shape[0]
        index = framework.convert(samples, "samples")
        if index.ndim != 1:
            raise ValueError(f"expected one list of samples; got shape {list(index.shape)}")
        extremes = framework.extremes(index)
        if extremes is not None and (extremes[0] < 0 or extremes[1] >= count):
            raise ValueError(f"expected samples from 0 to {count - 1}; got {extremes[0]} to {extremes[1]}")
        self._contents = Contents(
            held.key_buffer.index_select(0, index),
            held.value_buffer.index_select(0, index),
            held.length,
            tuple(source.index_select(0, index) for source in held.memory),
        )

    def _recall(self, layer: object, key: Tensor | None, value: Tensor | None) -> Contents | None:
        """The fixed contents, if there are any, after checking that they belong to this layer and these inputs."""
        held = self._contents
        if not torch.compiler.is_compiling() and self._owner not in (None, id(layer)):
            raise ValueError("this cache holds another layer's keys: give each layer a KVCache of its own")
        if held is None or not held.memory:
            return None
        if not (_same(key, held.memory[0]) and _same(value, held.memory[-1])):
            raise ValueError(
                "this cache holds the fixed memory of its first call, and `key` or `value` differs. Leave them out to "
                "use that memory, call reset() to start on a new one, or make a KVCache(fixed=False) to append"
            )
        return held

    def _extended(self, k: Tensor, v: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Contents:
        """The contents with k and v added. Until they are stored, the cache reads as before."""
        held = self._contents
        if held is None:
            fixed = not _is_view_of(query, key) if self._fixed is None else self._fixed
            memory = (key,) if value is key else (key, value)
            return Contents(k.contiguous(), v.contiguous(), k.shape[-2], memory if fixed else ())
        return Contents(
            _appended(held.key_buffer, held.length, k),
            _appended(held.value_buffer, held.length, v),
            held.length + k.shape[-2],
            (),
        )

    def _store(self, layer: object, contents: Contents) -> None:
        self._contents = contents
        if not torch.compiler.is_compiling():
            self._owner = id(layer)


def _appended(buffer: Tensor, length: int, new: Tensor) -> Tensor:
    if new.shape[:-2] != buffer.shape[:-2] or new.shape[-1] != buffer.shape[-1] or new.device != buffer.device:
        raise ValueError(
            f"the cache holds {[*buffer.shape[:-2], length, buffer.shape[-1]]} on {buffer.device}, which "
            f"{list(new.shape)} on {new.device} cannot extend: reorder() changes the batch, and reset() starts again"
        )
    if new.dtype != buffer.dtype:
        raise TypeError(f"the cache holds {buffer.dtype}; got {new.dtype}")
    if torch.is_grad_enabled() or not is_eager(new) or is_transformed():  # writing in place would spoil earlier steps
        return torch.cat([buffer[..., :length, :], new], -2)
    end = length + new.shape[-2]
    if end == length:  # even an empty write would count as a change to a tensor that autograd has saved
        return buffer
    if end > buffer.shape[-2] or (buffer.is_inference() and not torch.is_inference_mode_enabled()):
        grown = new.new_empty((*new.shape[:-2], max(end + end // 2, _FIRST_CAPACITY), new.shape[-1]))
        grown[..., :length, :] = buffer[..., :length, :]
        buffer = grown
    buffer[..., length:end, :] = new
    return buffer


def _is_view_of(query: Tensor, key: Tensor) -> bool:
    """Whether both are the same elements, as two slices x[:, t : t + 1] are."""
    if key is query or not (is_eager(key) and is_eager(query)) or key.is_meta or is_transformed():
        return key is query
    return key.data_ptr() == query.data_ptr() and key.shape == query.shape


def _same(given: Any, held: Tensor) -> bool:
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
