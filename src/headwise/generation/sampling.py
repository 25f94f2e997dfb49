"""From a step's logits to its tokens, as transformers' processors and `torch.multinomial` would choose them.

The common processors are redone in NumPy, on the few scores that they touch. Their objects still hold the settings.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers.generation import logits_process as stock

from headwise.generation import filters
from headwise.generation.filters import Floats, Places
from headwise.generation.noise import exponential_noise
from headwise.generation.scores import Scores
from headwise.models.stock_code import has_stock_method

Ids = NDArray[np.int64]  # [B, L]: each text so far

_MOST_SUPPRESSED = 500  # one at a time. With many more, stock's pass over the vocabulary is quicker


class Sampler:
    def __init__(self, processors: Sequence[Callable], do_sample: bool) -> None:
        self._do_sample = do_sample
        self._stages = [(each, _shortcut_of(each), _caller_of(each)) for each in processors]
        self.calls_other_code = any(shortcut is None for _, shortcut, _ in self._stages)

    def process(self, ids: Ids, logits: Floats, rows: Sequence[int], is_private: bool) -> Scores | Tensor:
        """A tensor comes back where a processor has given something that only torch can work on."""
        scores: Scores | Tensor = Scores(logits, rows, is_private)
        follows_shortcut = False
        for processor, shortcut, call in self._stages:
            if isinstance(scores, Scores):
                if shortcut is not None and shortcut(processor, ids, scores):
                    follows_shortcut = True
                    continue
                if follows_shortcut:  # stock's own always give a copy, which the next may write to
                    scores.writable()
            follows_shortcut = False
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
    wants_more = type(processor) not in _SHORTCUTS and len(inspect.signature(processor.__call__).parameters) > 2
    return stock.LogitsProcessorList([processor]) if wants_more else processor


def tensor_of(scores: Scores | Tensor) -> Tensor:
    return torch.from_numpy(scores.dense()) if isinstance(scores, Scores) else scores


def token_list(tokens: Tensor) -> list[int] | None:
    """None unless it is a row of integers."""
    listed = tokens.tolist()
    return listed if type(listed) is list and (not listed or type(listed[0]) is int) else None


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


# A shortcut does a processor's work, or returns False to have the processor called.


def _min_length(processor: Any, ids: Ids, scores: Scores) -> bool:
    return ids.shape[1] >= processor.min_length or _forbid(processor.eos_token_id, scores)


def _min_new_tokens(processor: Any, ids: Ids, scores: Scores) -> bool:
    is_long_enough = ids.shape[1] - processor.prompt_length_to_skip >= processor.min_new_tokens
    return is_long_enough or _forbid(processor.eos_token_id, scores)


def _suppress(processor: Any, _: Ids, scores: Scores) -> bool:
    return len(processor.suppress_tokens) <= _MOST_SUPPRESSED and _forbid(processor.suppress_tokens, scores)


def _forbid(tokens: Tensor, scores: Scores) -> bool:
    if (listed := token_list(tokens)) is None:
        return False
    array = scores.writable()
    for token in listed:
        if 0 <= token < array.shape[1]:
            array[:, token] = -np.inf
    return True


@np.errstate(all="ignore")
def _repetition_penalty(processor: Any, ids: Ids, scores: Scores) -> bool:
    ignored = processor.prompt_ignore_length
    starts = ignored.tolist() if isinstance(ignored, Tensor) else [ignored or 0] * len(ids)
    array = scores.writable()
    if len(starts) != len(ids) or min(starts) < 0 or not ids.size or ids.min() < 0 or ids.max() >= array.shape[1]:
        return False
    penalty = np.float32(processor.penalty)
    for row in scores.rows:
        seen, values = ids[row, starts[row] :], array[row]
        before = values[seen]
        values[seen] = np.where(before < 0, before * penalty, before / penalty)
    return True


@np.errstate(all="ignore")
def _temperature(processor: Any, _: Ids, scores: Scores) -> bool:
    array = scores.writable()
    for row in scores.rows:
        array[row] /= np.float32(processor.temperature)
    return True


def _top_k(processor: Any, _: Ids, scores: Scores) -> bool:
    return not scores.has_ties and scores.filter(processor, partial(filters.top_k, k=processor.top_k))


def _top_p(processor: Any, _: Ids, scores: Scores) -> bool:
    keep = partial(filters.top_p, p=processor.top_p, least=processor.min_tokens_to_keep)
    return not scores.has_ties and scores.filter(processor, keep)


def _min_p(processor: Any, _: Ids, scores: Scores) -> bool:
    return processor.min_tokens_to_keep == 1 and scores.filter(processor, partial(filters.min_p, share=processor.min_p))


_SHORTCUTS: dict[type, Callable[[Any, Ids, Scores], bool]] = {
    stock.MinLengthLogitsProcessor: _min_length,
    stock.MinNewTokensLengthLogitsProcessor: _min_new_tokens,
    stock.SuppressTokensLogitsProcessor: _suppress,
    stock.RepetitionPenaltyLogitsProcessor: _repetition_penalty,
    stock.TemperatureLogitsWarper: _temperature,
    stock.TopKLogitsWarper: _top_k,
    stock.TopPLogitsWarper: _top_p,
    stock.MinPLogitsWarper: _min_p,
}


def _shortcut_of(processor: object) -> Callable[[Any, Ids, Scores], bool] | None:
    kind = type(processor)
    return _SHORTCUTS[kind] if kind in _SHORTCUTS and has_stock_method(kind, "__call__") else None
