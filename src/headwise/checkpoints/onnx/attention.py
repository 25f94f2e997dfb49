"""Attention as ONNX's own Attention operator, which runtimes run as one kernel. Each node has its own head count.

Importing this module registers it with transformers under NAME.
"""

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

NAME = "headwise_onnx"
OPSET = 23  # the first with Attention


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    bias = attention_mask
    if bias is not None and bias.dtype == torch.bool:
        bias = torch.where(bias, 0.0, torch.finfo(query.dtype).min).to(query.dtype)
    if position_bias is not None:
        bias = position_bias if bias is None else position_bias + bias
    if bias is not None:  # ONNX Runtime broadcasts over samples and heads, but not over queries
        bias = bias.expand(*bias.shape[:-2], query.shape[2], key.shape[2])
    # With the heads side by side, the operator reads the projections as they are: the transposes cancel.
    q, k, v = (each.transpose(1, 2).flatten(2) for each in (query, key, value))
    outputs = torch.onnx.ops.attention(
        q,
        k,
        v,
        attn_mask=bias,
        q_num_heads=query.shape[1],
        kv_num_heads=key.shape[1],
        scale=scaling,
        softcap=softcap or 0.0,
    )
    return outputs[0].unflatten(2, (query.shape[1], -1)), None


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, eager_mask)
