"""Time `generate` against stock, with both sides made to write the same real text."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headwise.bench.figures import Timing, time_pair
from headwise.checkpoints.networks import quiet_transformers
from headwise.data.batching import Batch
from headwise.models.adapters.writing import GREEDY, generated, longest_output
from headwise.support.timing import clock

_NEW_TOKENS = 32
_SPARE_POSITIONS = 4  # for the tokens that a speech model's decoder starts from
# In place of whatever a model's own settings say. Nothing may stop it early.
_SETTINGS = {**GREEDY, "use_cache": True, **dict.fromkeys(("max_length", "eos_token_id", "stop_strings", "max_time"))}


class Generation(NamedTuple):
    texts: int
    prompt_tokens: int | None  # in each text, or in the source of a translation; None for sound
    new_tokens: int
    first_token: Timing  # with an encoder's pass
    later_token: Timing  # for one text, so a batch's step is shared among them


def compare_generation(stock: Any, ours: Any, batches: Sequence[Batch], rounds: int) -> Generation | None:
    """On the batch with the most tokens to write. None if they are too few.

    A language model writes the ends of its texts, and an encoder-decoder the start of what its decoder is given.
    """
    prompt, ends = _translation(stock, batches) if stock.config.is_encoder_decoder else _continuation(batches)
    texts, count = ends.shape
    if count < 2:
        return None
    sides = Dictation(stock, prompt, ends), Dictation(ours, prompt, ends)
    with quiet_transformers():
        time_pair(sides[0].run, sides[1].run, rounds=rounds, device=ends.device)
    first = Timing(*(side.first_seconds for side in sides))
    later = Timing(*(side.later_seconds / (texts * (count - 1)) for side in sides))
    return Generation(texts, prompt["input_ids"].shape[1] if "input_ids" in prompt else None, count, first, later)


def _continuation(batches: Sequence[Batch]) -> tuple[Batch, Tensor]:
    batch = max(batches, key=lambda batch: int(batch["attention_mask"].sum()))
    texts = batch["input_ids"][:, : int(batch["attention_mask"].sum(1).min())]
    start = texts.shape[1] - min(_NEW_TOKENS, texts.shape[1] // 2)
    return {"input_ids": texts[:, :start], "attention_mask": torch.ones_like(texts[:, :start])}, texts[:, start:]


def _translation(model: Any, batches: Sequence[Batch]) -> tuple[Batch, Tensor]:
    batch = max(batches, key=lambda batch: batch["decoder_input_ids"].numel())
    count = longest_output(model, _NEW_TOKENS + _SPARE_POSITIONS) - _SPARE_POSITIONS
    tokens, ends = batch["decoder_input_ids"][:, 1 : 1 + count], model.generation_config.eos_token_id
    # A speech model stops at its end token whatever the settings say, so a neighbouring token stands in.
    return batch, (tokens - torch.isin(tokens, tokens.new_tensor([] if ends is None else ends)).long()).abs()


class Dictation:
    """A logits processor that makes a model write these `tokens` after the `prompt`. It keeps the best times.

    Left to itself, a small model soon falls into a loop, and drafts would then guess every token.
    """

    def __init__(self, model: Any, prompt: Batch, tokens: Tensor) -> None:
        self.model, self.prompt, self.tokens = model, prompt, tokens
        self.first_seconds = self.later_seconds = math.inf
        self._first_at: float | None = None
        self._given = 0  # how many tokens come before the first that is written

    def run(self) -> Tensor:
        count, device = self.tokens.shape[1], self.tokens.device
        self._first_at, start = None, clock(device)
        written = generated(self.model, self.prompt, max_new_tokens=count, logits_processor=[self], **_SETTINGS)
        assert self._first_at is not None
        self.later_seconds = min(self.later_seconds, clock(device) - self._first_at)
        self.first_seconds = min(self.first_seconds, self._first_at - start)
        return written

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._first_at is None:
            self._first_at, self._given = clock(scores.device), input_ids.shape[1]
        due = self.tokens[:, input_ids.shape[1] - self._given, None]
        return torch.full_like(scores, -math.inf).scatter_(1, due, 0.0)
