"""Inputs to calibrate on, where the user gives none: text that a language model writes itself, or made-up input."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headwise.acceleration.passes import Twin
from headwise.acceleration.selection import Holders
from headwise.acceleration.workers import Workers
from headwise.backends.cpu import packed
from headwise.models.adapters.tokens import decoder_start, longest_input, token_embedding
from headwise.models.adapters.transformers import trial_inputs
from headwise.running.inputs import Batch
from headwise.support.progress import Progress

_MADE_UP_TOKENS = 64
_SILENCE = -0.7  # in a normalized log-mel spectrogram
_SAMPLED_TOKENS = 128
_SAMPLED_AT_ONCE = 16  # texts


def made_up_batch(model: Any, texts: int) -> Batch:
    """A trained model's outliers lie in the same channels whatever it reads, so made-up input finds most of them."""
    batch, generator = trial_inputs(model), torch.Generator().manual_seed(0)
    if token_embedding(model) is not None and (names := batch.keys() & {"input_ids", "decoder_input_ids"}):
        most = min(_MADE_UP_TOKENS, getattr(model.config, "max_target_positions", _MADE_UP_TOKENS))
        batch |= dict.fromkeys(names, _made_up_ids(model, (texts, longest_input(model, most=most)), generator))
    if "decoder_input_ids" in batch:  # a source's end and a decoder's start are like no other tokens
        batch["decoder_input_ids"] = nn.functional.pad(
            batch["decoder_input_ids"][:, 1:], (1, 0), value=decoder_start(model)
        )
        if "input_ids" in batch and isinstance(end := getattr(model.config, "eos_token_id", None), int):
            batch["input_ids"][:, -1] = end
    if "input_features" in batch:
        batch["input_features"] = _made_up_speech((texts, *batch["input_features"].shape[1:]), generator)
    return batch


def sampled_batches(
    model: Any, rounded: Iterable[tuple[Holders, packed.Quantized]], tokens: int, workers: Workers, progress: Progress
) -> list[Batch]:
    """About so many tokens, sampled from a causal language model that runs on these `rounded` weights, for speed."""
    matrices: dict[nn.Module, packed.Matrix] = {}
    for holders, quantized in rounded:
        matrices |= dict.fromkeys((module for module, _ in holders), packed.Matrix(quantized))
    jobs = range(-(-tokens // (_SAMPLED_AT_ONCE * _SAMPLED_TOKENS)))
    texts = workers.map(partial(_sample, model, matrices), jobs)
    return [{"input_ids": ids} for ids in progress.track(texts, "sampling text: batch", len(jobs))]


def _sample(model: Any, matrices: dict[nn.Module, packed.Matrix], seed: int) -> Tensor:
    twin, generator = Twin(model, has_heads=False), torch.Generator().manual_seed(seed)
    for module in matrices.keys() & twin.linears.keys():
        projection = packed.Projection(matrices[module].part(twin.linears[module][0].bias))
        twin.modules[module].forward = projection
    ids = _made_up_ids(model, (_SAMPLED_AT_ONCE, 1), generator)
    cache = None
    for _ in range(longest_input(model, most=_SAMPLED_TOKENS) - 1):
        output = twin.runner.model(
            input_ids=ids if cache is None else ids[:, -1:], cache=cache, use_cache=True, return_dict=True
        )
        cache, totals = output.get("cache"), output.logits[:, -1].softmax(-1).cumsum(-1)
        draws = torch.rand((len(ids), 1), generator=generator, dtype=torch.float32, device="cpu") * totals[:, -1:]
        ids = torch.cat([ids, torch.searchsorted(totals, draws).clamp_(max=totals.shape[1] - 1)], 1)
    return ids


def _made_up_speech(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Log-mel spectrograms that rise and fall as speech does, each followed by the silence that pads a short sound."""
    texts, bins, frames = shape
    coarse = torch.randn((texts, 1, 1 + bins // 8, 1 + frames // 10), generator=generator, dtype=torch.float32)
    speech = nn.functional.interpolate(0.5 * coarse, (bins, frames), mode="bilinear")[:, 0]
    speech += 0.1 * torch.randn(shape, generator=generator, dtype=torch.float32)
    ends = frames * torch.linspace(0.1, 0.9, texts, device="cpu")[:, None, None]
    return speech.clamp_(min=_SILENCE).masked_fill_(torch.arange(frames, device="cpu") >= ends, _SILENCE)


def _made_up_ids(model: Any, shape: tuple[int, int], generator: torch.Generator) -> Tensor:
    """Vocabularies put their common tokens early, so each power of ten gets as many draws."""
    table = token_embedding(model)
    assert table is not None
    draws = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") * math.log(table.num_embeddings)
    ids = draws.exp().long().clamp(max=table.num_embeddings - 1)
    # Users' texts may or may not begin with the model's own first token, whose activations are like no other's.
    if isinstance(first := getattr(model.config, "bos_token_id", None), int) and 0 <= first < table.num_embeddings:
        ids[::2, 0] = first
    return ids
