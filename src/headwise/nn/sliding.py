"""Fit a call that speaks of the whole sequence to the keys that a cache with a window still holds."""

import math

from torch import Tensor

from headwise.backends.call import TorchFramework
from headwise.masks.kinds import (
    Both,
    Dense,
    Documents,
    Either,
    KeyLengths,
    Mask,
    Padding,
    Window,
    check_counts,
    check_mask,
    leaves,
)
from headwise.masks.shapes import Numbers, Offset, is_integer
from headwise.nn.cache import KVCache
from headwise.nn.rotary import counted


def check_step(q: Tensor, k: Tensor, offset: Offset, length: int | Tensor) -> None:
    """Earlier queries would need keys that are gone."""
    is_new = offset is None or (is_integer(offset) and is_integer(length) and offset == length)
    if not is_new or q.shape[-2] != k.shape[-2]:
        raise ValueError(
            "a cache with a window takes a query for each new key, and places them itself: leave out offset. "
            f"Got {q.shape[-2]} queries, {k.shape[-2]} keys and offset={offset}"
        )


def narrowed(cache: KVCache, q: Tensor, mask: Mask | None, score_bias: Numbers | None) -> tuple[Mask, Tensor | None]:
    """The mask and bias of a step, over the keys held and the step's own."""
    assert cache.window is not None
    view = _View(TorchFramework(q), cache._first, cache._count + q.shape[-2])
    bias = None if score_bias is None else view.columns(view.framework.floats(score_bias, "score_bias"), "score_bias")
    # A step's own keys are all at hand. The window hides them too, or the result would depend on the steps' sizes.
    window = Window(cache.window, None)
    if mask is None:
        return window, bias
    if _reach(check_mask(mask)) <= cache.window:
        return view.mask(mask), bias
    if any(isinstance(leaf, Window) and leaf.before is not None for leaf in leaves(mask)):
        raise ValueError(f"the mask {mask} sees farther back than the {cache.window} keys that this cache holds")
    return view.mask(mask) & window, bias


class _View:
    """The last `count` keys of a sequence, from its place `first`. In a trace that is a tensor."""

    def __init__(self, framework: TorchFramework, first: int | Tensor, count: int) -> None:
        self.framework, self.first, self.count = framework, first, count

    def mask(self, mask: Mask) -> Mask:
        convert = self.framework.convert
        if isinstance(mask, (Both, Either)):
            return type(mask)(self.mask(mask.left), self.mask(mask.right))
        if isinstance(mask, Padding):
            return Padding(self.columns(convert(mask.keep, "padding"), "padding"))
        if isinstance(mask, Documents):
            return Documents(self.columns(convert(mask.ids, "documents"), "documents"))
        if isinstance(mask, Dense):
            return Dense(self.columns(convert(mask.flags, mask.name), mask.name), mask.true_blocks)
        if isinstance(mask, KeyLengths):
            counts = convert(mask.counts, "lengths")
            if not (is_integer(mask.counts) or isinstance(self.first, Tensor)):
                check_counts(self.framework.extremes(counts), "keys", self.first + self.count)
            return KeyLengths((counts - self.first).clamp(0, self.count))
        return mask

    def columns(self, array: Tensor, name: str) -> Tensor:
        if array.ndim == 0 or array.shape[-1] == 1:
            return array
        width = array.shape[-1]
        if not isinstance(self.first, Tensor) and width not in (self.count, self.first + self.count):
            raise ValueError(
                f"expected {name} for all {self.first + self.count} keys of the sequence, or for the last "
                f"{self.count}, which this step reads; got {list(array.shape)}"
            )
        return array.index_select(-1, counted(0, self.count, array.device) + (width - self.count))


def _reach(mask: Mask) -> float:
    """How many keys back a query may see."""
    if isinstance(mask, (Both, Either)):
        return (min if isinstance(mask, Both) else max)(_reach(mask.left), _reach(mask.right))
    return mask.before if isinstance(mask, Window) and mask.before is not None else math.inf
