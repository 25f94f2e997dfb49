"""The layer written out one head at a time in float64, sharing no code with headwise."""

import torch

from tests import formula


def rotated(x, positions, rotary):
    """Rotary embedding of x [B, H, L, D] as multiplication of complex numbers."""
    width = rotary.dim or x.shape[-1]
    pairs = [(2 * i, 2 * i + 1) if rotary.interleaved else (i, i + width // 2) for i in range(width // 2)]
    positions = torch.as_tensor(positions, dtype=torch.float64).reshape(-1, 1, x.shape[2])
    turned = x.clone()
    for i, (real, imaginary) in enumerate(pairs):
        z = torch.complex(x[..., real], x[..., imaginary]) * torch.exp(1j * positions * rotary.base ** (-2 * i / width))
        turned[..., real], turned[..., imaginary] = z.real, z.imag
    return turned


def _linear(projection, x, rows=slice(None)):
    y = x.double() @ projection.weight.double()[rows].T
    return y if projection.bias is None else y + projection.bias.double()[rows]


def _heads(projection, x, size):
    return torch.stack([_linear(projection, x, slice(i, i + size)) for i in range(0, len(projection.weight), size)], 1)


def _normed(x, norm, kind):
    x = x - x.mean(-1, keepdim=True) if kind == "layer" else x
    x = x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * norm.weight.double()
    return x + norm.bias.double() if kind == "layer" else x


def layer_by_hand(layer, query, key=None, value=None, *, visible=None, offset=None, score_bias=None):
    """The output, the weights and the heads' outputs, for input with one batch axis."""
    key = query if key is None else key
    q, k = _heads(layer.q_proj, query, layer.head_dim), _heads(layer.k_proj, key, layer.head_dim)
    v = _heads(layer.v_proj, key if value is None else value, layer.value_head_dim)
    if layer.qk_norm is not None:
        q, k = _normed(q, layer.q_norm, layer.qk_norm), _normed(k, layer.k_norm, layer.qk_norm)
    if layer.rotary is not None:
        q = rotated(q, formula.positions(q, k, offset), layer.rotary)
        k = rotated(k, range(k.shape[2]), layer.rotary)
    options = {
        "offset": offset,
        "scale": layer.scale,
        "softcap": layer.softcap,
        "score_bias": score_bias,
        "alibi": None if layer.alibi is None else torch.as_tensor(layer.alibi, dtype=torch.float64),
        "w": None if layer.score_weight is None else layer.score_weight.double(),
    }
    heads = formula.attention_of(q, k, v, visible, **options)
    if layer.gated:
        heads = heads / (1 + torch.exp(-_heads(layer.gate_proj, query, layer.value_head_dim)))
    output = _linear(layer.out_proj, torch.cat(heads.unbind(1), -1))
    return output, formula.weights_of(q, k, visible, **options), heads


def assert_close(found, expected, tolerance=2e-5, label=""):
    torch.testing.assert_close(
        found.double(), expected.double(), atol=tolerance, rtol=tolerance, msg=lambda text: f"{label} {text}"
    )
