"""Cut heads out of a model's matrices."""

import copy
import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from headwise.models.families import FAMILIES, Layout, family_of
from headwise.models.gates import is_intercepted
from headwise.models.heads import Site, attention_sites, is_torchs, is_transposed, resolve_heads
from headwise.models.manifest import manifest_entry
from headwise.models.names import Head, Heads
from headwise.models.torch_layers import swap_in
from headwise.nn.layer import MultiHeadAttention
from headwise.nn.observers import is_observed

Model = TypeVar("Model", bound=nn.Module)


def remove_heads(model: Model, heads: Heads) -> Model:
    """Remove `heads` (Heads or names) in place. The smaller model computes what it did with those heads gated to zero.

    The other heads keep their names. The parameters that shrink are new objects, so make any optimiser afterwards.
    If this raises, nothing has changed.
    """
    if heads is None:
        raise TypeError('heads must be Heads or names, as in ["5.3"], got None')
    doomed = set(resolve_heads(model, heads))
    sites = [site for site in attention_sites(model) if doomed.intersection(site.heads)]
    check_removable(model, sites)
    if not sites:
        return model
    with _undone_on_failure(model):
        owners = _transformers_models(model)
        for owner in owners:
            _renumber_alignment_heads(owner, sites, doomed)
        cut_sites(sites, doomed)
        for owner in owners:
            _note_removal(owner, sites)
    return model


def check_removable(model: nn.Module, sites: Sequence[Site] | None = None) -> None:
    """Raise unless heads can be removed from these sites of the model (by default, from all)."""
    every_site = attention_sites(model)
    users = Counter(id(parameter) for module in model.modules() for parameter in module.parameters(recurse=False))
    users.update(id(part) for site in every_site for part in _parts_with_weights(site))
    for site in every_site if sites is None else sites:
        module, where = site.module, site.path or type(model).__name__
        if is_intercepted(site) or is_observed(module):
            raise ValueError(
                f"cannot remove heads from {where} inside a `gate_heads` or `record` block, which counts on the heads "
                "that it started with: leave the block first"
            )
        if site.layout is not None and family_of(module) not in FAMILIES:
            raise ValueError(
                f"cannot remove heads from {type(model).__name__}: {type(module).__name__} is not of a family that "
                f"headwise knows ({', '.join(FAMILIES)}). gate_heads can still switch them off"
            )
        if is_torchs(module) and (
            not site.path or type(module) is not nn.MultiheadAttention or "forward" in vars(module)
        ):
            raise TypeError(
                f"cannot remove heads from {where}: a bare or customised nn.MultiheadAttention cannot be swapped in "
                "place. Use headwise.compat.MultiheadAttention, which loads its state dict"
            )
        for part in _parts_with_weights(site):
            if not _is_plain(part, module):
                raise ValueError(
                    f"cannot remove heads from {where}: its {type(part).__name__} does not hold plain weights. Merge "
                    "any adapters, and remove heads before quantising, sharding or offloading"
                )
            if any(users[id(thing)] > 1 for thing in (part, *part.parameters(recurse=False))):
                raise ValueError(f"cannot remove heads from {where}: it shares weights with another module. Untie them")


def cut_sites(sites: Iterable[Site], doomed: set[Head]) -> None:
    with torch.inference_mode(False), torch.no_grad():
        for site in sites:
            kept = [position for position, head in enumerate(site.heads) if head not in doomed]
            _cut_projection(site.output, _features(kept, site.head_size), inputs=True)
            if site.layout is not None:
                _cut_transformers(site, site.layout, kept)
            elif isinstance(site.module, MultiHeadAttention):
                _cut_ours(site.module, kept)
            else:
                _cut_torchs(site.module, kept)
            site.module.kept_heads = tuple(site.heads[position].index for position in kept)


def size_static_cache(model: Any) -> None:
    """Before a chunked prefill, `generate` would size its static cache by the head counts in the config."""
    causal = [site for site in attention_sites(model, emptied=True) if getattr(site.module, "is_causal", False)]
    if causal and hasattr(model, "_get_static_cache_init_shape"):
        counts = [max(1, kv_head_count(site)) for site in causal]
        # Unlike a lambda, a partial pickles.
        model._get_static_cache_init_shape = partial(tuple, (counts, causal[0].head_size))


