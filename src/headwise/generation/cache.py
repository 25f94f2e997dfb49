"""A transformers cache whose keys and values lie in the core's pages.

Each of its layers is one of transformers' own, in one of two states. A fused stack moves a layer into pages. Anything
else that reads or writes its keys moves it back into tensors, and from then on it is a stock layer in every respect.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, EncoderDecoderCache

from headwise.backends.cpu import packed, specs

# On a layer whose tensors have zeros for what its short heads dropped: those heads, and the fewest slots to crop it to.
_DROPPED = "dropped_by_short_heads"


class PagedCache(DynamicCache):
    """What a fused decoder returns. Copies, beams and repeats of a text share its pages until they add to them."""

    layers: list[Any]

    @property
    def nbytes(self) -> int:
        """The memory that its keys and values take."""
        return sum(map(_bytes, self.layers))

    def crop(self, tokens_to_remove: int) -> None:
        """Short heads are asked first, and windows go next, as only those can refuse."""
        slots = self.get_seq_length() + int(tokens_to_remove)
        if any(0 < slots < vars(layer)[_DROPPED][1] for layer in self.layers if _DROPPED in vars(layer)):
            raise ValueError(f"cannot crop to {slots} tokens: the next would see keys that a short head has dropped")
        short = (layer for layer in self.layers if isinstance(layer, PagedLayer) and layer.pages.spec.short_heads)
        for layer in islice(short, 1):
            copy.copy(layer).crop(tokens_to_remove)
        for layer in sorted(self.layers, key=attrgetter("is_sliding"), reverse=True):
            layer.crop(tokens_to_remove)
            if slots <= 0:
                vars(layer).pop(_DROPPED, None)

    def reset(self) -> None:
        super().reset()
        for layer in self.layers:
            vars(layer).pop(_DROPPED, None)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        """Beam search does this at each step, so the indices are read once for all layers."""
        texts = None
        for layer in self.layers:
            if isinstance(layer, PagedLayer):
                texts = texts or _chosen(layer.pages, indices)
                layer.pages = layer.pages.select(texts)
            else:
                layer.batch_select_indices(indices)


class PagedEncoderDecoderCache(EncoderDecoderCache):
    """What a fused decoder with cross attention returns. Both of its halves are paged."""

    @property
    def nbytes(self) -> int:
        """The memory that its keys and values take."""
        halves: tuple[Any, ...] = self.self_attention_cache, self.cross_attention_cache
        return sum(_bytes(layer) for half in halves for layer in half.layers)


def _as_tensors(name: str) -> property:
    """An attribute that only a stock layer has."""
    return property(
        lambda layer: getattr(layer.unpage(), name), lambda layer, value: setattr(layer.unpage(), name, value)
    )


class PagedLayer(DynamicLayer):
    """Overrides what can be done on pages. The inherited methods reach for `keys`, and so turn the layer stock."""

    pages: packed.Cache
    dense_dtype: torch.dtype
    first_slot: int  # those before it were gone when it was paged
    stock_class: type[DynamicLayer] = DynamicLayer

    keys, values = _as_tensors("keys"), _as_tensors("values")

    def get_seq_length(self) -> int:
        return self.pages.slots

    def crop(self, tokens_to_remove: int) -> None:
        if (count := int(tokens_to_remove)) > 0:
            raise ValueError(f"crop takes minus the number of tokens to remove; got {count}")
        slots = max(0, self.pages.slots + count)
        if count and self.first_slot and slots - self.sliding_window + 1 < self.first_slot:  # type: ignore[attr-defined]
            raise ValueError(f"cannot crop to {slots} tokens: the next would see keys that the window has dropped")
        self.pages.crop(slots)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self.pages = self.pages.select(_chosen(self.pages, indices))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self.pages.spec.texts, device="cpu").repeat_interleave(repeats))

    def unpage(self) -> DynamicLayer:
        layer: Any = self
        layer.__dict__, layer.__class__ = self._stock_state(), self.stock_class
        return layer

    def _stock_state(self) -> dict[str, Any]:
        state = dict(vars(self))
        pages, dtype, first = (state.pop(name) for name in ("pages", "dense_dtype", "first_slot"))
        count = pages.slots - first
        if "sliding_window" in state:
            state["cumulative_length"] = pages.slots
            if pages.spec.window is not None or not state["record_past"]:
                count = min(count, state["sliding_window"] - 1)
        if pages.spec.short_heads and (fewest := max(_fewest_slots(pages), state.get(_DROPPED, (None, 0))[1])):
            state[_DROPPED] = tuple(pages.spec.short_heads), fewest
        keys, values = pages.read(count, dtype)
        if not pages.spec.kv_heads:  # an emptied layer runs one placeholder head
            keys, values = (keys.new_zeros(len(keys), 1, *keys.shape[2:]) for _ in range(2))
        return state | {"keys": keys, "values": values}

    def __copy__(self) -> "PagedLayer":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), pages=self.pages.select(range(self.pages.spec.texts)))
        return twin

    def __deepcopy__(self, _: object) -> "PagedLayer":
        return copy.copy(self)

    def __reduce_ex__(self, _: object) -> tuple:
        return object.__new__, (self.stock_class,), self._stock_state()


class PagedWindowLayer(PagedLayer, DynamicSlidingWindowLayer):
    stock_class = DynamicSlidingWindowLayer

    cumulative_length = property(PagedLayer.get_seq_length, _as_tensors("cumulative_length").fset)


_PAGED = {kind: paged for paged in (PagedLayer, PagedWindowLayer) for kind in (paged, paged.stock_class)}
_IN_HALVES = PagedEncoderDecoderCache, EncoderDecoderCache


def empty_cache(config: Any, *, crosses: bool) -> Any:
    """For a decoder with this config. One with cross attention has no windows, and gains layers as they run."""
    return PagedEncoderDecoderCache(PagedCache(), PagedCache()) if crosses else PagedCache(config=config)


def forked(cache: Any) -> Any:
    """A cache that holds the same keys, and grows apart from this one. It raises TypeError for another kind."""
    twin = copy.copy(cache)
    if type(cache) in _IN_HALVES:
        halves = forked(cache.self_attention_cache), forked(cache.cross_attention_cache)
        (twin.self_attention_cache, twin.cross_attention_cache), twin.is_updated = halves, dict(cache.is_updated)
    else:
        twin.layers = list(map(copy.copy, _layers_of(cache)))
    return twin


@contextmanager
def extending(
    cache: Any, wanted: Sequence[specs.CacheSpec], dtype: torch.dtype, *, in_chunks: bool
) -> Iterator[tuple[packed.Cache, ...]]:
    """The pages of each layer, for a stack to add to. If the block raises, the cache is left as it was.

    It raises TypeError or ValueError for a cache that is not as the stack's model makes them. `dtype` is the model's.
    """
    layers = _enough_layers(cache, len(wanted))
    paged = [_paged(layer, spec, dtype) for layer, spec in zip(layers[: len(wanted)], wanted, strict=True)]
    if in_chunks:  # a window frees what earlier chunks added, so those cannot be cropped away
        paged = list(map(copy.copy, paged))
    pages, past = tuple([layer.pages for layer in paged]), paged[0].pages.slots
    try:
        yield pages
    except BaseException:  # Ctrl-C is raised only once the core has added its slots
        for each in () if in_chunks else pages:
            if each.slots > past:
                each.crop(past)
        raise
    if paged != cache.layers:
        _move_in(cache, layers, paged)


def source_pages(cache: Any, wanted: Sequence[specs.CacheSpec], dtype: torch.dtype) -> tuple[packed.Cache, ...] | None:
    """An encoder's keys and values in each layer, or None before they are projected. It raises as `extending` does."""
    if type(cache) not in _IN_HALVES:
        raise TypeError(f"it was given a {type(cache).__name__} that is not a plain EncoderDecoderCache")
    layers = _enough_layers(cache.cross_attention_cache, len(wanted))
    are_updated = set(map(bool, map(cache.is_updated.get, range(len(wanted)))))
    if are_updated == {True}:
        return tuple([_paged(layer, spec, dtype).pages for layer, spec in zip(layers, wanted, strict=False)])
    if are_updated != {False} or any(layer.get_seq_length() for layer in layers):
        raise ValueError("its cache holds an encoder's keys that are not those of every layer")
    return None


