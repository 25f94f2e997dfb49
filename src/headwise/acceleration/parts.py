"""Find the parts of a model that can be packed."""

from torch import nn

from headwise.models.adapters.sentence import is_pipeline
from headwise.models.adapters.transformers import models_in
from headwise.models.heads import structure_of
from headwise.models.linear import Linear
from headwise.models.structure import Structure


def structure_if_known(model: nn.Module) -> Structure | None:
    """`patch` takes some models whose heads cannot be found. Their projections are packed one by one."""
    try:
        return structure_of(model)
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
    parts = {part for inner in models_in(model) for part in inner.modules()} if is_pipeline(model) else None
    modules = [module for module in model.modules() if parts is None or module in parts]
    return [module for module in modules if module not in adapters and "forward" not in vars(module)]


def linears_of(module: nn.Module) -> list[Linear]:
    """The plain projections whose weights this very module holds, in the order of its arguments."""
    if isinstance(module, nn.MultiheadAttention):
        linears = [structure_of(module).sites[0].inputs[role] for role in "qkv"]
    else:
        linears = [Linear(module)]
    return [linear for linear in linears if linear.is_plain]
