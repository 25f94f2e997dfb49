"""Time `generate` against stock, with both sides made to write the same real text."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headwise.bench.figures import Timing, time_pair
from headwise.checkpoints.networks import quiet_transformers
from headwise.data.batching import Batch
from headwise.support.timing import clock

_NEW_TOKENS = 32
# In place of whatever a model's own settings say. Nothing may stop it early.
_GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "max_length": None, "use_cache": True}
_UNSTOPPED = dict.fromkeys(("eos_token_id", "stop_strings", "max_time"))


class Generation(NamedTuple):
    texts: int
    prompt_tokens: int  # in each text
    new_tokens: int
    first_token: Timing
    later_token: Timing  # for one text, so a batch's step is shared among them


def compare_generation(stock: Any, ours: Any, batches: Sequence[Batch], rounds: int) -> Generation | None:
    """On the batch with the most tokens, whose texts' ends are to be written. None if they are too short for that."""
    batch = max(batches, key=lambda batch: int(batch["attention_mask"].sum()))
    texts = batch["input_ids"][:, : int(batch["attention_mask"].sum(1).min())]
    count = min(_NEW_TOKENS, texts.shape[1] // 2)
    if count < 2:
        return None
    sides = Dictation(stock, texts, count), Dictation(ours, texts, count)
    with quiet_transformers():
        time_pair(sides[0].run, sides[1].run, rounds=rounds, device=texts.device)
    first = Timing(*(side.first_seconds for side in sides))
    later = Timing(*(side.later_seconds / (len(texts) * (count - 1)) for side in sides))
    return Generation(len(texts), texts.shape[1] - count, count, first, later)


class Dictation:
    """A logits processor that makes a model write the last `count` tokens of `texts`. It keeps the best times.

    Left to itself, a small model soon falls into a loop, and drafts would then guess every token.
    """

    def __init__(self, model: Any, texts: Tensor, count: int) -> None:
        self.model, self.texts, self.count = model, texts, count
        self.first_seconds = self.later_seconds = math.inf
        self._first_at: float | None = None

    def run(self) -> Tensor:
        prompts, device = self.texts[:, : -self.count], self.texts.device
        self._first_at, start = None, clock(device)
        written = self.model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=self.count,
            logits_processor=[self],
            **_GREEDY,
            **_UNSTOPPED,
        )
        assert self._first_at is not None
        self.later_seconds = min(self.later_seconds, clock(device) - self._first_at)
        self.first_seconds = min(self.first_seconds, self._first_at - start)
        return written

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._first_at is None:
            self._first_at = clock(scores.device)
        return torch.full_like(scores, -math.inf).scatter_(1, self.texts[:, input_ids.shape[1], None], 0.0)
