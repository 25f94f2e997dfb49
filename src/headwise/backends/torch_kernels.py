"""What the backends that call PyTorch's kernels share."""

import torch
from torch import Tensor

from headwise.backends.call import Call

GRID_LIMIT = 65535  # samples and heads index the second and third axes of a CUDA launch grid


def surely(condition: bool) -> bool:
    """Whether a comparison of sizes holds for every size that a trace may be run with. It adds no guard."""
    if type(condition) is bool and not torch.compiler.is_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # takes a second to import

    return statically_known_true(condition)


def has_empty_axis(call: Call) -> bool:
    return surely(call.q.numel() == 0) or surely(call.v.numel() == 0)


def is_grouped(q: Tensor, k: Tensor) -> bool:
    return True if q.shape[1] != k.shape[1] else False  # noqa: SIM210 (dynamo leaves bool() symbolic)


def widen(tensor: Tensor, width: int) -> Tensor:
    """Pad each head with zeros, which change no score and add only columns of zeros to the output."""
    return tensor if tensor.shape[3] >= width else torch.nn.functional.pad(tensor, (0, width - tensor.shape[3]))
