"""What a model costs to keep and to run."""

from collections.abc import Sequence

from torch import Tensor, nn

from headwise.acceleration.marks import marks_of
from headwise.models.copies import frozen_copy
from headwise.models.heads import attention_sites
from headwise.models.names import Head
from headwise.models.removal import remove_heads
from headwise.nn.layer import MultiHeadAttention
from headwise.running.inputs import Batch
from headwise.running.ranks import Ranks
from headwise.running.runner import Runner
from headwise.support.timing import best_times


def parameter_count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def stored_bytes(model: nn.Module) -> int:
    """Of the tensors in its checkpoint. An int8 matrix has a scale for each row and column."""
    sizes = {
        id(value): value.nbytes for value in model.state_dict(keep_vars=True).values() if isinstance(value, Tensor)
    }
    for weight in (getattr(module, name) for module in model.modules() for name in marks_of(module)):
        sizes[id(weight)] = weight.numel() and weight.numel() + 4 * sum(weight.shape)
    return sum(sizes.values())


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


def seconds(
    model: nn.Module, runner: Runner, removed: Sequence[Head], batch: Batch, ranks: Ranks
) -> tuple[float, float]:
    """A forward pass of the model as the user has it, and of a copy that has really lost those heads."""
    times = {}
    if ranks.is_first:
        models = {"before": frozen_copy(model), "after": remove_heads(frozen_copy(model), removed)}
        batch = runner.prepare(batch)
        times = best_times({name: runner.bound(each, batch) for name, each in models.items()}, device=runner.device)
    times = ranks.agree(times)
    return times["before"], times["after"]