def holds_source(cache: Any, pages: Sequence[packed.Cache]) -> bool:
    """Whether these very pages are in it."""
    held = [vars(layer).get("pages") for layer in cache.cross_attention_cache.layers]
    return held[: len(pages)] == list(pages)


def hold_source(cache: Any, pages: Sequence[packed.Cache], dtype: torch.dtype) -> None:
    layers = _enough_layers(cache.cross_attention_cache, len(pages))
    twins = [_twin(layer, each, dtype, 0) for layer, each in zip(layers, pages, strict=False)]
    _move_in(cache.cross_attention_cache, layers, twins)
    cache.is_updated.update(dict.fromkeys(range(len(pages)), True))
    cache.__class__ = PagedEncoderDecoderCache


def _move_in(cache: Any, layers: list[Any], paged: Sequence[PagedLayer]) -> None:
    """The cache and its layers stay the objects that they were."""
    for layer, twin in zip(layers, paged, strict=False):
        layer.__dict__, layer.__class__ = vars(twin), type(twin)
    cache.layers, cache.__class__ = layers, PagedCache


def _enough_layers(cache: Any, count: int) -> list[Any]:
    layers = _layers_of(cache)
    if len(layers) >= count:
        return layers
    if cache.layer_class_to_replicate is not DynamicLayer:
        raise ValueError(f"its cache has {len(layers)} layers, and not {count}")
    return layers + [DynamicLayer() for _ in range(len(layers), count)]


