"""The base models that can be fused: what lies around their blocks, and which classes put a head on them."""

from dataclasses import replace

from torch import nn

from headwise.models.adapters.families import FAMILIES, OTHERS
from headwise.models.adapters.layouts import Location
from headwise.models.adapters.model_layouts import LanguageModelLayout, ModelLayout, TaskHead
from headwise.models.adapters.transformers import family_of_class
from headwise.models.linear import Linear
from headwise.models.stock_code import class_defining
from headwise.models.structure import Embeddings, OutputLayer, Pooler, Stack


def is_fusable(module: nn.Module) -> bool:
    """Whether this has the forward of a base model that can be fused."""
    return layout_of(module) is not None


def is_language_model(module: nn.Module) -> bool:
    """Whether this has the forward of such a model with its output layer."""
    return _language_model_layout(module) is not None


def decoder_of(language_model: nn.Module) -> nn.Module | None:
    layout = _language_model_layout(language_model)
    return None if layout is None else Location({"": language_model}, "").find(layout.decoder)


def wrapped_encoder(model: nn.Module) -> nn.Module:
    """The encoder that this only hands its calls to, or else the model itself."""
    name, layouts = _class_and_layouts(model)
    return model.get_submodule("encoder") if any(name == layout.wrapper for layout in layouts) else model


def task_head_of(module: nn.Module) -> TaskHead | None:
    """For a module with the forward of such a family's classifier."""
    kind = class_defining(type(module), "forward")
    if (kind.__module__, kind.__name__) == ("transformers.modeling_layers", "GenericForSequenceClassification"):
        layout = layout_of(module.get_submodule("base_model"))
        return None if layout is None else layout.task_heads.get("ForSequenceClassification")
    name, layouts = _class_and_layouts(module)
    heads = (head for layout in layouts for end, head in layout.task_heads.items() if name == layout.prefix + end)
    return next(heads, None)


def layout_of(module: nn.Module) -> ModelLayout | None:
    name, layouts = _class_and_layouts(module)
    return next((layout for layout in layouts if name == layout.prefix + layout.suffix and layout.when(module)), None)


def looked_up_tables(model: nn.Module) -> list[nn.Module]:
    """Those of which each slot takes a row."""
    layout, find = layout_of(model), Location({"": model}, "").find
    paths = () if layout is None else (layout.tokens, layout.token_types, layout.positions)
    return [table for table in map(find, paths) if table is not None]


def pooling_modules(model: nn.Module) -> list[nn.Module]:
    """Those that run as they are, on the last state."""
    layout, find = layout_of(model), Location({"": model}, "").find
    paths = layout.own_pooling.modules if layout is not None and layout.own_pooling is not None else ()
    return [module for module in map(find, paths) if module is not None]


def with_embeddings(stack: Stack, location: Location) -> Stack:
    """The stack here with what its model has before and after the blocks, if the family's row says."""
    here = next((each for each in (location, location.up()) if each and is_fusable(each.module)), None)
    if here is None or (layout := layout_of(here.module)) is None:
        return stack
    find = Location({"": here.module}, "").find
    first_parts = list(map(find, layout.convolutions or (layout.tokens,)))
    if find(layout.blocks.rpartition(".")[0]) is not stack.module or None in first_parts:
        return stack
    embeddings = Embeddings(
        tokens=find(layout.tokens),
        token_types=find(layout.token_types),
        positions=find(layout.positions),
        projection=None if find(layout.projection) is None else Linear(find(layout.projection)),
        rotary=find(layout.rotary),
        token_scale=find(layout.token_scale),
        relative_bias=find(layout.relative_bias),
        relative_states=find(layout.relative_states),
        relative_norm=find(layout.relative_norm),
        convolutions=tuple(map(find, layout.convolutions)),
        activation=layout.activation,
        patches=find(layout.patches),
    )
    dense, activation = (getattr(find(layout.pooler), name, None) for name in ("dense", "activation"))
    pooler = None if dense is None or activation is None else Pooler(Linear(dense), activation)
    around = {"embeddings": embeddings, "pooler": pooler, "output_layer": _output_layer(here)}
    return replace(stack, model=here.module, causal=layout.causal, **around)  # type: ignore[arg-type]


def _output_layer(decoder: Location) -> OutputLayer | None:
    for above in filter(None, (decoder.up(), decoder.up(2))):
        if (layout := _language_model_layout(above.module)) and decoder_of(above.module) is decoder.module:
            linear, scale = Linear(above.find(layout.output_layer)), layout.scale(above.module)
            return OutputLayer(linear, scale, above.find(layout.bias), above.find(layout.softcap))
    return None


def _language_model_layout(module: nn.Module) -> LanguageModelLayout | None:
    name, layouts = _class_and_layouts(module)
    return next((found for layout in layouts if (found := layout.language_model) and found.name == name), None)


def _class_and_layouts(module: nn.Module) -> tuple[str, tuple[ModelLayout, ...]]:
    kind = class_defining(type(module), "forward")
    return kind.__name__, FAMILIES.get(family_of_class(kind), OTHERS).models
