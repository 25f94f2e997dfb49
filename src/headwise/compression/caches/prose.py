"""Running text to plant facts in: the user's, or what the model writes itself."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headwise.models.adapters.tokens import longest_input
from headwise.running.inputs import AnyBatch, checked_batches, real_positions
from headwise.support.progress import Progress

_SAMPLED_AT_ONCE = 8192  # tokens, which bounds the cache
_MOST_TEXTS_AT_ONCE = 16
_MOST_REPEATS = 1000  # in a row. An endless iterator may hold no more texts


class Prose(NamedTuple):
    tokens: list[int]  # of texts one after another, without padding or start tokens
    longest: int  # text among them


def read_prose(batches: Iterable[AnyBatch], most: int, start: list[int], vocabulary: int) -> Prose:
    """At most so many tokens. A text that comes again is left out, so that no part of the result repeats another."""
    texts: dict[tuple[int, ...], None] = {}
    count = repeats = 0
    for batch in checked_batches(batches):
        if not isinstance(ids := batch.get("input_ids"), Tensor) or ids.ndim != 2 or ids.is_floating_point():
            raise TypeError(
                "a batch must hold input_ids of [texts, tokens], as a tokenizer gives with return_tensors='pt'"
            )
        real = real_positions(batch, tuple(ids.shape))
        for row in ids if real is None else (row[keep] for row, keep in zip(ids, real, strict=True)):
            text = row.tolist()
            if not all(0 <= token < vocabulary for token in text):
                raise ValueError(f"input_ids must be from 0 to {vocabulary - 1}: use the model's own tokenizer")
            text = tuple(text[len(start) :] if text[: len(start)] == start else text)
            repeats, count = (repeats + 1, count) if text in texts else (0, count + len(text))
            texts[text] = None
        if count >= most or repeats > _MOST_REPEATS:
            break
    if not count:
        raise ValueError("batches is empty: give some text, or None for text that the model writes itself")
    return Prose([token for text in texts for token in text][:most], max(map(len, texts)))


def sampled_prose(model: Any, tokens: int, length: int, start: list[int], progress: Progress) -> list[int]:
    """So many tokens, from texts of about that length."""
    if tokens <= 0:
        return []
    generator, first = torch.Generator().manual_seed(0), start or [_first_token(model)]
    length = longest_input(model, most=length + len(first)) - len(first)
    texts = -(-tokens // length)
    at_once = max(1, min(_MOST_TEXTS_AT_ONCE, _SAMPLED_AT_ONCE // length))
    found: list[int] = []
    for done in progress.track(range(0, texts, at_once), "sampling text: batch"):
        steps, cache = [torch.tensor([first] * min(at_once, texts - done), device="cpu")], None
        for _ in range(length):
            output = model(input_ids=steps[-1].to(model.device), cache=cache, use_cache=True, return_dict=True)
            cache = output.cache
            steps.append(drawn(output.logits[:, -1], generator))
        found += torch.cat(steps[1:], 1).flatten().tolist()
    return found[:tokens]


def drawn(logits: Tensor, generator: torch.Generator) -> Tensor:
    """A token for each row, [N, 1], on the CPU."""
    totals = logits.detach().float().softmax(-1).cumsum(-1).cpu()
    if not totals[:, -1].isfinite().all():
        raise ValueError("the model's output is not finite: look for NaN in its weights, and try float32")
    draws = torch.rand((len(totals), 1), generator=generator, dtype=torch.float32, device="cpu")
    return torch.searchsorted(totals, draws * totals[:, -1:]).clamp_(max=totals.shape[1] - 1)


def start_token(model: Any) -> list[int]:
    """The one that its config names, if that exists."""
    token = getattr(model.config, "bos_token_id", None)
    return [token] if isinstance(token, int) and 0 <= token < model.get_input_embeddings().num_embeddings else []


def _first_token(model: Any) -> int:
    return next(iter(start_token(model)), 0)
