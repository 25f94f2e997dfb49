"""Cut heads out of an MLX module's matrices."""

from collections import Counter
from typing import TypeVar

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from headwise.mlx.heads import Site, heads_of, sites_of
from headwise.mlx.layer import MultiHeadAttention
from headwise.mlx.taps import is_tapped
from headwise.models.names import Heads, choose_heads

Model = TypeVar("Model", bound=nn.Module)

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "gate_proj", "out_proj")
_OWN = {*_PROJECTIONS, "q_norm", "k_norm", "score_weight", "alibi"}


def remove_heads(model: Model, heads: Heads) -> Model:
    """Remove `heads` (Heads or names) in place. The smaller model computes what it did with those heads gated to zero.

    The other heads keep their names. Make any optimiser or compiled function afterwards. If this raises, nothing has
    changed.
    """
    if heads is None:
        raise TypeError('heads must be Heads or names, as in ["5.3"], got None')
    sites = sites_of(model)
    doomed = set(choose_heads(heads_of(sites), heads))
    cuts = [
        (site, [at for at, head in enumerate(site.heads) if head not in doomed])
        for site in sites
        if doomed.intersection(site.heads)
    ]
    for site, _ in cuts:
        if obstacle := _obstacle(model, site, sites):
            raise ValueError(f"cannot remove heads from {site.path or type(model).__name__}: {obstacle}")
    smaller = [_cut_arrays(site.layer, kept) for site, kept in cuts]
    mx.eval(smaller)  # which frees the old arrays, and is the last step that can fail
    for (site, kept), arrays in zip(cuts, smaller, strict=True):
        site.layer.update(arrays)
        site.layer.stock_heads = len(site.heads) + len(site.removed)
        site.layer.kept_heads = tuple(site.heads[at].index for at in kept)
        site.layer._keep_heads(kept)
    return model


def _obstacle(model: nn.Module, site: Site, sites: list[Site]) -> str:
    layer = site.layer
    if is_tapped(layer):
        return "a `gate_heads` or `record` block counts on the heads that it started with. Leave the block first"
    users = Counter(id(other.layer[name]) for other in sites for name in _PROJECTIONS if name in other.layer)
    for name in (name for name in _PROJECTIONS if name in layer):
        if type(layer[name]) is not nn.Linear:
            return f"its {name} is a {type(layer[name]).__name__}. Merge adapters, and remove heads before quantising"
        if users[id(layer[name])] > 1:
            return f"its {name} is shared with another projection. Untie them"
    if extra := {str(path).partition(".")[0] for path in tree_flatten(layer.parameters(), destination={})} - _OWN:
        return f"its {min(extra)} may depend on the number of heads. gate_heads can still switch them off"
    # What such code does with the heads cannot be seen: it may normalise or mix them.
    holders = [module for module in model.modules() if any(part is layer for part in module.modules())]
    if reader := next((module for module in holders if _reads_heads(type(module))), None):
        return f"{type(reader).__name__} calls head_outputs itself. gate_heads can still switch them off"
    return ""


def _reads_heads(kind: type) -> bool:
    methods = (method for base in kind.__mro__ if base is not MultiHeadAttention for method in vars(base).values())
    return any("head_outputs" in method.__code__.co_names for method in methods if hasattr(method, "__code__"))


def _cut_arrays(layer: MultiHeadAttention, kept: list[int]) -> dict[str, object]:
    kv_kept = sorted(set(layer._kv_heads_of(kept)))
    rows = {
        "q_proj": _features(kept, layer.head_dim),
        "k_proj": _features(kv_kept, layer.head_dim),
        "v_proj": _features(kv_kept, layer.value_head_dim),
        "gate_proj": _features(kept, layer.value_head_dim),
    }
    arrays: dict[str, object] = {
        name: {part: array[chosen] for part, array in layer[name].parameters().items()}
        for name, chosen in rows.items()
        if name in layer
    }
    arrays["out_proj"] = {"weight": mx.contiguous(layer.out_proj.weight[:, rows["gate_proj"]])}
    by_head = (name for name in ("score_weight", "alibi") if isinstance(layer.get(name), mx.array))
    return arrays | {name: layer[name][_features(kept, 1)] for name in by_head}


def _features(heads: list[int], size: int) -> mx.array:
    return (mx.array(heads, mx.int32)[:, None] * size + mx.arange(size)).flatten()
