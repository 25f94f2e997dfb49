"""From a step's logits to its tokens, as transformers' processors and `torch.multinomial` would choose them."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.generation import logits_process as stock

from headwise.generation import filters
from headwise.generation.filters import Floats, Places
from headwise.generation.noise import exponential_noise
from headwise.generation.processors import FAST_VERSIONS, Ids, fast_version_of
from headwise.generation.scores import Scores


class Sampler:
    def __init__(self, processors: Sequence[Callable], do_sample: bool) -> None:
        self._do_sample = do_sample
        self._stages = [(each, fast_version_of(each), _caller_of(each)) for each in processors]
        self.calls_other_code = any(fast is None for _, fast, _ in self._stages)

    def process(self, ids: Ids, logits: Floats, rows: Sequence[int], is_private: bool) -> Scores | Tensor:
        """A tensor comes back where a processor has given something that only torch can work on."""
        scores: Scores | Tensor = Scores(logits, rows, is_private)
        follows_fast = False
        for processor, fast, call in self._stages:
            if isinstance(scores, Scores):
                if fast is not None and fast(processor, ids, scores):
                    follows_fast = True
                    continue
                if follows_fast:  # stock's own always give a copy, which the next may write to
                    scores.writable()
            follows_fast = False
            found = call(torch.from_numpy(ids), tensor_of(scores))
            is_plain = type(found) is Tensor and found.is_cpu and not found.requires_grad
            fits = is_plain and (found.dtype, found.shape) == (torch.float32, logits.shape)
            scores = Scores(found.numpy(), rows, is_private=False) if fits else found
        return scores

    def choose(self, scores: Scores | Tensor, rows: Sequence[int], shape: tuple[int, ...]) -> list[int]:
        """A token for each of `rows`."""
        if isinstance(scores, Scores):
            if not self._do_sample and not scores.has_ties:
                return [_token_at(tokens, values.argmax()) for tokens, values, _ in scores.candidates()]
            if self._do_sample and scores.has_finite_peaks():
                with np.errstate(all="ignore"):
                    return list(_sample(scores, shape))
        dense = tensor_of(scores)
        chosen = torch.multinomial(dense.softmax(-1), 1)[:, 0] if self._do_sample else dense.argmax(-1)
        return chosen[list(rows)].tolist()


def _caller_of(processor: Any) -> Callable:
    """Stock's list reads the signature at each call, only to refuse a processor that wants more arguments."""
    wants_more = type(processor) not in FAST_VERSIONS and len(inspect.signature(processor.__call__).parameters) > 2
    return stock.LogitsProcessorList([processor]) if wants_more else processor


def tensor_of(scores: Scores | Tensor) -> Tensor:
    return torch.from_numpy(scores.dense()) if isinstance(scores, Scores) else scores


def _sample(scores: Scores, shape: tuple[int, ...]) -> Iterator[int]:
    """`torch.multinomial` divides each chance by an exponential draw, and takes the highest."""
    found = scores.candidates()
    noise = exponential_noise(shape, scores.rows, [each.tokens for each in found])
    for row, (tokens, values, tie), draws in zip(scores.rows, found, noise, strict=True):
        ratios = filters.weights_of(values) / draws
        if tie is not None and values[ratios.argmax()] == tie:
            ratios[scores.dense()[row, tokens] == -np.inf] = 0
        yield _token_at(tokens, ratios.argmax())


def _token_at(tokens: Places | None, place: np.intp) -> int:
    return int(place if tokens is None else tokens[place])
