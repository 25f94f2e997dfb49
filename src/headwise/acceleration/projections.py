"""Engines for the parts of any model: a projection, a whole feed-forward sublayer, and an embedding table."""

import copy
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from headwise.acceleration.engine import REFUSALS, Engine, Materials
from headwise.acceleration.guard import GRADIENTS
from headwise.acceleration.int8 import int8_scales, unless_ones
from headwise.acceleration.packing import Unsupported
from headwise.acceleration.parts import check_accounted_for, modules_of
from headwise.acceleration.rounding import rounded
from headwise.backends.cpu import packed
from headwise.models.adapters.torch import input_projections
from headwise.models.linear import Linear

RowWise = Callable[[Tensor], Tensor]

_ARGUMENTS = "it was not given just one tensor, by position"


class PackedLinear(Engine):
    path = "packed"
    _run: RowWise

    def __init__(self, module: nn.Module, materials: Materials) -> None:
        linear = Linear(module)
        if linear.is_plain and not linear.weight.numel():
            raise Unsupported("it has no weights left")
        self._run = materials.packer.projection(linear)

    @staticmethod
    def inner_modules(module: nn.Module) -> Sequence[nn.Module]:
        return list(module.modules())[1:]

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) != 1 or kwargs:
            raise Unsupported(_ARGUMENTS)
        return _by_rows(self._run, args[0])


class PackedFeedForward(PackedLinear):
    """For a module that is just down(activation(up(x))), perhaps gated."""

    def __init__(self, module: nn.Module, materials: Materials) -> None:
        groups = [group for group in materials.structure().feed_forwards if group.module is module]
        if not groups:
            raise Unsupported("it is no longer laid out as its family is")
        check_accounted_for(module, modules_of(groups[0]))
        self._run = packed.FeedForward(materials.packer.feed_forward(groups[0]))


class PackedInputs(Engine):
    """For torch's attention, which keeps the weights of q, k and v itself."""

    path = "packed"

    def __init__(self, module: nn.Module, materials: Materials) -> None:
        self._module, inputs, packer = module, input_projections(module), materials.packer
        packer.precisions.add("int8" if int8_scales(module) else "float32")
        # Only a call tells whether the three share an input, and packing both ways would double the memory.
        self._projection = cache(torch.no_grad()(lambda roles: packer.projection(*(inputs[role] for role in roles))))

    def __call__(self, x: Tensor, name: str, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _by_rows(self._projection("qkv" if weight is self._module.in_proj_weight else name[0]), x)


class RoundedEmbedding(Engine):
    """Gives the rows that an int8 checkpoint would hold. It rounds them as they are read, so needs no second table."""

    path = "rounded"

    def __init__(self, module: Any, materials: Materials) -> None:
        if "weight" not in int8_scales(module) or not isinstance(module._parameters.get("weight"), nn.Parameter):
            raise Unsupported("it is kept in float32")
        if module.max_norm is not None:
            raise Unsupported("it has a max_norm")
        materials.packer.precisions.add("int8")
        self._module, self._input_scale = module, unless_ones(int8_scales(module)["weight"])

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) != 1 or kwargs or type(ids := args[0]) is not Tensor:
            raise Unsupported(_ARGUMENTS)
        rows = rounded_rows(self._module.weight, self._input_scale, ids)
        if type(self._module) is nn.Embedding:
            return rows
        # A subclass may scale what it looks up, so it looks up in a table of just these rows.
        table = copy.copy(self._module)
        vars(table).update(_parameters={**table._parameters, "weight": rows.view(-1, rows.shape[-1])}, padding_idx=None)
        return type(table).forward(table, torch.arange(ids.numel(), device="cpu").view(ids.shape))


def rounded_rows(table: Tensor, input_scale: Tensor | None, ids: Tensor) -> Tensor:
    return rounded(nn.functional.embedding(ids, table), input_scale)


def _by_rows(run: RowWise, x: Tensor) -> Tensor:
    if type(x) is Tensor and x.dtype is torch.float32 and x.is_cpu and x.layout is torch.strided and not x.is_neg():
        if x.requires_grad and torch.is_grad_enabled():
            raise Unsupported(GRADIENTS)
        try:
            if not x.is_nested:
                return run(x)
            texts = x.unbind()  # nn.TransformerEncoder nests a padded batch
            return torch.nested.as_nested_tensor(list(run(torch.cat(texts)).split(list(map(len, texts)))))
        except REFUSALS:
            pass
    raise Unsupported("its input was not a float32 tensor of the right width on the CPU")
