"""Time our layer against torch's, on the same weights and inputs."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from headwise import masks
from headwise.acceleration.accelerate import accelerate
from headwise.bench import limits
from headwise.bench.figures import Comparison, Timing, drift_of
from headwise.functional import attention
from headwise.models.copies import weight_sharing_copy
from headwise.nn.layer import MultiHeadAttention
from headwise.support.timing import best_times


class LayerCase(NamedTuple):
    name: str
    batch: int
    length: int
    width: int
    heads: int
    causal: bool = False
    dropout: float = 0.0  # with dropout, the forward and backward passes of training are timed


LAYER_CASES = (
    LayerCase("short", 32, 10, 512, 16),
    LayerCase("BERT-sized", 8, 128, 768, 12),
    LayerCase("BERT-sized", 2, 512, 768, 12),
    LayerCase("causal", 1, 1024, 768, 12, causal=True),
    LayerCase("training", 1, 512, 768, 12, dropout=0.1),
)


def layer_cases(batch: int | None, length: int | None, *, training: bool) -> list[LayerCase]:
    """The cases at another batch size or length, if one is given."""
    wanted = (case for case in LAYER_CASES if training or not case.dropout)
    cases = [case._replace(batch=batch or case.batch, length=length or case.length) for case in wanted]
    for case in cases:
        limits.check_size(case.batch * case.length, limits.BATCH_TOKENS, "tokens")
        # torch's fast path holds them all at once.
        limits.check_size(case.batch * case.heads * case.length**2, limits.TENSOR_VALUES, "attention scores")
    return list(dict.fromkeys(cases))


def compare_layers(
    case: LayerCase, device: torch.device, dtype: torch.dtype, rounds: int, precision: str | None = None
) -> Comparison:
    """`MultiHeadAttention` against torch's, whose time is the better of its fast path's and its general path's.

    With a `precision`, ours is accelerated.
    """
    general = nn.MultiheadAttention(case.width, case.heads, case.dropout, batch_first=True, device=device, dtype=dtype)
    fast = weight_sharing_copy(general).eval()
    ours = MultiHeadAttention.from_torch(general).eval()
    if precision is not None:
        accelerate(ours, precision=precision)
    training = case.dropout > 0
    x = torch.randn(case.batch, case.length, case.width, device=device, dtype=dtype)
    mask = masks.causal() if case.causal else None
    hidden = nn.Transformer.generate_square_subsequent_mask(case.length, device, dtype) if case.causal else None

    def stock(layer: nn.Module) -> Tensor:
        return layer(x, x, x, need_weights=False, attn_mask=hidden, is_causal=case.causal)[0]

    with torch.no_grad():
        drift = drift_of([(stock(fast), ours(x, mask=mask))])
    ours.train(training)
    shape = (case.batch, case.length, case.heads, case.width // case.heads)
    qkv = [torch.randn(shape, device=device, dtype=dtype).requires_grad_(training).transpose(1, 2) for _ in "qkv"]
    sdpa = nn.functional.scaled_dot_product_attention
    contenders: dict[str, Callable[[], Tensor]] = {
        "stock attention": lambda: sdpa(qkv[0], qkv[1], qkv[2], dropout_p=case.dropout, is_causal=case.causal),
        "our attention": lambda: attention(qkv[0], qkv[1], qkv[2], mask, dropout=case.dropout),
        "general": lambda: stock(general),
        "ours": lambda: ours(x, mask=mask),
    }
    with torch.set_grad_enabled(training):
        if training:
            steps = {name: partial(_with_backward, forward) for name, forward in contenders.items()}
            times = best_times(steps, rounds, device=device)
        else:
            times = best_times({**contenders, "fast": lambda: stock(fast)}, rounds, device=device)
    whole = Timing(min(times["general"], times.get("fast", times["general"])), times["ours"])
    return Comparison(drift, Timing(times["stock attention"], times["our attention"]), whole)


def _with_backward(forward: Callable[[], Tensor]) -> None:
    output = forward()
    output.backward(torch.ones_like(output))
