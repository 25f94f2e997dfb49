"""Find the parts of a model that can be packed, and check that an engine accounts for all that it replaces."""

from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import Any

from torch import nn

from headwise.acceleration.packing import Unsupported
from headwise.models.adapters.sentence import is_saved_whole
from headwise.models.adapters.torch import input_projections
from headwise.models.adapters.transformers import models_in
from headwise.models.following.lone import lone_feed_forwards
from headwise.models.heads import structure_of
from headwise.models.linear import Linear
from headwise.models.stock_code import classes_built_by
from headwise.models.structure import FeedForward, Stack, Structure, UnitGroup

_INERT = (nn.Dropout, nn.Identity)  # in eval mode


def structure_if_known(model: nn.Module) -> Structure | None:
    """`patch` takes some models whose heads cannot be found. Their projections are packed one by one."""
    try:
        return structure_of(model, None if models_in(model) else lone_feed_forwards(model))
    except ValueError:
        return None


def own_modules(model: nn.Module) -> list[nn.Module]:
    """Without the small matrices of adapters, or any module whose forward another library has replaced."""
    adapters = {
        part
        for module in model.modules()
        if (base := Linear(module).base) is not module
        for child in module.children()
        if child is not base
        for part in child.modules()
    }
    # A pipeline's own modules are small, and are saved as they are.
    parts = {part for inner in models_in(model) for part in inner.modules()} if is_saved_whole(model) else None
    modules = [module for module in model.modules() if parts is None or module in parts]
    return [module for module in modules if module not in adapters and "forward" not in vars(module)]


def linears_of(module: nn.Module) -> list[Linear]:
    """The plain projections whose weights this very module holds, in the order of its arguments."""
    linears = input_projections(module).values() if isinstance(module, nn.MultiheadAttention) else [Linear(module)]
    return [linear for linear in linears if linear.is_plain]


def modules_of(group: UnitGroup) -> list[object]:
    """The projections, norms and activation of a sublayer."""
    parts: list[object] = [
        part for linear in (*group.inputs.values(), group.output) for part in linear.module.modules()
    ]
    parts += [norm.module for norm in group.norms]
    return [*parts, group.activation] if isinstance(group, FeedForward) else parts


def modules_around(stack: Stack) -> list[object]:
    """The tables, convolutions, norms and projections before and after a stack's blocks."""
    embeddings, pooler = stack.embeddings, stack.pooler
    assert embeddings is not None
    linears = filter(None, (embeddings.projection, pooler.dense if pooler else None))
    patch_parts = () if embeddings.patches is None else embeddings.patches.children()
    return [
        *embeddings.tables,
        *(embeddings.relative_bias, embeddings.relative_states, embeddings.relative_norm),
        *embeddings.convolutions,
        *(part for part in patch_parts if type(part) is nn.Embedding),
        *(part for linear in linears for part in linear.module.modules()),
        *(norm.module for norm in (stack.first_norm, stack.last_norm) if norm),
        pooler and pooler.activation,
    ]


def check_accounted_for(module: nn.Module, computed: Iterable[object]) -> None:
    """Each module inside must be one that the engine computes, do nothing, or be of a class that its parent builds."""
    known = Counter(map(id, computed))  # a module that stands in a second slot runs a second time
    parents: list[tuple[nn.Module, Any]] = [(module, type(module))]
    built_by = cache(classes_built_by)
    for parent, builder in parents:
        for name, child in parent._modules.items():
            known[id(child)] -= 1
            if child is None or known[id(child)] >= 0 or type(child) in _INERT:
                continue
            if type(child) is nn.ModuleList:
                parents.append((child, builder))
            elif isinstance(child, built_by(builder)):
                parents.append((child, type(child)))
            else:
                raise Unsupported(f"its {name} is a {type(child).__name__}, which the core does not compute there")
