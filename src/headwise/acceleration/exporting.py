"""torch.onnx.export traces PyTorch's operations, so it would write a rounded model as floats and say nothing."""

import torch
from torch import nn

from headwise.acceleration.matrices import rounded_weights


def check_not_lost_in_export(module: nn.Module) -> None:
    """For a module that is about to run on PyTorch's operations."""
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    if is_traced and _is_for_onnx() and next(rounded_weights(module), None) is not None:
        raise RuntimeError(
            "torch.onnx.export would write this rounded model in floats. If floats will do, call headwise.unpatch "
            "first. `headwise export --precision int8` writes an encoder of transformers in int8"
        )


def _is_for_onnx() -> bool:
    return torch.onnx.is_in_onnx_export()


# Dynamo takes torch's flag to be off. This is `assume_constant_result`, which would load the compiler.
vars(_is_for_onnx)["_dynamo_marked_constant"] = True
