"""Tell whether a base model does more than its stack says, and so cannot be fused."""

from typing import Any

from torch import nn

from headwise.models.adapters.base_models import layout_of
from headwise.models.adapters.layouts import Location
from headwise.models.adapters.model_layouts import ModelLayout
from headwise.models.adapters.transformers import has_own_attention_function
from headwise.models.stock_code import classes_built_by
from headwise.models.structure import Site, Stack


def obstacle_to_fusing(stack: Stack) -> str | None:
    """For a stack with embeddings."""
    model: Any = stack.model
    layout, config, here = layout_of(model), model.config, Location({"": model}, "")
    assert layout is not None
    if has_own_attention_function(model):
        return f"it uses the attention function {config._attn_implementation!r}"
    if [block.module for block in stack.blocks] != list(here.find(layout.blocks) or ()):
        return "a layer is repeated, or is not the family's own"
    if getattr(config, "tie_last_hidden_states", None) not in (None, layout.ties_last_state):
        return "its config sets tie_last_hidden_states"
    if stack.pooler is None and here.find(layout.pooler) is not None:
        return "its pooler is not the family's own"
    found = (test(stack, layout, here) for test in (_direction, _cross_attention, _numbering, _embeddings))
    return next(filter(None, found), None)


def _direction(stack: Stack, layout: ModelLayout, model: Location) -> str | None:
    causal = [site.causal for site in stack.sites if not site.cross]
    if not layout.causal:
        is_causal = model.find("config.is_decoder") or model.find("config.is_causal") or any(causal)
        return "it is set up as a decoder" if is_causal else None
    sees_ahead = model.find("config.is_causal") is False or model.find("config.use_bidirectional_attention")
    return "it is set up to attend both ways" if sees_ahead or (layout.language_model and not all(causal)) else None


def _cross_attention(stack: Stack, layout: ModelLayout, model: Location) -> str | None:
    crossing = [site for site in stack.sites if site.cross]
    if not layout.crosses:
        is_marked = any(getattr(module, "is_cross_attention", False) for module in model.module.modules())
        return "it has cross attention" if crossing or is_marked or model.find("config.add_cross_attention") else None
    if len(crossing) != len(stack.blocks) or not model.find("config.is_encoder_decoder"):
        return "it is set up without an encoder"
    is_causal = model.find("config.is_causal") or any(site.causal for site in crossing)
    return "its cross attention is causal" if is_causal else None


def _numbering(stack: Stack, layout: ModelLayout, model: Location) -> str | None:
    """A layer finds its cache by its number, and a decoder with no encoder runs as many as its config says."""
    if layout.language_model is None:
        return None
    is_in_order = all(
        group.module.layer_idx == number
        for number, block in enumerate(stack.blocks)
        for group in block.sublayers
        if isinstance(group, Site)
    )
    runs_all = layout.crosses or len(stack.blocks) <= model.find("config.num_hidden_layers")
    return None if is_in_order and runs_all else "its layers are not numbered as they run"


def _embeddings(stack: Stack, layout: ModelLayout, model: Location) -> str | None:
    own_classes = classes_built_by(type(model.module))
    tables = layout.tokens, layout.token_types, layout.positions, layout.relative_bias, layout.relative_states
    for path in filter(None, tables):
        if (table := model.find(path)) is None:
            continue
        # A scale or an offset that a table holds takes its own class's forward.
        held = [each for each in (layout.token_scale, layout.first_position) if each and each.startswith(f"{path}.")]
        is_plain = type(table) is nn.Embedding and all(model.find(each) is None for each in held)
        if not (is_plain or (isinstance(table, nn.Embedding) and type(table) in own_classes)) or table.max_norm:
            return f"its {path} is not a plain nn.Embedding"
    types = model.find(layout.embeddings and f"{layout.embeddings}.token_type_ids")
    if model.find(layout.token_types) is not None and types is not None and types.any():
        return "its default token types are not zeros"
    for path in filter(None, (layout.rotary, layout.patches)):
        if type(model.find(path)) not in own_classes:
            return f"its {path} is not the family's own"
    return None
