"""Engines for the parts of any model: a projection, a whole feed-forward sublayer, and an embedding table."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headwise.acceleration.engine import REFUSALS, Engine, Materials
from headwise.acceleration.guard import GRADIENTS
from headwise.acceleration.matrices import is_packed_table
from headwise.acceleration.packing import Unsupported
from headwise.acceleration.parts import check_accounted_for, modules_of
from headwise.acceleration.stacks import feed_forward_spec
from headwise.backends.cpu import packed
from headwise.models.adapters.torch import input_projections
from headwise.models.following.findings import feed_forward_of
from headwise.models.following.lone import lone_pair
from headwise.models.linear import Linear
from headwise.models.structure import FeedForward

RowWise = Callable[[Tensor], Tensor]

_ARGUMENTS = "it was not given just one tensor, by position"


class PackedLinear(Engine):
    path = "packed"

    def __init__(self, module: nn.Module, materials: Materials) -> None:
        linear = Linear(module)
        if linear.is_plain and not linear.merged.numel():
            raise Unsupported("it has no weights left")
        self.projection = materials.packer.projection(linear)
        self._run = partial(_by_rows, self.projection, linear.dtype, linear.dtype)

    @staticmethod
    def inner_modules(module: nn.Module) -> Sequence[nn.Module]:
        return list(module.modules())[1:]

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) != 1 or kwargs:
            raise Unsupported(_ARGUMENTS)
        return self._run(args[0])


class PackedFeedForward(PackedLinear):
    """For a module that is just down(activation(up(x))), perhaps gated."""

    def __init__(self, module: nn.Module, materials: Materials) -> None:
        groups = [group for group in materials.structure().feed_forwards if group.module is module]
        if not groups:
            raise Unsupported("it is no longer laid out as its family is")
        check_accounted_for(module, modules_of(groups[0]))
        self._pack(groups[0], materials)

    def _pack(self, group: FeedForward, materials: Materials) -> None:
        run = packed.FeedForward(feed_forward_spec(group, materials.packer))
        self._run = partial(_by_rows, run, group.inputs["up"].dtype, group.output.dtype)


class PackedOwnFeedForward(PackedFeedForward):
    """For such a module that the user wrote."""

    reads_own_code = True
    keeps_inner_paths = True

    def __init__(self, module: nn.Module, materials: Materials) -> None:
        if (pair := lone_pair(module)) is None:
            raise Unsupported("it is no longer just its projections and an activation")
        self._pack(feed_forward_of(module, pair), materials)


class PackedInputs(Engine):
    """For torch's attention, which keeps the weights of q, k and v itself."""

    path = "packed"

    def __init__(self, module: nn.Module, materials: Materials) -> None:
        self._module, inputs, packer = module, input_projections(module), materials.packer
        roles = ["q", "k", "v"] + ["qkv"] * (module.in_proj_weight is not None)
        self._projections = {each: packer.projection(*(inputs[role] for role in each)) for each in roles}
        self._dtype = inputs["q"].dtype

    def __call__(self, x: Tensor, name: str, weight: Tensor, bias: Tensor | None) -> Tensor:
        projection = self._projections["qkv" if weight is self._module.in_proj_weight else name[0]]
        return _by_rows(projection, self._dtype, self._dtype, x)


class RoundedEmbedding(Engine):
    """Looks rows up in a packed matrix, which a tied output layer shares."""

    path = "rounded"

    def __init__(self, module: Any, materials: Materials) -> None:
        if not is_packed_table(module):
            raise Unsupported("it is not rounded")
        if module.max_norm is not None:
            raise Unsupported("it has a max_norm")
        self._module, self._dtype, self._matrix = module, module.weight.dtype, materials.packer.matrix(Linear(module))

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) != 1 or kwargs or type(ids := args[0]) is not Tensor:
            raise Unsupported(_ARGUMENTS)
        try:
            rows = self._matrix.rows(ids.long() if ids.dtype is torch.int32 else ids).to(self._dtype)
        except REFUSALS as refusal:
            raise Unsupported(str(refusal)) from None
        if type(self._module) is nn.Embedding:
            return rows
        # A subclass may scale what it looks up, so it looks up in a table of just these rows.
        table = copy.copy(self._module)
        vars(table).update(_parameters={**table._parameters, "weight": rows.view(-1, rows.shape[-1])}, padding_idx=None)
        return type(table).forward(table, torch.arange(ids.numel(), device="cpu").view(ids.shape))


def _by_rows(run: RowWise, takes: torch.dtype, gives: torch.dtype, x: Tensor) -> Tensor:
    """`run` works in float32."""
    if type(x) is Tensor and x.dtype is takes and x.is_cpu and x.layout is torch.strided and not x.is_neg():
        if x.requires_grad and torch.is_grad_enabled():
            raise Unsupported(GRADIENTS)
        try:
            if not x.is_nested:
                return run(x) if takes is gives is torch.float32 else run(x.float()).to(gives)
            texts = x.unbind()  # nn.TransformerEncoder nests a padded batch
            rows = run(torch.cat(texts).float()).to(gives)
            return torch.nested.as_nested_tensor(list(rows.split(list(map(len, texts)))))
        except REFUSALS:
            pass
    raise Unsupported("its input was not a tensor of its dtype and width on the CPU")
