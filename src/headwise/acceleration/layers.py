"""Shortcuts for the parts of any model: a projection, a whole feed-forward sublayer, and an embedding table."""

import copy
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from headwise.acceleration.marks import marks_of, unless_ones
from headwise.acceleration.packing import Packer, Unfit
from headwise.acceleration.rounding import rounded
from headwise.acceleration.shortcut import GRADIENTS, REFUSALS, Shortcut
from headwise.models.heads import structure_of
from headwise.models.linear import Linear
from headwise.models.structure import FeedForward

RowWise = Callable[[Tensor], Tensor]


class _RowWiseShortcut(Shortcut[RowWise]):
    def __call__(self, *args: Any, **kwargs: object) -> Tensor:
        engine = self.engine()
        if engine is not None and len(args) == 1 and not kwargs and (output := _run(self, engine, args[0])) is not None:
            return output
        return self.original(*args, **kwargs)


class PackedLinear(_RowWiseShortcut):
    def build(self, packer: Packer) -> RowWise:
        linear = Linear(self.module)
        if linear.is_plain and not linear.weight.numel():
            raise Unfit("it has no weights left")
        return packer.projection(linear)


class PackedFeedForward(_RowWiseShortcut):
    """For a module that is just down(activation(up(x))), perhaps gated."""

    def __init__(self, module: nn.Module, block: nn.Module) -> None:
        super().__init__(module)
        self.block = block

    def passed_over(self) -> Iterable[nn.Module]:
        return list(self.module.modules())[1:]

    def build(self, packer: Packer) -> RowWise:
        groups = [group for group in structure_of(self.block).feed_forwards if group.module is self.module]
        if not groups:
            raise Unfit("it is no longer laid out as its family is")
        known = {id(part) for part in parts_of(groups[0])}
        for module in self.passed_over():
            if id(module) not in known and type(module) not in (nn.Dropout, nn.Identity):
                raise Unfit(f"it holds a {type(module).__name__}")
        return packer.feed_forward(groups[0])


class PackedInputs(Shortcut[Callable[[str], RowWise]]):
    """For torch's attention, which keeps the weights of q, k and v itself."""

    method = "_linear"

    def build(self, packer: Packer) -> Callable[[str], RowWise]:
        inputs = structure_of(self.module).sites[0].inputs
        packer.precisions.add("int8" if marks_of(self.module) else "float32")
        # Only a call tells whether the three share an input, and packing both ways would double the memory.
        return cache(torch.no_grad()(lambda roles: packer.projection(*(inputs[role] for role in roles))))

    def __call__(self, x: Tensor, name: str, weight: Tensor, bias: Tensor | None) -> Tensor:
        if (engine := self.engine()) is not None:
            roles = "qkv" if weight is self.module.in_proj_weight else name[0]
            if (output := _run(self, engine(roles), x)) is not None:
                return output
        return self.original(x, name, weight, bias)


class RoundedEmbedding(Shortcut[RowWise]):
    """Gives the rows that an int8 checkpoint would hold. It rounds them as they are read, so needs no second table."""

    path = "rounded"

    def build(self, packer: Packer) -> RowWise:
        if "weight" not in marks_of(self.module) or not isinstance(self.module._parameters.get("weight"), nn.Parameter):
            raise Unfit("it is kept in float32")
        packer.precisions.add("int8")
        return partial(rounded_rows, cast(Tensor, self.module.weight), unless_ones(marks_of(self.module)["weight"]))

    def __call__(self, *args: Any, **kwargs: object) -> Tensor:
        engine = self.engine()
        if engine is None or len(args) != 1 or kwargs or type(args[0]) is not Tensor:
            return self.original(*args, **kwargs)
        rows = engine(args[0])
        if type(self.module) is nn.Embedding:
            return rows
        # A subclass may scale what it looks up, so it looks up in a table of just these rows.
        table: Any = copy.copy(self.module)
        vars(table).update(_parameters={**table._parameters, "weight": rows.view(-1, rows.shape[-1])}, padding_idx=None)
        return type(table).forward(table, torch.arange(args[0].numel(), device="cpu").view(args[0].shape))


def rounded_rows(table: Tensor, input_scale: Tensor | None, ids: Tensor) -> Tensor:
    return rounded(nn.functional.embedding(ids, table), input_scale)


def parts_of(group: FeedForward) -> list[object]:
    """What a packed feed-forward sublayer computes in place of."""
    linears = (*group.inputs.values(), group.output)
    return [group.activation, *(part for linear in linears for part in linear.module.modules())]


def _run(shortcut: Shortcut, engine: RowWise, x: Tensor) -> Tensor | None:
    if type(x) is Tensor and x.dtype is torch.float32 and x.is_cpu and x.layout is torch.strided and not x.is_neg():
        if x.requires_grad and torch.is_grad_enabled():
            shortcut.detour = GRADIENTS
            return None
        try:
            if not x.is_nested:
                return engine(x)
            texts = x.unbind()  # nn.TransformerEncoder nests a padded batch
            return torch.nested.as_nested_tensor(list(engine(torch.cat(texts)).split(list(map(len, texts)))))
        except REFUSALS:
            pass
    shortcut.detour = "its input was not a float32 tensor of the right width on the CPU"
    return None