def kv_head_count(site: Site) -> int:
    return len(set(_kv_index(site.module, len(site.heads))))


def _cut_ours(layer: Any, kept: list[int]) -> None:
    kv_kept, kv_index = _regroup(layer, layer.num_heads, kept)
    _cut_projection(layer.q_proj, _features(kept, layer.head_dim))
    _cut_projection(layer.k_proj, _features(kv_kept, layer.head_dim))
    _cut_projection(layer.v_proj, _features(kv_kept, layer.value_head_dim))
    _cut_parameter(layer, "score_weight", kept)
    if isinstance(layer.alibi, tuple):
        layer.alibi = tuple(layer.alibi[position] for position in kept)
    else:
        _cut_parameter(layer, "alibi", kept)
    layer.num_heads, layer.num_kv_heads = len(kept), len(kv_kept)
    layer.kv_index = kv_index if _is_uneven(kv_index) else None


def _cut_torchs(layer: Any, kept: list[int]) -> None:
    swap_in(nn.ModuleList([layer]))
    for name in ("in_proj_weight", "in_proj_bias"):
        _cut_parameter(layer, name, _features(_side_by_side(kept, layer.num_heads, 3), layer.head_dim))
    for name in ("q_proj_weight", "k_proj_weight", "v_proj_weight"):
        _cut_parameter(layer, name, _features(kept, layer.head_dim))
    for name in ("bias_k", "bias_v"):
        _cut_parameter(layer, name, _features(kept, layer.head_dim), axis=-1)
    layer.num_heads = len(kept)


def _cut_transformers(site: Site, layout: Layout, kept: list[int]) -> None:
    from headwise.models.adapter import EmptiedProjection, StandInConfig

    module, size = site.module, site.head_size
    kv_count = kv_head_count(site)
    kv_kept, kv_index = _regroup(module, len(site.heads), kept)
    for name, parts in layout.inputs.items():
        chosen, count = (kept, len(site.heads)) if "q" in parts else (kv_kept, kv_count)
        _cut_projection(getattr(module, name), _features(_side_by_side(chosen, count, len(parts)), size))
    if not kept:
        shapes = {getattr(module, name): (None, len(parts) * size) for name, parts in layout.inputs.items()}
        for projection, (inputs, outputs) in {**shapes, site.output: (size, None)}.items():
            rows, columns = (projection.weight.T if is_transposed(projection) else projection.weight).shape
            projection.__class__ = EmptiedProjection
            projection.in_features, projection.out_features = inputs or columns, outputs or rows

    count = len(kept) or 1  # an emptied layer runs one placeholder head
    for name in layout.counts:
        setattr(module, name, count)
    for name in layout.widths:
        setattr(module, name, count * size)
    if hasattr(module, "num_key_value_groups"):
        module.num_key_value_groups = max(Counter(kv_index).values(), default=1)
    if not kept or layout.shared_bias or _is_uneven(kv_index) or isinstance(module.config, StandInConfig):
        module.config = StandInConfig(module.config, kv_index if _is_uneven(kv_index) else None)


