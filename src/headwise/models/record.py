"""The "headwise" entry in a checkpoint's config: the format version, and which heads each pruned layer kept."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from headwise.models.heads import Site, attention_sites

FORMAT = 1


class Record(NamedTuple):
    kept_heads: dict[str, list[int]]  # by layer name, such as "5" or "cross.5"; other layers are whole
    added_biases: list[str]  # layers whose output projection has a bias that the family lacks


def layer_name(site: Site) -> str:
    return f"{site.stack}.{site.layer}" if site.stack else str(site.layer)


def write_record(model: nn.Module) -> dict[str, Any]:
    sites = attention_sites(model, emptied=True)
    return {
        "format": FORMAT,
        "kept_heads": {layer_name(s): list(s.module.kept_heads) for s in sites if hasattr(s.module, "kept_heads")},
        "output_biases": [layer_name(site) for site in sites if site.output_bias is not None],
    }
