"""The base models that can be fused: what lies around their blocks, and which classes put a head on them."""

from dataclasses import replace

from torch import nn

from headwise.models.adapters.families import FAMILIES, OTHERS, ModelLayout, TaskHead
from headwise.models.adapters.layouts import Location
from headwise.models.adapters.transformers import family_of_class
from headwise.models.linear import Linear
from headwise.models.stock_code import class_defining
from headwise.models.structure import Embeddings, OutputLayer, Pooler, Stack


def is_fusable(module: nn.Module) -> bool:
    """Whether this has the forward of a base model that can be fused."""
    return layout_of(module) is not None


def is_language_model(module: nn.Module) -> bool:
    """Whether this has the forward of such a model with its output layer."""
    name, layout = _class_and_layout(module)
    return layout is not None and name == layout.language_model


def task_head_of(module: nn.Module) -> TaskHead | None:
    """For a module with the forward of such a family's classifier."""
    kind = class_defining(type(module), "forward")
    is_shared = (kind.__module__, kind.__name__) == ("transformers.modeling_layers", "GenericForSequenceClassification")
    if (
        layout := layout_of(module.get_submodule("base_model"))
        if is_shared
        else layout_of(module, "ForSequenceClassification")
    ):
        return layout.classifier
    return layout.multiple_choice if (layout := layout_of(module, "ForMultipleChoice")) else None


def layout_of(module: nn.Module, suffix: str = "Model") -> ModelLayout | None:
    name, layout = _class_and_layout(module)
    return layout if layout is not None and name == layout.prefix + suffix else None


def with_embeddings(stack: Stack, location: Location) -> Stack:
    """The stack here with what its model has before and after the blocks, if the family's row says."""
    if stack.model is None or (layout := layout_of(stack.model)) is None:
        return stack
    find = Location({"": stack.model}, "").find
    if find(layout.tokens) is None:
        return stack
    embeddings = Embeddings(
        tokens=find(layout.tokens),
        token_types=find(layout.token_types),
        positions=find(layout.positions),
        projection=None if find(layout.projection) is None else Linear(find(layout.projection)),
        rotary=find(layout.rotary),
        relative_bias=find(layout.relative_bias),
        token_scale=find(layout.token_scale),
    )
    dense, activation = (getattr(find(layout.pooler), name, None) for name in ("dense", "activation"))
    pooler = None if dense is None or activation is None else Pooler(Linear(dense), activation)
    above, output_layer = location.up(), None
    if above is not None and is_language_model(above.module):
        output_layer = OutputLayer(Linear(above.find("lm_head")), above.find(layout.logit_softcap))
    return replace(stack, embeddings=embeddings, pooler=pooler, output_layer=output_layer)


def _class_and_layout(module: nn.Module) -> tuple[str, ModelLayout | None]:
    kind = class_defining(type(module), "forward")
    return kind.__name__, FAMILIES.get(family_of_class(kind), OTHERS).model
