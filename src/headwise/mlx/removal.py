"""Cut heads out of an MLX module's matrices."""

from collections import Counter
from typing import TypeVar

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from headwise.mlx.heads import Site, heads_of, sites_of
from headwise.mlx.layer import MultiHeadAttention
from headwise.mlx.own_code import reader_of_heads
from headwise.mlx.recording import gate_heads, record
from headwise.mlx.taps import call_with, is_tapped, tapping, twin_of
from headwise.models.names import Head, Heads, choose_heads

Model = TypeVar("Model", bound=nn.Module)

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "gate_proj", "out_proj")
_OWN = {*_PROJECTIONS, "q_norm", "k_norm", "score_weight", "alibi"}


def remove_heads(model: Model, heads: Heads, *, inputs: object = None) -> Model:
    """Remove `heads` (Heads or names) in place. The smaller model computes what it did with those heads gated to zero.

    The other heads keep their names. Make any optimiser or compiled function afterwards. If this raises, nothing has
    changed. `inputs` (an array, a tuple of arguments or a dict) is for a trial pass, which a module needs if its own
    code looks inside an attention layer.
    """
    if heads is None:
        raise TypeError('heads must be Heads or names, as in ["5.3"], got None')
    sites = sites_of(model)
    doomed = set(choose_heads(heads_of(sites), heads))
    losing = [site for site in sites if doomed.intersection(site.heads)]
    for site in losing:
        if obstacle := _obstacle(site, sites):
            raise ValueError(f"cannot remove heads from {site.path or type(model).__name__}: {obstacle}")
    tried = set() if inputs is None else _try_cuts(model, doomed, inputs)
    for site in losing:
        if site.path not in tried and (reader := reader_of_heads(model, site.layer)) is not None:
            raise ValueError(
                f"cannot remove heads from {site.path or 'the layer'} without a trial pass, as {type(reader).__name__} "
                "has code that may count on all of them. Give remove_heads the arguments of a call that runs this "
                "layer, as in inputs=(x, y)"
            )
    _cut(losing, doomed)
    return model


def _try_cuts(model: nn.Module, doomed: set[Head], inputs: object) -> set[str]:
    """The paths of the layers that the call runs. Raises unless cutting equals gating, on a copy in float32."""
    twin = twin_of(model)
    twin.set_dtype(mx.float32)
    sites = [site for site in sites_of(twin) if doomed.intersection(site.heads)]

    def outputs() -> list[mx.array]:
        leaves = dict(tree_flatten([call_with(twin, inputs)], destination={})).values()
        return [leaf.astype(mx.float32) for leaf in leaves if isinstance(leaf, mx.array)]

    with gate_heads(model, dict.fromkeys(doomed, 0), local=True), record(twin, what="outputs", local=True) as seen:
        gated = outputs()
    tried = {site.path for site in sites if gated and any(head in seen for head in site.heads)}
    _cut(sites, doomed)
    refusal = ValueError(
        f"cannot remove heads from {type(model).__name__}: in a trial pass, the cut copy did not give what the gated "
        "one gave. Something in it counts on all of a layer's heads, such as a norm or a bias that spans them. Nothing "
        "was changed, and gate_heads can still switch them off"
    )
    try:
        with tapping([], local=True):  # which keeps compiled functions from running their old graphs
            is_same = all(_is_close(*pair) for pair in zip(outputs(), gated, strict=True))
    except Exception as error:
        raise refusal from error
    if not is_same:
        raise refusal
    return tried


def _is_close(found: mx.array, wanted: mx.array) -> bool:
    found, wanted = mx.nan_to_num(found, 0, 0, 0), mx.nan_to_num(wanted, 0, 0, 0)
    return found.shape == wanted.shape and bool(mx.square(found - wanted).sum() <= 1e-8 * mx.square(wanted).sum())


def _cut(sites: list[Site], doomed: set[Head]) -> None:
    cuts = [(site, [at for at, head in enumerate(site.heads) if head not in doomed]) for site in sites]
    smaller = [_cut_arrays(site.layer, kept) for site, kept in cuts]
    mx.eval(smaller)  # which frees the old arrays, and is the last step that can fail
    for (site, kept), arrays in zip(cuts, smaller, strict=True):
        site.layer.update(arrays)
        site.layer.stock_heads = len(site.heads) + len(site.removed)
        site.layer.kept_heads = tuple(site.heads[at].index for at in kept)
        site.layer._keep_heads(kept)


def _obstacle(site: Site, sites: list[Site]) -> str:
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
    return ""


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
