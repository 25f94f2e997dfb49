"""The keys and values that cross attention reads: projected from an encoder's states once, and kept in the cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import accumulate

import torch
from torch import Tensor

from headwise.acceleration.packing import Unsupported
from headwise.backends.cpu import packed
from headwise.models.adapters.calls import Inputs

Pages = tuple[packed.Cache, ...]  # of each block


class Sources:
    """For one stack."""

    def __init__(self, stack: packed.Stack, dtype: torch.dtype) -> None:
        from headwise.generation import cache  # which needs transformers

        self._stack, self._dtype, self._caches, self._specs = stack, dtype, cache, lru_cache(1)(stack.source_specs)

    @contextmanager
    def reading(self, inputs: Inputs) -> Iterator[tuple[Pages, Tensor | None]]:
        """The pages and their mask. Unless the block raises, the call's cache holds them afterwards."""
        if inputs.source is None:
            raise Unsupported("it was given no states of an encoder")
        (states, keep), cache = inputs.source, inputs.cache
        if keep is not None and keep.dtype is not torch.int64:
            keep = keep.bool()
        pages = None if cache is None else self._caches.source_pages(cache, self._specs(inputs.texts), self._dtype)
        if pages is not None and self._caches.holds_source(cache, pages):
            yield pages, keep
            return
        # Stock may then attend to the padding, for which there are no pages.
        if keep is not None and not keep.any(1).all():
            raise Unsupported("its encoder's mask hides all of a text")
        pages = pages or self._project(states, keep)
        yield pages, keep
        if cache is not None:
            self._caches.hold_source(cache, pages, self._dtype)

    def _project(self, states: Tensor, keep: Tensor | None) -> Pages:
        """`generate` repeats each text for its beams or samples, and those copies share one projection."""
        if states.dtype != self._dtype or (keep is not None and keep.shape != states.shape[:2]):
            raise Unsupported("its encoder's states are not of its dtype, or of their mask's shape")
        tables = [states] if keep is None else [keep, states]
        is_new = [not all(torch.equal(each[at - 1], each[at]) for each in tables) for at in range(1, len(states))]
        if all(is_new):
            return self._stack.project_source(states.resolve_neg(), keep)
        firsts = torch.tensor([True, *is_new], device="cpu")
        pages = self._stack.project_source(states[firsts], None if keep is None else keep[firsts])
        return tuple(each.select(list(accumulate(is_new, initial=0))) for each in pages)
