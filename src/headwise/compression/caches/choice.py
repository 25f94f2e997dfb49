"""Which key-value heads become short, and the change to the model."""

import math
from collections.abc import Collection, Mapping, Sequence

from torch import nn

from headwise.compression.caches.contexts import FIRST
from headwise.models.adapters.base_models import is_language_model
from headwise.models.configs import unshare_configs
from headwise.models.edits import Edit, is_in_use
from headwise.models.heads import structure_of
from headwise.models.manifest import layer_name
from headwise.models.names import Head
from headwise.models.patching import patch_with
from headwise.models.short_heads import Shortening
from headwise.models.shortening import shorten_layers
from headwise.models.structure import Site


def language_model_in(model: nn.Module) -> nn.Module:
    """Raises unless it holds all of the model's attention, and a fused stack could run it."""
    structure = structure_of(model)
    found = [module for module in model.modules() if is_language_model(module)]
    is_decoder = len(structure.stacks) == 1 and all(site.causal and not site.cross for site in structure.sites)
    if len(found) != 1 or not is_decoder:
        raise TypeError(
            f"cannot prune the cache of {type(model).__name__}: it takes a decoder-only language model, as "
            "AutoModelForCausalLM gives, of a family that accelerate fuses"
        )
    if any(is_in_use(site.module) or is_in_use(site.output.module) for site in structure.sites):
        raise ValueError("cannot prune the cache inside a `gate_heads` or `record` block: leave the block first")
    return found[0]


def candidates(sites: Sequence[Site], window: int) -> list[Site]:
    """A layer whose own sliding window is no wider has nothing to drop."""
    return [site for site in sites if site.window is None or site.window >= window]


def choose(sites: Sequence[Site], scores: Mapping[Head, float], keep: float) -> list[Head]:
    """The heads to make short.

    Layers with a sliding window are ranked apart. Their heads would all rank last, though it is the others' cache that
    grows with the text.
    """
    kinds: dict[int | None, dict[tuple[Site, int], list[Head]]] = {}
    for site in sites:
        for head, kv_head in zip(site.heads, site.kv_index, strict=True):
            kinds.setdefault(site.window, {}).setdefault((site, kv_head), []).append(head)
    short: list[Head] = []
    for groups in kinds.values():
        ranked = sorted(groups.values(), key=lambda group: -max(scores[head] for head in group))
        short += (head for group in ranked[math.floor(keep * len(ranked) + 0.5) :] for head in group)
    return sorted(short)


def set_short_heads(model: nn.Module, heads: Collection[Head], window: int) -> None:
    """These and no others. It finishes, or changes nothing."""
    by_layer = {
        layer_name(site): Shortening(chosen, FIRST, window)
        for site in structure_of(model).sites
        if (chosen := tuple(head.index for head in site.heads if head in heads))
    }
    with Edit(lasting=True) as edit:
        unshare_configs(edit, model)
        if by_layer:
            patch_with(edit, model)
        shorten_layers(model, by_layer)