def _layers_of(cache: Any) -> list[Any]:
    """Those of a cache that does nothing of its own as it is updated."""
    is_plain = type(cache) in (PagedCache, DynamicCache) and not cache.offloading and "update" not in vars(cache)
    if not is_plain or not _PAGED.keys() >= set(map(type, cache.layers)):
        raise TypeError(f"it was given a {type(cache).__name__} that is not a plain DynamicCache")
    return cache.layers


def _paged(layer: Any, spec: specs.CacheSpec, dtype: torch.dtype) -> PagedLayer:
    """The layer itself if it has such pages, and else a twin that has."""
    state = layer.__dict__
    if "update" in state:
        raise TypeError("a layer of its cache has an `update` of its own")
    if "sliding_window" in state and state["sliding_window"] - 1 != spec.window:
        raise ValueError("its cache has another window than its attention")
    if spec.window is not None and state.get("record_past", True):  # then stock keeps every key
        spec = spec._replace(window=None)
    if (short_heads := spec.short_heads) and state.get("record_past"):
        spec = spec._replace(short_heads=None)
    if "pages" in state:
        if state["pages"].spec == spec and state["dense_dtype"] is dtype:
            return layer
        state = layer._stock_state()
    if _DROPPED in state and state[_DROPPED][0] != short_heads:  # no refusal, as no other path could do better
        raise RuntimeError("this cache has dropped tokens for short heads that have changed since: start a new one")

    pages, first, keys, values = packed.Cache(spec), 0, state["keys"], state["values"]
    if layer.get_seq_length():
        if torch.is_grad_enabled() and (keys.requires_grad or values.requires_grad):
            raise ValueError("gradients were needed for its cache")
        if not keys.dtype == values.dtype == dtype or not keys.is_cpu:
            raise TypeError(f"its cache holds {keys.dtype} on {keys.device}")
        keys, values = (each.detach()[:, : None if spec.kv_heads else 0] for each in (keys, values))
        if first := layer.get_seq_length() - keys.shape[2]:
            dropped = keys.new_zeros(()).expand(*keys.shape[:2], first, keys.shape[3])
            pages.append(dropped, dropped)
        pages.append(keys, values)
    twin = _twin(layer, pages, dtype, first)
    if _DROPPED in state:
        vars(twin)[_DROPPED] = state[_DROPPED]
    return twin


def _fewest_slots(pages: packed.Cache) -> int:
    """That it can be cropped to, a slot at a time."""
    trial = pages.select(range(pages.spec.texts))
    with suppress(ValueError):
        while trial.slots:
            trial.crop(trial.slots - 1)
    return trial.slots


def _twin(layer: Any, pages: packed.Cache, dtype: torch.dtype, first_slot: int) -> PagedLayer:
    twin = object.__new__(_PAGED[type(layer)])
    vars(twin).update((name, value) for name, value in vars(layer).items() if name not in ("keys", "values"))
    vars(twin).update(pages=pages, dense_dtype=dtype, first_slot=first_slot)
    vars(twin).update(is_initialized=True, device=torch.device("cpu"))
    return twin


def _chosen(pages: packed.Cache, indices: Tensor) -> list[int]:
    return torch.arange(pages.spec.texts, device="cpu")[indices].tolist()


def _bytes(layer: DynamicLayer) -> int:
    if isinstance(layer, PagedLayer):
        return layer.pages.nbytes
    return sum(each.nbytes for each in (layer.keys, layer.values) if each is not None)
