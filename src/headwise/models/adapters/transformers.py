"""Describe the modules of transformers by the table of families, and keep them working once they are cut."""

import copy
import inspect
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from headwise.models.adapters.families import FAMILIES, OTHERS, UNSUPPORTED_OPTIONS, AttentionLayout
from headwise.models.adapters.layouts import BlockLayout, Location, site_at, split
from headwise.models.copies import is_frozen_copy
from headwise.models.edits import lasting_attribute, set_for_good
from headwise.models.linear import Linear
from headwise.models.names import Head
from headwise.models.stock_code import is_library_function
from headwise.models.structure import FeedForward, Site, UnitGroup

if TYPE_CHECKING:
    from transformers import PreTrainedModel

NAME = "headwise"  # of our attention function, in a transformers config
STOCK_ATTENTION = "_headwise_replaces"  # on a patched attention module: "eager" or "sdpa", if it had one of those
# These act before the softmax. Any other part with weights might mix the heads' outputs, which would defeat a gate.
_HARMLESS_PARTS = {"q_norm", "k_norm", "q_layernorm", "k_layernorm", "relative_attention_bias"}
_HEAD_SIZES = ("head_dim", "attention_head_size", "key_value_proj_dim", "head_size")
_SUBCLASSES = "headwise.models.adapters.own_attention"
_INTERFACE = "ALL_ATTENTION_FUNCTIONS"


def family_of(module: nn.Module) -> str:
    """The package in transformers.models that defines the module's class, or "other"."""
    return family_of_class(type(module).__mro__[type(module).__module__ == _SUBCLASSES])


def family_of_class(kind: type) -> str:
    package = kind.__module__.split(".")
    return package[2] if package[:2] == ["transformers", "models"] else "other"


def uses_attention_interface(module: nn.Module) -> bool:
    return type(module).__module__ == _SUBCLASSES or _calls_interface(type(module).forward, type(module).__name__)


@cache
def _calls_interface(forward: Callable, name: str) -> bool:
    """transformers has no flag for this, and itself decides it by the source."""
    forward = inspect.unwrap(forward)
    if _INTERFACE not in getattr(forward, "__globals__", ()):
        return False
    try:
        return _INTERFACE in inspect.getsource(forward)
    except OSError:  # a class typed at a prompt
        return name.endswith("Attention")


def attention_name(location: Location) -> str | None:
    """Of the attention function that the module here uses, apart from temporary edits."""
    config = lasting_attribute(location.module, "config")
    if config is None and (above := location.up()) is not None:
        return attention_name(above)
    return getattr(getattr(config, "real", config), "_attn_implementation", None)


def was_eager(attention: nn.Module) -> bool:
    return getattr(attention, STOCK_ATTENTION, None) == "eager"


def replaced_attention(attention: nn.Module) -> Callable | None:
    """The function that a patched module would call in stock, if that is no longer the library's own."""
    if (name := getattr(attention, STOCK_ATTENTION, None)) is None:
        return None
    eager = getattr(sys.modules[type(attention).__module__], "eager_attention_forward", None)
    function = getattr(sys.modules["transformers.modeling_utils"], _INTERFACE).get(name, eager)
    return None if function is None or _is_library_function(function) else function


_is_library_function = lru_cache(64)(is_library_function)


def has_own_attention_function(model: "PreTrainedModel") -> bool:
    """Whether its config names an attention function that neither transformers nor headwise wrote."""
    functions = getattr(sys.modules["transformers.modeling_utils"], _INTERFACE)
    function = functions.get(model.config._attn_implementation)
    return function is not None and not is_library_function(function)


def subclass_for(module: nn.Module) -> type[nn.Module] | None:
    """For a known module that computes attention itself, its subclass that uses the attention interface."""
    for layout in FAMILIES.get(family_of(module), OTHERS).attention:
        if layout.subclass and module._modules.keys() >= layout.inputs.keys():
            from headwise.models.adapters import own_attention

            return getattr(own_attention, layout.subclass)
    return None


def subclass_attributes(location: Location) -> dict[str, object]:
    """What to set on the module here so that it takes our subclass, if it has one."""
    if (subclass := subclass_for(location.module)) is None:
        return {}
    attributes = {"config": getattr(location.nearest("config"), "config", None), "__class__": subclass}
    if "_old_forward" in vars(location.module):  # where accelerate keeps it
        attributes["_old_forward"] = partial(subclass.forward, location.module)
    return attributes


