"""Turn projections and tables into the core's."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from headwise.acceleration.guard import GRADIENTS
from headwise.acceleration.matrices import DTYPES, is_packed_table, matrix_of
from headwise.backends.cpu import packed
from headwise.models.linear import PLAIN_PARAMETERS, Linear


class Unsupported(Exception):
    """Says why the core cannot run some modules as they are now, or cannot serve one call."""


class Packer:
    """Packs for one engine. It holds the matrices, so the engine that replaces this one finds those that still fit."""

    def __init__(self) -> None:
        self._matrices: list[packed.Matrix] = []

    @property
    def precisions(self) -> set[str]:
        return {matrix.precision for matrix in self._matrices if matrix.in_features and matrix.out_features}

    @property
    def is_turned(self) -> bool:
        return any(matrix.turned for matrix in self._matrices)

    def projection(self, *linears: Linear) -> packed.Projection:
        """These side by side. They must read the same input."""
        parts, matrices = [], {}
        for linear in linears:
            if not linear.is_readable:
                raise Unsupported(f"its {type(linear.module).__name__} is more than a weight and a bias")
            if (key := (linear.module, linear.weights.name)) not in matrices:
                matrices[key] = self.matrix(linear)
            spans, bias = linear.weights.spans(matrices[key].out_features), linear.bias
            # A view of the bias would keep its guard from flagging it again.
            biases = [None] * len(spans) if bias is None else bias.detach().clone().split(list(map(len, spans)))
            parts += [matrices[key].part(each, span.start, span.stop) for span, each in zip(spans, biases, strict=True)]
        return packed.Projection(*parts)

    def table(self, embedding: nn.Embedding) -> Tensor | packed.Matrix:
        return self.matrix(Linear(embedding)) if is_packed_table(embedding) else embedding.weight

    def matrix(self, linear: Linear) -> packed.Matrix:
        self._matrices.append(matrix := matrix_of(linear))
        return matrix


def check_weights(weights: Iterable[Tensor]) -> None:
    for weight in weights:
        if type(weight) not in (*PLAIN_PARAMETERS, Tensor) or weight.layout != torch.strided:
            raise Unsupported(f"its weights are of type {type(weight).__name__}")
        if not weight.is_cpu:
            raise Unsupported(f"its weights are on {weight.device}, not the CPU")
        if weight.dtype not in DTYPES:
            dtype = str(weight.dtype).removeprefix("torch.")
            raise Unsupported(f"its weights are {dtype}, not float32, bfloat16 or float16")


def check_input(x: object, *dtypes: torch.dtype) -> Tensor:
    """One whose memory the core can read in PyTorch's place."""
    if type(x) is not Tensor and type(x) is not nn.Parameter:
        raise Unsupported(f"it was given a {type(x).__name__} for a tensor")
    if x.dtype not in dtypes or not x.is_cpu or x.is_nested or x.layout is not torch.strided or x.is_neg():
        raise Unsupported("an input was not a dense tensor of its dtype on the CPU")
    if x.requires_grad and torch.is_grad_enabled():
        raise Unsupported(GRADIENTS)
    return x
