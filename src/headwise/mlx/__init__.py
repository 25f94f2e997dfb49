"""The same attention, masks and layer on MLX arrays. It does not import torch."""

from headwise.support.extras import require

require("mlx.core", "mlx")

from headwise.mlx.functional import additive_attention, attention, attention_weights  # noqa: E402
from headwise.mlx.layer import MultiHeadAttention  # noqa: E402

__all__ = ["MultiHeadAttention", "additive_attention", "attention", "attention_weights"]
