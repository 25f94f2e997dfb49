"""Time headwise against what it replaces, on the same weights and inputs."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from headwise import masks
from headwise.functional import attention
from headwise.models.copies import weight_sharing_copy
from headwise.models.patching import unpatch
from headwise.nn.layer import MultiHeadAttention
from headwise.support.timing import best_times


class Timing(NamedTuple):
    """Seconds a call."""

    stock: float
    headwise: float

    @property
    def speedup(self) -> float:
        return self.stock / self.headwise


class Comparison(NamedTuple):
    largest_difference: float
    largest_output: float
    attention: Timing  # from q, k and v to the heads' outputs
    whole: Timing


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


def compare_layers(case: LayerCase, device: torch.device, dtype: torch.dtype, rounds: int) -> Comparison:
    """`MultiHeadAttention` against torch's, whose time is the better of its fast path's and its general path's."""
    general = nn.MultiheadAttention(case.width, case.heads, case.dropout, batch_first=True, device=device, dtype=dtype)
    fast = weight_sharing_copy(general).eval()
    ours = MultiHeadAttention.from_torch(general)
    training = case.dropout > 0
    x = torch.randn(case.batch, case.length, case.width, device=device, dtype=dtype)
    mask = masks.causal() if case.causal else None
    hidden = nn.Transformer.generate_square_subsequent_mask(case.length, device, dtype) if case.causal else None

    def stock(layer: nn.Module) -> Tensor:
        return layer(x, x, x, need_weights=False, attn_mask=hidden, is_causal=case.causal)[0]

    with torch.no_grad():
        difference = _difference(stock(fast), ours.eval()(x, mask=mask))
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
    return Comparison(*difference, Timing(times["stock attention"], times["our attention"]), whole)


@torch.no_grad()
def compare_models(stock: nn.Module, patched: nn.Module, inputs: Mapping[str, Any], rounds: int) -> Comparison:
    """One forward pass of two transformers models. Attention is timed by replaying the calls that the pass made."""
    expected, stock_calls = _run_and_note_calls(stock, inputs)
    found, our_calls = _run_and_note_calls(patched, inputs)
    difference = _difference(expected, found)
    device = found.device
    del expected, found
    replays = [partial(_call_all, calls) for calls in (stock_calls, our_calls)]
    passes = [partial(model, **inputs) for model in (stock, patched)]
    return Comparison(*difference, *(time_pair(*pair, rounds=rounds, device=device) for pair in (replays, passes)))


def time_pair(stock: Callable, ours: Callable, *, rounds: int, device: torch.device | str = "cpu") -> Timing:
    return Timing(*best_times({"stock": stock, "headwise": ours}, rounds, device=device).values())


def stock_twin(patched: nn.Module) -> nn.Module:
    """An unpatched copy that reads the same weights from the same memory."""
    return unpatch(weight_sharing_copy(patched))


def _run_and_note_calls(model: nn.Module, inputs: Mapping[str, Any]) -> tuple[Tensor, list[Callable]]:
    """The model's main output, and each call that it made to an attention function."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    calls: list[Callable] = []
    find = ALL_ATTENTION_FUNCTIONS.get_interface

    def noted(function: Callable, *args: Any, **kwargs: Any) -> Any:
        earlier = len(calls)
        result = function(*args, **kwargs)
        calls[earlier:] = [partial(function, *args, **kwargs)]  # a pruned layer's function calls another
        return result

    vars(ALL_ATTENTION_FUNCTIONS)["get_interface"] = lambda *args: partial(noted, find(*args))
    try:
        outputs = model(**inputs, return_dict=True)
    finally:
        del vars(ALL_ATTENTION_FUNCTIONS)["get_interface"]
    return next(value for value in outputs.values() if isinstance(value, Tensor) and value.ndim), calls


def _call_all(calls: list[Callable]) -> None:
    for call in calls:
        call()


def _with_backward(forward: Callable[[], Tensor]) -> None:
    output = forward()
    output.backward(torch.ones_like(output))


def _difference(expected: Tensor, found: Tensor) -> tuple[float, float]:
    return float((expected.float() - found.float()).abs_().max()), float(expected.abs().max())
