"""Keep attention maps while a model runs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial

import torch
from torch import Tensor, nn

from headwise.analysis.stitching import History, SampleOrder, follow_beams
from headwise.functional import attention_weights
from headwise.models.edits import Edit
from headwise.models.heads import attention_sites, resolve_heads
from headwise.models.names import Head, HeadLike, Heads, stack_kind
from headwise.models.patching import patch_with
from headwise.models.structure import Site
from headwise.models.torch_layers import keep_padded_length
from headwise.nn.observers import Pass


class Maps(Mapping[Head, Tensor]):
    """Each recorded head that has run, and its weights [B, Q, K]. A name serves as a key too."""

    def __init__(self, places: dict[Head, tuple[History, int]]) -> None:
        self._places = places

    def __getitem__(self, head: HeadLike) -> Tensor:
        if not isinstance(head, Head | str):
            raise TypeError(f'a head is a Head or a name in quotes, such as "7.10"; got {head!r}')
        if head not in self._places:
            raise KeyError(f"head {head} is not among the {len(self._places)} being recorded")
        history, column = self._places[head]  # type: ignore[index]
        if history.is_empty:
            raise KeyError(f"head {head} has no map: its layer has not run inside the `record` block")
        if history.is_mixed:
            raise RuntimeError(
                f"head {head} has no map: its cache was reordered by a search that `record` cannot follow. Record one "
                "pass over the finished sequences instead"
            )
        return history.stitched().select(-3, column)

    def __iter__(self) -> Iterator[Head]:
        return (head for head, (history, _) in self._places.items() if not history.is_empty)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"<maps of {len(self)} heads>"


@contextmanager
def record(model: nn.Module, heads: Heads | None = None, *, local: bool = False) -> Iterator[Maps]:
    """Keep the weights of `heads` (all by default) from the passes that `model` makes within the block.

    `maps[head]` is [B, Q, K], detached and before dropout. Passes that extend a cache are stitched, and any other pass
    replaces the map. After beam search, there is one map for each sequence returned. With `local`, only the calling
    thread's passes are kept.
    """
    with Edit(local=local) as edit:
        patch_with(edit, model)
        keep_padded_length(edit, model)
        chosen = resolve_heads(model, heads)
        wanted = set(chosen)
        places = {}
        histories = []
        sites = attention_sites(model)
        for number, site in enumerate(sites):
            columns = [column for column, head in enumerate(site.heads) if head in wanted]
            if not columns:
                continue
            histories.append(history := History())
            places.update({site.heads[column]: (history, kept) for kept, column in enumerate(columns)})
            recorder = _Recorder(site, columns, history)
            edit.observe(site.module, recorder.keep)
            if (leader := _self_attention_of(site, sites[:number], sites[number:])) is not None:
                edit.observe(leader.module, recorder.follow)
        follow_beams(edit, model, histories)
        yield Maps({head: places[head] for head in chosen})


@contextmanager
def watching(model: nn.Module, observer: Callable[[Site, Pass], None], heads: Heads | None = None) -> Iterator[None]:
    """Show `observer` each pass of the attention modules that hold `heads`. Nothing is computed or kept."""
    with Edit() as edit:
        patch_with(edit, model)
        keep_padded_length(edit, model)
        wanted = set(resolve_heads(model, heads))
        for site in attention_sites(model):
            if wanted.intersection(site.heads):
                edit.observe(site.module, partial(observer, site))
        yield


class _AttentionIsOver(BaseException):
    """Not an Exception, so that no model's own handler takes it."""


@contextmanager
def without_task_head(model: nn.Module) -> Iterator[None]:
    """End the block where a transformers model's attention is over: logits can be far larger than the maps."""

    def stop(*_: object) -> None:
        raise _AttentionIsOver

    with Edit(local=True) as edit:
        body = getattr(model, "base_model", None)
        if isinstance(body, nn.Module) and {site.module for site in attention_sites(model)} <= set(body.modules()):
            edit.after(body, stop)
            # T5 is its own base model, and OPT calls only a part of its one.
            if isinstance(vocabulary := getattr(model, "lm_head", None), nn.Module):
                edit.before(vocabulary, stop)
        with suppress(_AttentionIsOver):
            yield


class _Recorder:
    """Puts one attention module's passes in its history."""

    def __init__(self, site: Site, columns: list[int], history: History) -> None:
        self.heads = None if len(columns) == len(site.heads) else columns
        self.history = history
        # transformers' caches may be preallocated, or cut back, so a pass says where its queries stand.
        self.is_positioned = site.causal
        self.order = SampleOrder()
        self.led: tuple[int, bool] | None = None  # the row, and whether the cache was reordered

    def follow(self, seen: Pass) -> None:
        row = _position(seen)
        self.led = row if seen.extends_cache else 0, self.order.has_changed(seen, row + seen.q.shape[-2])

    def keep(self, seen: Pass) -> None:
        with torch.no_grad():
            weights = attention_weights(seen.q, seen.k, seen.mask, heads=self.heads, **seen.options)
        if weights.ndim == 3:
            weights = weights[None]
        if self.led is not None:
            row, reordered = self.led
        else:
            row = _position(seen) if self.is_positioned else self.history.end if seen.extends_cache else 0
            written = row - seen.first_key + weights.shape[-2]
            if self.is_positioned and written < weights.shape[-1] and not weights[..., written:].any():
                weights = weights[..., :written].clone()
            reordered = self.order.has_changed(seen, seen.first_key + weights.shape[-1])
        self.history.write(weights, row, seen.first_key, reordered=reordered)


def _position(seen: Pass) -> int:
    """The place of a pass's first query in the whole sequence."""
    offset = seen.options.get("offset")
    return seen.first_key + max(0, int(seen.k.shape[-2] - seen.q.shape[-2] if offset is None else offset))


def _self_attention_of(site: Site, earlier: list[Site], later: list[Site]) -> Site | None:
    """In transformers, cross attention cannot tell where its queries stand, and the decoder's self attention can."""
    if not site.family or stack_kind(site.stack) != "cross":
        return None
    return next((other for other in (*earlier[::-1], *later) if other.causal), None)
