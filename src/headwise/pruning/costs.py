"""What a model costs to keep and to run."""

from collections.abc import Sequence
from functools import partial

from torch import nn

from headwise.models.copies import frozen_copy
from headwise.models.heads import attention_sites
from headwise.models.names import Head
from headwise.models.removal import remove_heads
from headwise.nn.layer import MultiHeadAttention
from headwise.running.inputs import Batch
from headwise.running.predictions import Predictor, torch_fast_path
from headwise.running.ranks import Ranks
from headwise.support.timing import best_times


def parameter_count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def kv_cache_bytes(model: nn.Module) -> int | None:
    """What each generated token adds to the cache, or None for a model that has no cache."""
    sizes = []
    for site in attention_sites(model, emptied=True):
        if isinstance(site.module, MultiHeadAttention):
            width = site.module.k_proj.out_features + site.module.v_proj.out_features
        elif site.causal:
            width = 2 * site.head_size * max(1, site.kv_heads)  # an emptied layer caches a placeholder
        else:
            continue
        sizes.append(width * site.output.weight.element_size())
    return sum(sizes) if sizes else None


def seconds(original: Predictor, removed: Sequence[Head], batch: Batch, ranks: Ranks) -> tuple[float, float]:
    """A forward pass of the original model, and of a copy that has really lost those heads."""
    times = {}
    if ranks.is_first:
        models = {"before": original.model, "after": remove_heads(frozen_copy(original.model), removed)}
        arguments = original.arguments(original.prepare(batch))
        with torch_fast_path(True):
            times = best_times(
                {name: partial(model, **arguments) for name, model in models.items()}, device=original.device
            )
    times = ranks.agree(times)
    return times["before"], times["after"]
