"""Projections and tables as ONNX's int8 operators."""

from functools import partial

import torch
from torch import Tensor, nn

from headwise.acceleration.calibration import input_scales
from headwise.acceleration.matrices import rounded_weights
from headwise.acceleration.parts import structure_if_known
from headwise.acceleration.rounding import quantize

# Without VNNI, ONNX Runtime adds pairs of products in 16 bits, which weights of a full 8 bits would overflow.
_LARGEST_WEIGHT = 63
_LEAST_SIZE = 1e-30  # so that a token of zeros gives zeros


def trace_as_int8(model: nn.Module) -> None:
    """In place, and for tracing only. A model that already runs in int8 keeps its calibration."""
    saved = {(module, name): each.input_scale for module, name, each in rounded_weights(model)}
    shared: dict[bytes, Tensor] = {}  # so that q, k and v round their input once
    for (module, _), scale in (saved or input_scales(model, structure_if_known(model))).items():
        if type(module) is nn.Embedding:
            integers, scales, *_ = quantize(module.weight, None, turned=False)
            module.forward = partial(_look_up, integers, scales[:, None])  # type: ignore[method-assign]
        elif type(module) is nn.Linear and module.weight.numel():
            integers, scales, *_ = quantize(module.weight, scale, turned=False, largest=_LARGEST_WEIGHT)
            smoothing = (
                None if scale is None or (scale == 1).all() else shared.setdefault(scale.numpy().tobytes(), scale)
            )
            module.forward = partial(_project, integers.T.contiguous(), scales, smoothing, module.bias)  # type: ignore[method-assign]


def _look_up(integers: Tensor, scales: Tensor, ids: Tensor) -> Tensor:
    return nn.functional.embedding(ids, integers).float() * nn.functional.embedding(ids, scales)


def _project(integers: Tensor, scales: Tensor, smoothing: Tensor | None, bias: Tensor | None, x: Tensor) -> Tensor:
    """Each token has its own scale. With one for the batch, a token with outliers would leave the rest few steps."""
    x = x if smoothing is None else x * smoothing
    sizes = torch.maximum(x.amax(-1, keepdim=True), -x.amin(-1, keepdim=True)).clamp_min(_LEAST_SIZE)
    step, zero = torch.tensor(1 / 127), torch.tensor(128, dtype=torch.uint8)
    steps = torch.onnx.ops.symbolic("QuantizeLinear", [x / sizes, step, zero], dtype=torch.uint8, shape=x.shape)
    shape = (*x.shape[:-1], len(scales))
    sums = torch.onnx.ops.symbolic("MatMulInteger", [steps, integers, zero], dtype=torch.int32, shape=shape)
    result = sums.float() * (step * scales) * sizes
    return result if bias is None else result + bias
