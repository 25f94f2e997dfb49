"""Copies of a model that share its weights' memory, and so cost almost none."""

import copy
from collections import OrderedDict
from itertools import chain
from types import FunctionType
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor, nn

from headwise.models.edits import current_attributes
from headwise.models.quantized import is_quantized
from headwise.models.torch_layers import swap_in
from headwise.support.substitution import substituted

Model = TypeVar("Model", bound=nn.Module)

_MUTABLE = (dict, OrderedDict, list, set)
_frozen_modules: WeakSet[nn.Module] = WeakSet()


def weight_sharing_copy(model: nn.Module) -> nn.Module:
    """Its parameters are the same objects, so one optimiser trains both. Rounded ones share only their integers."""
    shared = (tensor for tensor in chain(model.parameters(), model.buffers()) if not is_quantized(tensor))
    return copy.deepcopy(model, {id(tensor): tensor for tensor in shared})


def private_copy(model: Model, *, fast_paths: bool = False) -> Model:
    """A frozen copy to measure, unseen by other threads. torch's layers in it avoid their fused paths."""
    twin = frozen_copy(model, fast_paths=fast_paths)
    for module in twin.modules():
        if type(module) is nn.MultiheadAttention and "forward" not in vars(module):
            swap_in(nn.ModuleList([module]))
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    return twin


def frozen_copy(model: Model, *, fast_paths: bool = False) -> Model:
    """In eval mode, with modules, hook tables, configs and frozen parameters of its own. All else is shared.

    With `fast_paths`, an accelerated model stays so, and packs its weights again when it is first called.
    """
    twins: dict[int, Any] = {id(module): object.__new__(type(module)) for module in model.modules()}
    forwards = [vars(module)["forward"] for module in model.modules() if "forward" in vars(module)]
    wrappers = {id(each) for each in forwards if isinstance(type(each).__call__, FunctionType)}

    def twin_of(value: Any) -> Any:
        if id(value) not in twins:
            if isinstance(value, Tensor):
                twins[id(value)] = _frozen(value)
            elif hasattr(type(value), "is_fast_path") or hasattr(type(value), "_attn_implementation"):
                # A config and a view of it have one `__dict__`, and get one copy. A fast path's copy is not packed.
                if id(vars(value)) not in twins:
                    twins[id(vars(value))] = twin = copy.copy(value)
                    vars(twin).update(substituted(vars(twin), twin_of))
                return twins[id(vars(value))]
            elif id(value) in wrappers:
                twins[id(value)] = twin = object.__new__(type(value))
                vars(twin).update(substituted(vars(value), twin_of))
        return twins.get(id(value), value)

    with torch.inference_mode(False):
        for module in model.modules():
            # Compiled code and fast paths are bound to the original modules, so they are left out.
            state = current_attributes(module)
            state = {
                name: part for name, part in state.items() if fast_paths or not hasattr(type(part), "is_fast_path")
            }
            state.pop("_compiled_call_impl", None)
            if "_orig_mod" in module._modules:
                state["forward"] = module._orig_mod
            state = {name: value.copy() if type(value) in _MUTABLE else value for name, value in state.items()}
            vars(twins[id(module)]).update(substituted(state, twin_of))
    twin = twins[id(model)]
    twins.clear()  # `twin_of` is in a cycle, which would hold the weights until the next collection
    _frozen_modules.update(twin.modules())
    return twin.eval()


def is_frozen_copy(module: nn.Module) -> bool:
    return module in _frozen_modules


def _frozen(tensor: Tensor) -> Tensor:
    """A tensor that was made in inference mode is cloned, as autograd refuses it."""
    if is_quantized(tensor):
        return tensor.twin(requires_grad=False)
    if not (tensor.requires_grad or tensor.is_inference() or type(tensor) is nn.Parameter):
        return tensor
    data = tensor.detach().clone() if tensor.is_inference() else tensor.detach()
    return nn.Parameter(data, False) if isinstance(tensor, nn.Parameter) else data
