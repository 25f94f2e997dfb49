"""Heads that see only a text's first and last tokens, so that the cache holds no others for them."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

from headwise.models.names import Head
from headwise.models.structure import Site

SHORTENING = "_headwise_shortening"  # on an attention module that has such heads
MOST_FIRST = 256  # the core's limit


class Shortening(NamedTuple):
    """Of one layer. Padding does not count as tokens. Pickles name this."""

    heads: tuple[int, ...]  # query heads, by the numbers in their names, so that removing others changes nothing here
    first: int
    window: int  # the last tokens, with the query's own


def shortening_of(module: nn.Module) -> Shortening | None:
    return getattr(module, SHORTENING, None)


def short_heads_of(site: Site) -> dict[Head, int]:
    """Each, with its key-value head."""
    chosen = () if (shortening := shortening_of(site.module)) is None else shortening.heads
    return {head: kv_head for head, kv_head in zip(site.heads, site.kv_index, strict=True) if head.index in chosen}


def whole_cache_heads(sites: Iterable[Site]) -> list[Head]:
    """The heads that are not short, if any are."""
    by_site = {site: short_heads_of(site) for site in sites}
    whole = [head for site, short in by_site.items() for head in site.heads if head not in short]
    return whole if any(by_site.values()) else []
