"""The same attention, masks, layer and tools for heads on MLX arrays. It does not import torch."""

from headwise.support.extras import require

require("mlx.core", "mlx")

from headwise.mlx.functional import additive_attention, attention, attention_weights  # noqa: E402
from headwise.mlx.heads import list_heads  # noqa: E402
from headwise.mlx.importance import score_heads  # noqa: E402
from headwise.mlx.layer import MultiHeadAttention  # noqa: E402
from headwise.mlx.recording import gate_heads, record  # noqa: E402
from headwise.mlx.removal import remove_heads  # noqa: E402

__all__ = [
    "MultiHeadAttention",
    "additive_attention",
    "attention",
    "attention_weights",
    "gate_heads",
    "list_heads",
    "record",
    "remove_heads",
    "score_heads",
]
