"""Small modules that reach attention by each public route. All take x [B, L, 8] and keep [B, L]."""

import torch
from torch import nn

import headwise as hw
from headwise import compat, masks


class Function(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 16)
        self.sink_logits = nn.Parameter(torch.randn(4))
        self.bias_weight = nn.Parameter(torch.randn(8))

    def heads(self, x):
        return self.project(x).unflatten(-1, (8, 2)).transpose(1, 2).split([4, 2, 2], 1)

    def forward(self, x, keep):
        mask = masks.padding(keep) & (masks.window(2, 1) | masks.lengths(1))
        score_bias = (x @ self.bias_weight)[:, None, None]
        options = {"softcap": 3.0, "alibi": [0.5, 0.25, 0.1, 0.0], "sink_logits": self.sink_logits}
        return hw.attention(*self.heads(x), mask, score_bias=score_bias, **options)


class TensorMasks(Function):
    def forward(self, x, keep):
        counts, ids = keep.sum(1), keep.cumsum(1) // 3
        pairs = (x[:, None, :, None, 0] > x[:, None, None, :, 1]).detach()
        mask = (masks.lengths(counts, counts) & masks.causal()) | (masks.documents(ids) & masks.block(pairs))
        return hw.attention(*self.heads(x), mask & masks.padding(keep.long()), offset=counts % 2)


class Layer(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.attention = hw.MultiHeadAttention(8, 2, **options)

    def forward(self, x, keep):
        return self.attention(x, mask=masks.causal() & masks.padding(keep))


class DropIn(nn.Module):
    def __init__(self, need_weights, **options):
        super().__init__()
        self.attention = compat.MultiheadAttention(8, 2, **options)
        self.need_weights = need_weights

    def forward(self, x, keep):
        x = x.transpose(0, 1)
        output, weights = self.attention(x, x, x, ~keep, self.need_weights, is_causal=True)
        return output.transpose(0, 1) + (0 if weights is None else weights[..., :1])


class DropInFunction(Function):
    def forward(self, x, keep):
        return compat.scaled_dot_product_attention(*self.heads(x), keep[:, None, None], enable_gqa=True)


class PatchedEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = hw.patch(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True))

    def forward(self, x, keep):
        return self.layer(x, src_key_padding_mask=~keep)


SUBJECTS = {
    "function": Function,
    "tensor masks": TensorMasks,
    "layer": lambda: Layer(num_kv_heads=1, rotary=hw.Rotary(), alibi=[0.5, 0.25]),
    "additive layer": lambda: Layer(scoring="additive", rotary=hw.Rotary(2, interleaved=True)),
    "gated layer": lambda: Layer(qk_norm="rms", gated=True),
    "drop-in": lambda: DropIn(False),
    "drop-in with weights": lambda: DropIn(True, add_bias_kv=True, add_zero_attn=True),
    "drop-in function": DropInFunction,
    "patched encoder": PatchedEncoder,
}


def inputs(batch=3, length=5):
    """Random tokens and padding. The last sample is padding alone."""
    keep = torch.rand(batch, length) < 0.7
    keep[-1] = False
    return torch.randn(batch, length, 8), keep
