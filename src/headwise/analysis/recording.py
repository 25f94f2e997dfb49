"""Keep heads' maps or outputs while a model runs."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import torch
from torch import Tensor, nn

from headwise.analysis.sorted_batches import follow_batches
from headwise.analysis.stitching import History, SampleOrder, follow_generation
from headwise.functional import attention_scores, attention_weights
from headwise.models.cursor import Cursor
from headwise.models.edits import Edit
from headwise.models.gates import intercept
from headwise.models.heads import removed_heads, structure_of
from headwise.models.names import Head, HeadLike, Heads, choose_heads
from headwise.models.patching import patch_with
from headwise.models.requests import What, check_what
from headwise.models.short_heads import whole_cache_heads
from headwise.models.structure import Site
from headwise.models.torch_layers import keep_padded_length, leave_fused_kernel
from headwise.nn.observers import Pass


class Maps(Mapping[Head, Tensor]):
    """Each recorded head that has run, and its weights, scores or outputs. A name serves as a key too."""

    _removed: Sequence[Head] = ()  # the viewer marks these
    _whole_cache: Sequence[Head] = ()  # and these

    def __init__(self, places: dict[Head, tuple[History, int]], removed: list[Head], whole_cache: list[Head]) -> None:
        self._places, self._removed, self._whole_cache = places, removed, whole_cache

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
def record(
    model: nn.Module, heads: Heads | None = None, *, what: What = "weights", local: bool = False
) -> Iterator[Maps]:
    """Keep the weights of `heads` (all by default) from the passes that `model` makes within the block.

    `maps[head]` is [B, Q, K], detached and before dropout. With `what="scores"` it is what the softmax was given, and
    -inf for a hidden key. With "outputs" it is what the head hands to the output projection, [B, Q, Dv].

    Passes that extend a cache are stitched, and any other pass replaces the map. After beam search, there is one map
    for each sequence returned, and after a pipeline's `encode` or `predict` one for each input, in the order
    given. With `local`, only the calling thread's passes are kept.
    """
    check_what(what)
    with Edit(local=local) as edit:
        patch_with(edit, model)
        keep_padded_length(edit, model)
        leave_fused_kernel(edit, model)
        structure = structure_of(model)
        sites, chosen = list(structure.sites), choose_heads(structure.heads, heads)
        wanted = set(chosen)
        places = {}
        histories = {}
        for site in sites:
            if columns := [column for column, head in enumerate(site.heads) if head in wanted]:
                histories[site.module] = history = _Recorder(edit, site, sites, columns, what).history
                places.update({site.heads[column]: (history, kept) for kept, column in enumerate(columns)})
        follow_generation(edit, model, histories)
        follow_batches(edit, model, list(histories.values()))
        removed = removed_heads(sites) if heads is None else []
        yield Maps({head: places[head] for head in chosen}, removed, whole_cache_heads(sites))


@contextmanager
def watching(model: nn.Module, sites: Sequence[Site], observer: Callable[[Site, Pass], None]) -> Iterator[None]:
    """Show `observer` each pass of the model's attention `sites`. Nothing is computed or kept."""
    with Edit() as edit:
        patch_with(edit, model)
        keep_padded_length(edit, model)
        for site in sites:
            edit.observe(site.module, partial(observer, site))
        yield


class _AttentionIsOver(BaseException):
    """Not an Exception, so that a model's `except Exception` does not catch it."""


@contextmanager
def without_task_head(model: nn.Module, sites: Sequence[Site]) -> Iterator[None]:
    """End the block where a transformers model's attention is over: logits can be far larger than the maps."""

    def stop(*_: object) -> None:
        raise _AttentionIsOver

    with Edit(local=True) as edit:
        body = getattr(model, "base_model", None)
        if isinstance(body, nn.Module) and {site.module for site in sites} <= set(body.modules()):
            edit.after(body, stop)
            # T5 is its own base model, and OPT calls only a part of its one.
            if isinstance(vocabulary := getattr(model, "lm_head", None), nn.Module):
                edit.before(vocabulary, stop)
        with suppress(_AttentionIsOver):
            yield


class _Recorder:
    """Puts one attention module's passes in its history."""

    def __init__(self, edit: Edit, site: Site, sites: list[Site], columns: list[int], what: What) -> None:
        self.heads = None if len(columns) == len(site.heads) else columns
        self.may_be_preallocated = site.causal  # it may have a static cache, with slots that were never written
        self.cursor = Cursor(site, sites).follow(edit)
        self.history = History(
            -math.inf if what == "scores" else 0.0,
            is_decoder=self.cursor.leader.causal,
            keys_are_queries=site.causal and what != "outputs",
        )
        self.order = SampleOrder()
        self.row, self.reordered, self.is_due = 0, False, False
        edit.observe(self.cursor.leader.module, self.follow)
        if what == "outputs":
            intercept(edit, site, self.keep_outputs)
        else:
            edit.observe(site.module, partial(self.keep, attention_scores if what == "scores" else attention_weights))

    def follow(self, seen: Pass) -> None:
        self.row, self.is_due = self.cursor.take(), True
        end = seen.first_key + seen.k.shape[-2]
        self.reordered = self.order.has_changed(seen, self.row + seen.q.shape[-2] if self.cursor.leader.causal else end)
        self.reordered |= seen.follows_gaps

    def keep(self, compute: Callable[..., Tensor], seen: Pass) -> None:
        with torch.no_grad():
            values = compute(seen.q, seen.k, seen.mask, heads=self.heads, **seen.options)
        if values.ndim == 3:
            values = values[None]
        written = self.row - seen.first_key + values.shape[-2]
        if (
            self.may_be_preallocated
            and written < values.shape[-1]
            and (values[..., written:] == self.history.blank).all()
        ):
            values = values[..., :written].clone()
        self.history.write(values, self.row, seen.first_key, reordered=self.reordered)

    def keep_outputs(self, outputs: Tensor) -> None:
        if not self.is_due:  # a private copy of the model has this hook too, but is not observed
            return
        self.is_due = False
        chosen = outputs.detach().clone() if self.heads is None else outputs.detach()[..., self.heads, :]
        self.history.write(chosen.transpose(-2, -3), self.row, 0, reordered=self.reordered)
