"""Give a model its short heads, and note them where a checkpoint will need it."""

from collections.abc import Mapping

from torch import nn

from headwise.models.adapters.transformers import models_in
from headwise.models.heads import structure_of
from headwise.models.manifest import layer_name
from headwise.models.removal import note_removal
from headwise.models.short_heads import Shortening, shortening_of
from headwise.models.structure import Site


def shorten_layers(model: nn.Module, by_layer: Mapping[str, Shortening]) -> None:
    """The layers of these names, and no others. The configs must be the model's own: see `unshare_configs`.

    Patch it too, since only our masks say what is padding, and take memory linear in the length.
    """
    if not by_layer and not any(map(shortening_of, model.modules())):
        return
    from headwise.models.adapters.pruned import shorten  # which needs transformers

    sites = {layer_name(site): site for site in structure_of(model).sites}
    for name, shortening in by_layer.items():
        if name not in sites or not _can_be_short(sites[name], set(shortening.heads)):
            raise ValueError(
                f"config.json is damaged, or is not for a {type(model).__name__}: the short heads of layer {name!r} "
                "are not those of some key-value heads of a decoder"
            )
    for name, site in sites.items():
        shorten(site.module, by_layer.get(name))
    for owner in models_in(model):
        if any(site.causal for site in sites.values() if site.module in owner.modules()):
            note_removal(owner, getattr(owner.config, "headwise", {}).get("added_biases", ()))


def _can_be_short(site: Site, heads: set[int]) -> bool:
    kv_index = {head.index: kv_head for head, kv_head in zip(site.heads, site.kv_index, strict=True)}
    kv_heads = {kv_index.get(head) for head in heads}
    is_whole_groups = heads == {head for head, kv_head in kv_index.items() if kv_head in kv_heads}
    return is_whole_groups and site.causal and hasattr(site.module, "config")
