"""Turn the parts of a `Structure` into the core's."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headwise.acceleration.matrices import DTYPES, is_packed_table, matrix_of
from headwise.backends.cpu import packed, specs
from headwise.models.linear import PLAIN_PARAMETERS, Linear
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
    """Packs for one engine. It holds the matrices, so the engine that replaces this one finds those that still fit."""

    def __init__(self) -> None:
        self._matrices: list[packed.Matrix] = []

    @property
    def precisions(self) -> set[str]:
        return {matrix.precision for matrix in self._matrices if matrix.in_features and matrix.out_features}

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
        up = self.projection(*(group.inputs[role] for role in ("gate", "up") if role in group.inputs))
        return specs.FeedForwardSpec(up, self.projection(group.output), activation, "gate" in group.inputs)

    def projection(self, *linears: Linear) -> packed.Projection:
        """These side by side. They must read the same input."""
        parts, matrices = [], {}
        for linear in linears:
            if not linear.is_readable:
                raise Unsupported(f"its {type(linear.module).__name__} is more than a weight and a bias")
            if (key := (linear.module, linear.weights.name)) not in matrices:
                matrices[key] = self.matrix(linear)
            spans, bias = linear.weights.spans(matrices[key].out_features), linear.bias
            biases = [None] * len(spans) if bias is None else bias.detach().split(list(map(len, spans)))
            parts += [matrices[key].part(each, span.start, span.stop) for span, each in zip(spans, biases, strict=True)]
        return packed.Projection(*parts)

    def table(self, embedding: nn.Embedding) -> Tensor | packed.Matrix:
        return self.matrix(Linear(embedding)) if is_packed_table(embedding) else embedding.weight

    def matrix(self, linear: Linear) -> packed.Matrix:
        self._matrices.append(matrix := matrix_of(linear))
        return matrix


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
        if type(weight) not in (*PLAIN_PARAMETERS, Tensor) or weight.layout != torch.strided:
            raise Unsupported(f"its weights are of type {type(weight).__name__}")
        if not weight.is_cpu:
            raise Unsupported(f"its weights are on {weight.device}, not the CPU")
        if weight.dtype not in DTYPES:
            dtype = str(weight.dtype).removeprefix("torch.")
            raise Unsupported(f"its weights are {dtype}, not float32, bfloat16 or float16")


def _norms_of(group: UnitGroup) -> specs.SublayerNorms:
    return specs.SublayerNorms(*map(_norm, (group.norm_before, group.norm_output, group.norm_after)))


def _norm(norm: Norm | None) -> specs.NormSpec | None:
    if norm is None:
        return None
    if type(norm.module) is not nn.LayerNorm or len(norm.module.normalized_shape) != 1:
        raise Unsupported(f"the core lacks its {type(norm.module).__name__}")
    weight, bias = (None if each is None else each.float() for each in (norm.weight, norm.bias))
    return specs.NormSpec("layer", weight, bias, norm.eps)
