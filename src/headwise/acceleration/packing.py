"""Turn the parts of a `Structure` into the core's, reusing the projections whose weights have not changed."""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headwise.acceleration.int8 import input_scale_of, unless_ones
from headwise.acceleration.rounding import quantize
from headwise.backends.cpu import core, packed, specs
from headwise.models.linear import Linear
from headwise.models.stock_code import is_library_function
from headwise.models.structure import FeedForward, Norm, Site, Stack, UnitGroup

_ACTIVATIONS: dict[specs.Activation, Callable[[Tensor], Tensor]] = {
    "gelu": torch.ops.aten.gelu,
    "gelu_tanh": partial(torch.ops.aten.gelu, approximate="tanh"),
    "relu": torch.ops.aten.relu,
    "silu": torch.ops.aten.silu,
    "tanh": torch.ops.aten.tanh,
}


class Unsupported(Exception):
    """Says why the core cannot run some modules as they are now, or cannot serve one call."""


class Packer:
    """One round of packing. It keeps what it packed for the next round to reuse."""

    def __init__(self, earlier: "Packer | None" = None) -> None:
        self._earlier = {} if earlier is None else earlier._packed
        self._packed: dict[Hashable, packed.Projection] = {}
        self.precisions: set[str] = set()

    def close(self) -> None:
        self._earlier = {}

    def stack(self, stack: Stack) -> packed.Stack:
        assert stack.embeddings is not None
        blocks = []
        for block in stack.blocks:
            site, *others = block.sublayers
            if not isinstance(site, Site) or len(others) != 1 or not isinstance(others[0], FeedForward):
                raise Unsupported("a layer is not self-attention and then a feed-forward sublayer")
            feed_forward = self.feed_forward(others[0])._replace(norms=_norms_of(others[0]))
            blocks.append(specs.BlockSpec(self.attention(site, stack), feed_forward))
        widen = None if (linear := stack.embeddings.projection) is None else self.projection(linear)
        return packed.Stack(specs.StackSpec(tuple(blocks), _norm(stack.first_norm), widen, _norm(stack.last_norm)))

    def attention(self, site: Site, stack: Stack) -> specs.AttentionSpec:
        spec = specs.AttentionSpec(
            qkv=self.projection(*(site.inputs[role] for role in "qkv")),
            output=self.projection(site.output),
            head_size=site.head_size,
            kv_index=site.kv_index,
            scale=site.scale,
            causal=site.causal,
            window=site.window,
            norms=_norms_of(site),
        )
        if site.rotation is not None:
            return spec._replace(positions="rotary", rotation=stack.rotations.index(site.rotation))
        if stack.embeddings is not None and stack.embeddings.relative_bias is not None:
            return spec._replace(positions="relative", bias_rows=tuple(head.index for head in site.heads))
        return spec

    def feed_forward(self, group: FeedForward) -> specs.FeedForwardSpec:
        """Without its norms."""
        activation = activation_name(group.activation)
        inputs = [group.inputs[role] for role in ("gate", "up") if role in group.inputs]
        up = packed.Projection(*(part for linear in inputs for part in self.projection(linear).parts))
        return specs.FeedForwardSpec(up, self.projection(group.output), activation, "gate" in group.inputs)

    def projection(self, *linears: Linear) -> packed.Projection:
        """These side by side. They must read the same input."""
        for linear in linears:
            if not linear.is_readable:
                raise Unsupported(f"its {type(linear.module).__name__} is more than a weight and a bias")
        weights, biases = [linear.weight for linear in linears], [linear.bias for linear in linears]
        input_scale = input_scale_of(*linears)
        key = tuple(map(_contents, (*weights, *biases, input_scale)))
        found = self._packed[key] = self._earlier.get(key) or _pack(weights, biases, input_scale)
        if weights[0].numel():
            self.precisions.add("float32" if input_scale is None else "int8")
        return found


def activation_name(activation: Any) -> specs.Activation:
    """Found by its values, since a class may compute one of several. A module's code has been checked by now."""
    if isinstance(activation, nn.Identity):
        return "none"
    if isinstance(activation, nn.Module) or is_library_function(activation):
        sizes = torch.logspace(-5, 4, 64, dtype=torch.float32, device="cpu")
        probe = torch.cat([-sizes, sizes])
        found = getattr(activation, "forward", activation)(probe.clone())
        for name, formula in _ACTIVATIONS.items():
            if found.shape == probe.shape and torch.allclose(found, formula(probe), rtol=1e-5, atol=1e-6):
                return name
    raise Unsupported(f"the core lacks its activation, {activation!r:.40}")


def check_weights(weights: Iterable[Tensor]) -> None:
    for weight in weights:
        if type(weight) not in (nn.Parameter, Tensor) or weight.layout != torch.strided:
            raise Unsupported(f"its weights are of type {type(weight).__name__}")
        if not weight.is_cpu:
            raise Unsupported(f"its weights are on {weight.device}, not the CPU")
        if weight.dtype != torch.float32:
            raise Unsupported(f"its weights are {str(weight.dtype).removeprefix('torch.')}, not float32")


def _norms_of(group: UnitGroup) -> specs.SublayerNorms:
    return specs.SublayerNorms(*map(_norm, (group.norm_before, group.norm_output, group.norm_after)))


def _norm(norm: Norm | None) -> specs.NormSpec | None:
    if norm is None:
        return None
    if type(norm.module) is not nn.LayerNorm or len(norm.module.normalized_shape) != 1:
        raise Unsupported(f"the core lacks its {type(norm.module).__name__}")
    return specs.NormSpec("layer", norm.weight, norm.bias, norm.eps)


def _contents(tensor: Tensor | None) -> Hashable:
    return None if tensor is None else (tensor.shape, tensor.stride(), core.native.digest(tensor))


def _pack(weights: list[Tensor], biases: list[Tensor | None], input_scale: Tensor | None) -> packed.Projection:
    weight = weights[0] if len(weights) == 1 else torch.cat(weights)
    pairs = zip(weights, biases, strict=True)
    filled = [part.new_zeros(len(part)) if bias is None else bias for part, bias in pairs]
    bias = None if all(bias is None for bias in biases) else torch.cat(filled)
    stored = weight if input_scale is None else quantize(weight, unless_ones(input_scale), turned=False)
    matrix = packed.Matrix(stored)
    return packed.Projection(matrix.part(bias))
