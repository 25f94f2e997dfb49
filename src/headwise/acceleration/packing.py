"""Pack projections for the core, reusing those whose weights have not changed."""

from collections.abc import Hashable, Iterable

import torch
from torch import nn

from headwise.acceleration.marks import input_scale_of, marks_of, unless_ones
from headwise.acceleration.rounding import quantize
from headwise.acceleration.watch import Snapshot, tables_of
from headwise.backends.cpu import packed
from headwise.models.linear import Linear
from headwise.models.structure import FeedForward, Norm


class Unfit(Exception):
    """Says why modules, as they are now, cannot run on packed weights."""


class Packer:
    """One round of packing. It keeps what it packed for the next round to reuse."""

    def __init__(self, earlier: "Packer | None" = None) -> None:
        self._earlier = {} if earlier is None else earlier._packed
        self._packed: dict[Hashable, tuple[Snapshot, packed.Projection]] = {}
        self.precisions: set[str] = set()

    def close(self) -> None:
        self._earlier = {}

    def projection(self, *linears: Linear) -> packed.Projection:
        """These side by side. They must read the same input."""
        tables: list[dict] = []
        for linear in linears:
            if not linear.is_readable:
                raise Unfit(f"its {type(linear.module).__name__} is more than a weight and a bias")
            tables += [linear.base._parameters, marks_of(linear.base)]
            if linear.base is not linear.module:
                tables += [table for part in linear.module.modules() for table in tables_of(part)]
        snapshot = Snapshot(tables, [weight for linear in linears for weight in linear.parameters()])
        key = snapshot.stamp, *(linear.weights for linear in linears)
        input_scale = input_scale_of(*linears)
        earlier = self._earlier.get(key)
        self._packed[key] = earlier if earlier and earlier[0].holds() else (snapshot, _pack(linears, input_scale))
        if all(weight.numel() for weight in linears[0].parameters()):
            self.precisions.add("float32" if input_scale is None else "int8")
        return self._packed[key][1]

    def feed_forward(self, group: FeedForward, **norms: packed.Norm | None) -> packed.FeedForward:
        if group.activation_name is None:
            raise Unfit(f"the core lacks its activation, {group.activation!r:.40}")
        up, down = self.projection(group.inputs["up"]), self.projection(group.output)
        gate = self.projection(group.inputs["gate"]) if "gate" in group.inputs else None
        return packed.FeedForward(up, down, group.activation_name, gate, **norms)


def norm_of(norm: Norm | None) -> packed.Norm | None:
    if norm is None:
        return None
    if type(norm.module) is not nn.LayerNorm:
        raise Unfit(f"the core lacks its {type(norm.module).__name__}")
    return packed.Norm(norm.weight, norm.bias, norm.eps)


def check_weights(weights: Iterable[torch.Tensor]) -> None:
    for weight in weights:
        if type(weight) not in (nn.Parameter, torch.Tensor) or weight.layout != torch.strided:
            raise Unfit(f"its weights are of type {type(weight).__name__}")
        if not weight.is_cpu:
            raise Unfit(f"its weights are on {weight.device}, not the CPU")
        if weight.dtype != torch.float32:
            raise Unfit(f"its weights are {str(weight.dtype).removeprefix('torch.')}, not float32")


def _pack(linears: tuple[Linear, ...], input_scale: torch.Tensor | None) -> packed.Projection:
    weights, biases = [linear.weight for linear in linears], [linear.bias for linear in linears]
    weight = weights[0] if len(weights) == 1 else torch.cat(weights)
    pairs = zip(weights, biases, strict=True)
    filled = [part.new_zeros(len(part)) if bias is None else bias for part, bias in pairs]
    bias = None if all(bias is None for bias in biases) else torch.cat(filled)
    return packed.Projection(weight if input_scale is None else quantize(weight, unless_ones(input_scale)), bias)