def _kv_index(module: Any, heads: int) -> tuple[int, ...]:
    """For each query head, the position of its KV head."""
    if isinstance(module, MultiHeadAttention):
        uneven, group = module.kv_index, heads // max(1, module.num_kv_heads)
    else:
        uneven = getattr(getattr(module, "config", None), "kv_index", None)
        group = getattr(module, "num_key_value_groups", 1)
    return uneven or tuple(head // group for head in range(heads))


def _regroup(module: nn.Module, heads: int, kept: list[int]) -> tuple[list[int], tuple[int, ...]]:
    """The KV heads that are still used, and each kept query head's position among them."""
    before = _kv_index(module, heads)
    kv_kept = sorted({before[position] for position in kept})
    return kv_kept, tuple(kv_kept.index(before[position]) for position in kept)


def _is_uneven(kv_index: tuple[int, ...]) -> bool:
    return len(set(Counter(kv_index).values())) > 1


def _side_by_side(kept: list[int], heads: int, parts: int) -> list[int]:
    return [part * heads + position for part in range(parts) for position in kept]


def _features(kept: list[int], size: int) -> list[int]:
    return [position * size + feature for position in kept for feature in range(size)]


def _cut_projection(projection: Any, features: list[int], *, inputs: bool = False) -> None:
    transposed = is_transposed(projection)
    _cut_parameter(projection, "weight", features, axis=int(inputs != transposed))
    if inputs:
        setattr(projection, "nx" if transposed else "in_features", len(features))
    else:
        _cut_parameter(projection, "bias", features)
        setattr(projection, "nf" if transposed else "out_features", len(features))


def _cut_parameter(module: nn.Module, name: str, indices: list[int], axis: int = 0) -> None:
    whole: Tensor | None = getattr(module, name)
    if whole is not None:
        part = whole.index_select(axis, torch.tensor(indices, dtype=torch.int64, device=whole.device))
        setattr(module, name, nn.Parameter(part, whole.requires_grad))


def _parts_with_weights(site: Site) -> list[nn.Module]:
    if isinstance(site.module, nn.MultiheadAttention):
        return [site.module, site.output]
    names = ("q_proj", "k_proj", "v_proj") if site.layout is None else site.layout.inputs
    return [*(getattr(site.module, name) for name in names), site.output]


def _is_plain(part: nn.Module, attention: nn.Module) -> bool:
    parameters = dict(part.named_parameters(recurse=False))
    if part is attention:
        usual = "in_proj_weight" in parameters or {"q_proj_weight", "k_proj_weight", "v_proj_weight"} <= set(parameters)
    else:
        is_conv1d = f"{type(part).__module__}.{type(part).__name__}" == "transformers.pytorch_utils.Conv1D"
        usual = "weight" in parameters and (is_conv1d or type(part) in (nn.Linear, NonDynamicallyQuantizableLinear))
    offloaded = hasattr(part, "_hf_hook") and any(parameter.is_meta for parameter in parameters.values())
    return usual and not offloaded and all(type(parameter) is nn.Parameter for parameter in parameters.values())


def _transformers_models(model: nn.Module) -> list[Any]:
    """The transformers models in `model`, innermost first: where two share a config, the outer has the last word."""
    library = sys.modules.get("transformers.modeling_utils")
    found = [module for module in model.modules() if library and isinstance(module, library.PreTrainedModel)]
    return found[::-1]


def _note_removal(owner: Any, sites: list[Site]) -> None:
    """Let the model's own `save_pretrained` write a folder that `load` opens."""
    inside = set(owner.modules())
    if any(site.module in inside for site in sites):
        earlier = getattr(owner.config, "headwise", {})
        owner.config.headwise = manifest_entry(owner, earlier.get("added_biases", ()))
        size_static_cache(owner)


def _renumber_alignment_heads(owner: Any, sites: list[Site], doomed: set[Head]) -> None:
    """Whisper times its words by some cross-attention heads, which it knows by their positions in the tensors."""
    aligned = getattr(getattr(owner, "generation_config", None), "alignment_heads", None)
    inside = set(owner.modules())
    cut = {
        site.module.layer_idx: site for site in sites if site.module in inside and site.path.endswith("encoder_attn")
    }
    if not aligned or not cut:
        return
    renumbered = []
    for layer, position in aligned:
        heads = cut[layer].heads if layer in cut else ()
        if not doomed.intersection(heads[position : position + 1]):
            renumbered.append([layer, position - len(doomed.intersection(heads[:position]))])
    owner.generation_config = copy.deepcopy(owner.generation_config)
    owner.generation_config.alignment_heads = renumbered
    if not renumbered:
        del owner.generation_config.alignment_heads
        warnings.warn("every alignment head was removed: this model can no longer time single words", stacklevel=3)


@contextmanager
def _undone_on_failure(model: nn.Module) -> Iterator[None]:
    """Cutting replaces attributes and never writes into a tensor, so shallow copies can undo it."""
    configs = [owner.config for owner in _transformers_models(model)]
    saved = [
        (thing, type(thing), {name: copy.copy(v) if isinstance(v, dict) else v for name, v in vars(thing).items()})
        for thing in (*model.modules(), *configs)
    ]
    try:
        yield
    except BaseException:
        for thing, kind, attributes in saved:
            thing.__class__ = kind
            vars(thing).clear()
            vars(thing).update(attributes)
        raise
