"""How much each key-value head needs its whole cache: the squared first-order change in a loss if it were short."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from headwise.acceleration.widening import widen
from headwise.compression.caches.contexts import FIRST, Context
from headwise.compression.caches.prose import drawn
from headwise.data.batching import IGNORED
from headwise.models.adapters.pruned import shorten
from headwise.models.copies import frozen_copy
from headwise.models.edits import Edit
from headwise.models.gates import intercept
from headwise.models.heads import structure_of
from headwise.models.names import Head
from headwise.models.patching import patch
from headwise.models.short_heads import Shortening
from headwise.models.structure import Site
from headwise.support.progress import Progress

_PROSE_TOKENS = 192  # of a context are in the loss. Each takes a row of logits


def rank_heads(
    model: nn.Module, heads: Collection[Head], contexts: Sequence[Context], window: int, progress: Progress
) -> dict[Head, float]:
    """For these heads, which are whole layers. Those that share a key-value head get its score.

    The backward pass runs each block again, so only one block's activations and float weights are ever in memory.
    """
    twin: Any = patch(frozen_copy(model))
    widen(twin)
    structure, generator = structure_of(twin), torch.Generator().manual_seed(0)
    with Edit() as edit, torch.enable_grad():
        for site in structure.sites:
            shorten(site.module, None)
        layers = [_Layer(edit, site, window) for site in structure.sites if site.heads and site.heads[0] in heads]
        for block in structure.blocks:
            edit.set(block.module, "forward", partial(_run_again_for_gradients, block.module.forward))
        for context in progress.track(contexts, "ranking heads: text"):
            _loss(twin, context, window, generator).backward()
    scores = {
        head: layer.harms[kv_head].item() / len(contexts)
        for layer in layers
        for head, kv_head in zip(layer.site.heads, layer.site.kv_index, strict=True)
    }
    if not all(layer.harms.isfinite().all() for layer in layers):
        raise ValueError("the model's gradients are not finite: look for NaN in its weights")
    return scores


def _run_again_for_gradients(forward: Callable, states: Tensor, *args: object, **kwargs: object) -> Any:
    def run(given: Tensor) -> Any:
        return forward(given, *args, **kwargs)

    return checkpoint(run, states.requires_grad_(), use_reentrant=True, preserve_rng_state=False)


class _Layer:
    """Where a pass needs gradients, it first runs the attention with every head short, and notes what that changes."""

    def __init__(self, edit: Edit, site: Site, window: int) -> None:
        self.site, self.harms = site, torch.zeros(site.kv_heads, dtype=torch.float64, device="cpu")
        self._all_short = Shortening(tuple(head.index for head in site.heads), FIRST, window)
        self._short_outputs: list[Tensor] = []
        edit.set(site.module, "forward", partial(self._forward, site.module.forward))
        intercept(edit, site, self._see)

    def _forward(self, forward: Callable, *args: object, **kwargs: object) -> object:
        if torch.is_grad_enabled():
            shorten(self.site.module, self._all_short)
            with torch.no_grad():
                forward(*args, **kwargs)
            shorten(self.site.module, None)
        result = forward(*args, **kwargs)
        self._short_outputs.clear()
        return result

    def _see(self, outputs: Tensor) -> Tensor:
        if outputs.requires_grad:
            outputs.register_hook(partial(self._add, self._short_outputs[0] - outputs.detach()))
        else:
            self._short_outputs.append(outputs)
        return outputs

    def _add(self, change: Tensor, gradient: Tensor) -> None:
        by_head = (change * gradient).sum(-1)[0].cpu().double()
        by_kv_head = by_head.new_zeros(len(by_head), self.site.kv_heads)
        by_kv_head.index_add_(1, torch.tensor(self.site.kv_index, device="cpu"), by_head)
        self.harms += by_kv_head.square().sum(0)


def _loss(model: Any, context: Context, window: int, generator: torch.Generator) -> Tensor:
    """On prose, the cross-entropy of tokens drawn from the model, whose squared change estimates the divergence.

    That has no gradient where the model is sure, as it is of a fact. So an answer counts by half its log-odds, which is
    how the cross-entropy would move if the answer were a toss-up.
    """
    answers = [place for question in context.questions for place in question.answer]
    far = [place for place in context.prose if place > FIRST + window]
    places = answers + far[:: 1 + len(far) // _PROSE_TOKENS]
    ids, rows = (torch.tensor(each, device=model.device) for each in (context.tokens, places))
    logits = model(input_ids=ids[None], use_cache=False, logits_to_keep=rows - 1, return_dict=True).logits[0]
    labels = drawn(logits, generator)[:, 0].to(logits.device)
    labels[: len(answers)] = IGNORED
    asked, right = logits[: len(answers)], ids[rows[: len(answers)], None].to(logits.device)
    log_odds = asked.gather(1, right)[:, 0] - asked.scatter(1, right, -torch.inf).logsumexp(1)
    return nn.functional.cross_entropy(logits, labels, reduction="sum") - log_odds.sum() / 2
