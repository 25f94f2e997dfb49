"""Random draws that a compiled backward pass sees as the forward pass did."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch._functorch import config
from torch.utils.checkpoint import checkpoint


def replayable(draw: Callable[[], Tensor]) -> Tensor:
    """`draw()`. To save memory torch.compile may rerun it in the backward pass; a checkpoint keeps the same seed."""
    compiling = torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting() and torch.is_grad_enabled()
    if compiling and (config.activation_memory_budget < 1 or config.aggressive_recomputation):
        return checkpoint(draw, use_reentrant=False)
    return draw()


def dropped(tensor: Tensor, share: float) -> Tensor:
    return replayable(lambda: torch.nn.functional.dropout(tensor, share)) if share else tensor
