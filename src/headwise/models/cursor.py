"""Where the queries of a pass stand in the whole sequence, which a cache hides from all but the attention."""

import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

from headwise.models.edits import Edit, lasting_attribute
from headwise.models.names import stack_kind
from headwise.models.structure import Site
from headwise.nn.observers import Pass

is_generating: ContextVar[bool] = ContextVar("is_generating", default=False)


class Cursor(threading.local):
    """Follows one attention module of a patched model, in each thread. `sites` includes those with no heads left."""

    def __init__(self, site: Site, sites: Sequence[Site]) -> None:
        self.leader = _self_attention_of(site, sites) or site  # the module whose passes show where the queries stand
        self._start = 0
        self._end: int | None = None

    def follow(self, edit: Edit) -> "Cursor":
        edit.observe(self.leader.module, self._see)
        return self

    def take(self) -> int:
        """The position of this pass's first query. A private copy of the model is not observed, and gets 0."""
        start, self._start = self._start, 0
        return start

    def _see(self, seen: Pass) -> None:
        # transformers' caches may be preallocated or cropped, so the pass's offset is used and not a count of steps.
        if seen.first_query is not None:
            self._start = seen.first_query
        elif self.leader.causal or (seen.extends_cache and self._end is None):
            offset = seen.options.get("offset")
            self._start = seen.first_key + max(
                0, int(seen.k.shape[-2] - seen.q.shape[-2] if offset is None else offset)
            )
        else:
            self._start = (self._end or 0) if seen.extends_cache else 0
        self._end = self._start + seen.q.shape[-2]


def notice_generation(edit: Edit, model: nn.Module) -> None:
    """Set `is_generating` during the model's `generate`, since its first pass looks like any other."""
    for module in model.modules():
        if callable(own := getattr(type(module), "generate", None)):
            generate = lasting_attribute(module, "generate") or MethodType(own, module)
            edit.set(module, "generate", partial(_generate, generate))


def _generate(generate: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    token = is_generating.set(True)
    try:
        return generate(*args, **kwargs)
    finally:
        is_generating.reset(token)


def _self_attention_of(site: Site, sites: Sequence[Site]) -> Site | None:
    """In transformers, cross attention cannot tell where its queries stand, and the decoder's self attention can."""
    if not site.family or stack_kind(site.stack) != "cross":
        return None
    return next((other for other in reversed(sites[: sites.index(site)]) if other.causal), None)