def is_attention(module: nn.Module) -> bool:
    return uses_attention_interface(module) or subclass_for(module) is not None


def is_named_attention(module: nn.Module) -> bool:
    """Whether transformers calls it attention, whatever it computes."""
    return type(module).__module__.startswith("transformers") and type(module).__name__.endswith("Attention")


def unsupported_option(attention: nn.Module) -> str | None:
    """An option that the module gives its attention function, and that ours lacks."""
    found = (option for option, names in UNSUPPORTED_OPTIONS.items() if re.fullmatch(names, type(attention).__name__))
    return next(found, None)


def switches_to_eager(module: Any) -> bool:
    """Whether this is a stack that its model's `generate` may switch to eager attention for good."""
    return FAMILIES.get(module.config.model_type, OTHERS).switches_to_eager and hasattr(module, "layers")


def block_layouts(site: Site, block: nn.Module) -> tuple[BlockLayout, ...]:
    return FAMILIES.get(site.family, OTHERS).blocks if family_of(block) == site.family else ()


def describe(location: Location, stack: str, layer: int, cross: bool) -> Site:
    module, family = location.module, family_of(location.module)
    layout = _layout_of(location) if is_attention(module) else None
    width = Linear(location.find(layout.output)).in_features if layout else 0
    size = next((size for name in _HEAD_SIZES if isinstance(size := getattr(module, name, None), int)), 0)
    if not (layout and width and size) or width % size or getattr(module, "v_head_dim", size) != size:
        raise ValueError(
            f"headwise cannot tell where the heads of {type(module).__name__} are. It knows "
            f"{', '.join(sorted(FAMILIES))}, and families whose attention is laid out like theirs"
        )
    count = len(getattr(module, "kept_heads", range(width // size)))
    group = getattr(module, "num_key_value_groups", 1)
    kv_index = vars(getattr(module, "config", module)).get("kv_index")
    kv_count = len(set(kv_index)) if kv_index else count // group
    inputs = {name: Linear(location.find(name)) for name in layout.extras if hasattr(module, name)}
    for name, roles in layout.inputs.items():
        widths = {role: size * (count if role == "q" else kv_count) for role in roles.split()}
        inputs |= split(location.find(name), widths, max(1, count * layout.interleaved))
    return site_at(
        location,
        stack,
        layer,
        count,
        group,
        inputs=inputs,
        output=Linear(location.find(layout.output)),
        size=size,
        kv_index=kv_index,
        scale=getattr(module, "scaling", size**-0.5) if layout.scale is None else layout.scale(module),
        cross=cross,
        causal=getattr(subclass_for(module) or module, "is_causal", False),
        window=layout.window(location),
        softcap=location.find(layout.softcap),
        rotation=layout.rotation(location),
        position_inputs=layout.position_inputs(module),
        family=family,
        is_guess=family not in FAMILIES,
        after_cut=partial(_after_heads_cut, layout, location),
    )


def _layout_of(location: Location) -> AttentionLayout | None:
    """The layout that accounts for every part of an attention module, if there is one."""
    children = dict(location.module.named_children())
    weighted = {name for name, child in children.items() if next(child.parameters(), None) is not None}
    for layout in FAMILIES.get(family_of(location.module), OTHERS).attention:
        if (
            children.keys() >= layout.inputs.keys()
            and weighted <= {*layout.inputs, layout.output, *layout.extras, *layout.other_parts, *_HARMLESS_PARTS}
            and isinstance(location.find(layout.output), nn.Module)
            and layout.when(location.module)
        ):
            return layout
    return None


def _after_heads_cut(layout: AttentionLayout, location: Location, site: Site, kept: Sequence[int]) -> None:
    from headwise.models.adapters.pruned import PrunedConfig

    module: Any = site.module
    if not kept:
        _empty(site, site.size)  # an emptied layer runs one placeholder head
    count, kv_index = len(kept) or 1, site.regroup(kept)[1]
    groups = Counter(kv_index).values()
    sizes = dict.fromkeys(layout.counts, count) | dict.fromkeys(layout.widths, count * site.size)
    sizes |= {"num_key_value_groups": max(groups, default=1), "num_key_value_heads": len(groups) or 1}
    sizes = {name: value for name, value in sizes.items() if name in vars(module)}
    for name, value in (sizes | subclass_attributes(location)).items():
        set_for_good(module, name, value)
    is_uneven = len(set(groups)) > 1
    is_special = layout.shared_bias or layout.counts_by_config or isinstance(module.config, PrunedConfig)
    if not kept or is_uneven or is_special:
        module.config = PrunedConfig(module.config, kv_index if is_uneven else None)
        vars(module.config)["num_attention_heads"] = count


def after_units_cut(group: FeedForward, kept: Sequence[int]) -> None:
    if not kept:
        _empty(group, 0)


def _empty(group: UnitGroup, placeholder: int) -> None:
    from headwise.models.adapters.pruned import EmptiedProjection

    width, parts = len(group.output.weight), Counter(linear.module for linear in group.inputs.values())
    shapes = {
        linear.module: (linear.in_features, parts[linear.module] * placeholder) for linear in group.inputs.values()
    }
    for projection, (inputs, outputs) in {**shapes, group.output.module: (placeholder, width)}.items():
        for name, value in {"__class__": EmptiedProjection, "in_features": inputs, "out_features": outputs}.items():
            set_for_good(projection, name, value)


def models_in(model: nn.Module) -> list["PreTrainedModel"]:
    """The transformers models in `model`, innermost first: where two share a config, the outer has the last word."""
    library = sys.modules.get("transformers.modeling_utils")
    return [module for module in model.modules() if library and isinstance(module, library.PreTrainedModel)][::-1]


def model_in_pipeline(model: Any) -> Any:
    """Anything but a `transformers.pipeline` is its own."""
    library = sys.modules.get("transformers.pipelines.base")
    return model.model if library and isinstance(model, library.Pipeline) else model


def trial_inputs(model: "PreTrainedModel") -> dict[str, Tensor]:
    """A small seeded batch for a model of text, images or sound."""
    config, generator = model.config, torch.Generator().manual_seed(0)
    tokens = torch.randint(min(100, getattr(config.get_text_config(), "vocab_size", 1)), (2, 6), generator=generator)
    inputs = {"decoder_input_ids": tokens} if config.is_encoder_decoder else {}
    if model.main_input_name == "pixel_values":
        size = config.image_size if isinstance(config.image_size, Sequence) else [config.image_size] * 2
        inputs["pixel_values"] = torch.randn(1, config.num_channels, *size, generator=generator).to(model.dtype)
    elif model.main_input_name == "input_features" and family_of(model) == "whisper":
        shape = 2, config.num_mel_bins, 2 * config.max_source_positions
        inputs["input_features"] = torch.randn(shape, generator=generator).to(model.dtype)
    elif model.main_input_name == "input_values":
        inputs["input_values"] = torch.randn(1, 4000, generator=generator).to(model.dtype)
    else:
        inputs["input_ids"] = tokens
    return {name: value.to(model.device) for name, value in inputs.items()}


def size_static_cache(model: "PreTrainedModel", sites: Sequence[Site]) -> None:
    """Before a chunked prefill, `generate` would size its static cache by the head counts in the config."""
    causal = [site for site in sites if site.causal]
    if causal and hasattr(model, "_get_static_cache_init_shape"):
        by_layer = {site.layer: site.kv_heads for site in causal}
        layers = getattr(model.config, "layer_types", None) or causal  # some may have no attention
        counts = [by_layer.get(layer) or 1 for layer in range(len(layers))]
        # Unlike a lambda, a partial pickles.
        set_for_good(model, "_get_static_cache_init_shape", partial(tuple, (counts, causal[0].head_size)))


def renumber_alignment_heads(model: "PreTrainedModel", sites: Sequence[Site], doomed: set[Head]) -> None:
    """Whisper times its words by some cross-attention heads, which it knows by their positions in the tensors."""
    aligned = getattr(getattr(model, "generation_config", None), "alignment_heads", None)
    cut = {getattr(site.module, "layer_idx", None): site.heads for site in sites if site.cross}
    if not aligned or not cut:
        return
    renumbered = []
    for layer, position in aligned:
        heads = cut.get(layer, ())
        if not doomed.intersection(heads[position : position + 1]):
            renumbered.append([layer, position - len(doomed.intersection(heads[:position]))])
    model.generation_config = copy.deepcopy(model.generation_config)
    vars(model.generation_config)["alignment_heads"] = renumbered
    if not renumbered:
        del vars(model.generation_config)["alignment_heads"]
        if not is_frozen_copy(model):  # a search tries many shapes that it does not choose
            warnings.warn("every alignment head was removed: this model can no longer time single words", stacklevel=3)
