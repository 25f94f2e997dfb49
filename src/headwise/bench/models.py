"""Time a transformers model against its stock self, on the same weights and inputs."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from headwise.acceleration.accelerate import accelerate
from headwise.acceleration.storage import settings_of
from headwise.bench.figures import Comparison, Timing, drift_of, time_pair
from headwise.data.batching import Batch
from headwise.models.copies import weight_sharing_copy
from headwise.models.edits import Edit
from headwise.models.heads import is_known_attention
from headwise.models.patching import patch, unpatch
from headwise.support.timing import clock

_ATTENTION_ROUNDS = 2  # each takes a whole pass of both sides


def stock_twin(model: nn.Module) -> nn.Module:
    """An unpatched copy that reads the same weights from the same memory."""
    return unpatch(weight_sharing_copy(model))


def accelerate_unless_stored(model: nn.Module, precision: str | None) -> str:
    """Returns the precision used. A model that was saved rounded stays as it is, unless another is asked for."""
    stored = (settings_of(model) or {}).get("precision")
    chosen = precision or stored or "float32"
    if chosen != stored:
        accelerate(model, precision=chosen)
    return chosen


@torch.no_grad()
def compare_models(stock: nn.Module, ours: nn.Module, batches: Sequence[Batch], rounds: int) -> Comparison:
    """A forward pass over all the batches. A fused stack cannot be timed in parts, so attention is a patched copy's."""
    device = next(stock.parameters()).device
    drift = drift_of((_main_output(stock, batch), _main_output(ours, batch)) for batch in batches)
    whole = time_pair(partial(_run, stock, batches), partial(_run, ours, batches), rounds=rounds, device=device)
    sides = (stock, patch(weight_sharing_copy(stock)))
    times = [[attention_time(side, batches, device) for side in sides] for _ in range(min(rounds, _ATTENTION_ROUNDS))]
    return Comparison(drift, Timing(*map(min, zip(*times, strict=True))), whole)


def attention_time(model: nn.Module, batches: Sequence[Batch], device: torch.device) -> float:
    """The seconds that a pass spends in attention modules, less those in the projections and norms that they hold."""
    seconds = 0.0

    def note(sign: int, *_: object) -> None:
        nonlocal seconds
        seconds += sign * clock(device)

    with Edit() as edit:
        for attention in filter(is_known_attention, model.modules()):
            for part in attention.modules():
                if part is attention or list(part.parameters(recurse=False)):
                    sign = 1 if part is attention else -1
                    edit.before(part, partial(note, -sign))
                    edit.after(part, partial(note, sign))
        _run(model, batches)
    return seconds


def _run(model: nn.Module, batches: Sequence[Batch]) -> None:
    for batch in batches:
        model(**batch)


def _main_output(model: nn.Module, batch: Batch) -> Tensor:
    """At real tokens alone: an accelerated model leaves the padding out."""
    outputs = model(**{**batch, "return_dict": True})
    name, output = next((name, value) for name, value in outputs.items() if isinstance(value, Tensor) and value.ndim)
    mask = batch.get("decoder_attention_mask" if "decoder_input_ids" in batch else "attention_mask")
    has_tokens = output.ndim > 2 or name == "start_logits"
    if mask is None or mask.all() or not has_tokens or output.shape[:2] != mask.shape:
        return output
    return output[mask.bool()]
