"""The convolutions that turn an image or a spectrogram into a stack's first state, as projections of its windows."""

from typing import Any

import torch
from torch import Tensor, nn

from headwise.acceleration.packing import Unsupported
from headwise.acceleration.stacks import activation_name
from headwise.backends.cpu import packed
from headwise.models.structure import Embeddings


class Convolutions:
    """Unlike PyTorch's, they give a sample the same bits in any batch, and are as quick in 16 bits."""

    def __init__(self, embeddings: Embeddings) -> None:
        # What a module for patches adds to their projection includes the bias.
        self._layers = [_Convolution(each, embeddings.patches is None) for each in embeddings.convolutions]
        self._activation = activation_name(embeddings.activation or nn.Identity())

    def __call__(self, signal: Tensor, length: int, blank: Tensor | None) -> Tensor:
        """float32 [samples, length, features]: `blank`, with the convolved signal added to its last slots."""
        shape = len(signal), length, self._layers[-1].projection.out_features
        states = signal.new_zeros(shape, dtype=torch.float32) if blank is None else blank.expand(shape).clone()
        for sample, state in zip(signal, states, strict=True):  # one at a time, as the windows take much memory
            x = sample.movedim(0, -1).float()
            for layer in self._layers:
                x = layer.projection(layer.windows(x), self._activation)
            rows = x.flatten(0, -2)
            if len(rows) > length or (blank is None and len(rows) < length):
                raise Unsupported("its convolutions do not give a row for each position")
            state[-len(rows) :] += rows
        return states


class _Convolution:
    """Channels come last, so that a window is made of long runs of memory."""

    def __init__(self, module: Any, with_bias: bool) -> None:
        is_plain = type(module) in (nn.Conv1d, nn.Conv2d) and module.groups == 1 and set(module.dilation) == {1}
        if not is_plain or module.padding_mode != "zeros" or module.padding == "same":
            raise Unsupported(f"the core lacks its {module!r:.40}")
        self._sizes, self._strides = module.weight.shape[2:], module.stride
        margins = () if module.padding == "valid" else reversed(module.padding)
        self._padding = 0, 0, *(margin for margin in margins for _ in range(2))
        matrix = packed.Matrix(module.weight.detach().movedim(1, -1).flatten(1).contiguous())
        self.projection = packed.Projection(matrix.part(module.bias if with_bias else None))

    def windows(self, x: Tensor) -> Tensor:
        """[*places, inputs], from [*positions, channels]."""
        x, axes = nn.functional.pad(x, self._padding).contiguous(), len(self._sizes)
        if any(have < size for have, size in zip(x.shape, self._sizes, strict=False)):
            raise Unsupported("its input is smaller than its convolution")
        for axis, (size, stride) in enumerate(zip(self._sizes, self._strides, strict=True)):
            x = x.unfold(axis, size, stride)
        return x.movedim(axes, -1).flatten(axes)
