"""transformers' common logits processors, redone in NumPy on the few scores that they touch.

A fast version does a processor's work, or returns False to have it called. The objects still hold the settings.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers.generation import logits_process as stock

from headwise.generation import filters
from headwise.generation.filters import Floats
from headwise.generation.scores import Scores
from headwise.models.adapters.generating import NO_SPEECH_PROCESSOR, TIMESTAMP_PROCESSOR
from headwise.models.stock_code import has_stock_method

Ids = NDArray[np.int64]  # [B, L]: each text so far


def normalize(logits: Floats) -> None:
    """Make each row the logs of its chances, in place."""
    tensor = torch.from_numpy(logits)
    torch.log_softmax(tensor, -1, out=tensor)


def _min_length(processor: Any, ids: Ids, scores: Scores) -> bool:
    return ids.shape[1] >= processor.min_length or _forbid(processor.eos_token_id, scores)


def _min_new_tokens(processor: Any, ids: Ids, scores: Scores) -> bool:
    is_long_enough = ids.shape[1] - processor.prompt_length_to_skip >= processor.min_new_tokens
    return is_long_enough or _forbid(processor.eos_token_id, scores)


def _suppress(processor: Any, _: Ids, scores: Scores) -> bool:
    return _forbid(processor.suppress_tokens, scores)


def _suppress_at_begin(processor: Any, ids: Ids, scores: Scores) -> bool:
    return ids.shape[1] != processor.begin_index or _forbid(processor.begin_suppress_tokens, scores)


def _forbid(tokens: Tensor, scores: Scores) -> bool:
    if tokens.dtype is not torch.int64 or tokens.ndim != 1:
        return False
    array = scores.writable()
    listed = [token for token in tokens.tolist() if 0 <= token < array.shape[1]]
    array[:, listed[0] if len(listed) == 1 else listed] = -np.inf  # NumPy is ten times as quick with no list
    return True


def _forced_start(_: Any, ids: Ids, __: Scores) -> bool:
    return ids.shape[1] != 1


def _forced_end(processor: Any, ids: Ids, _: Scores) -> bool:
    return ids.shape[1] != processor.max_length - 1


@np.errstate(all="ignore")
def _bias(processor: Any, _: Ids, scores: Scores) -> bool:
    """Its first call checks the tokens."""
    if not processor.prepared_bias_variables or processor.multi_token_biases:
        return False
    biases = processor.sequence_bias
    scores.writable()[:, [token for (token,) in biases]] += np.array(list(biases.values()), np.float32)
    return True


def _no_repeated_run(processor: Any, ids: Ids, scores: Scores) -> bool:
    size, length = processor.ngram_size, ids.shape[1]
    if length < size:
        return True
    starts = length - size + 1
    is_repeat = np.ones((len(ids), starts), np.bool_)
    for offset in range(size - 1):
        is_repeat &= ids[:, offset : offset + starts] == ids[:, starts + offset, None]
    rows, places = is_repeat.nonzero()
    array, tokens = scores.writable(), ids[rows, places + size - 1]
    if (tokens.astype(np.uint64) >= array.shape[1]).any():
        return False
    array[rows, tokens] = -np.inf
    return True


def _normalize(_: Any, __: Ids, scores: Scores) -> bool:
    normalize(scores.writable())
    return True


def _no_speech(processor: Any, ids: Ids, _: Scores) -> bool:
    return ids.shape[1] != processor.begin_index


@np.errstate(all="ignore")
def _timestamps(processor: Any, ids: Ids, scores: Scores) -> bool:
    """Whisper's times come in pairs, which close one stretch of words and open the next, and never run backwards."""
    first_time = processor.timestamp_begin
    if ids.shape[1] <= processor.begin_index or not 0 < first_time < (array := scores.writable()).shape[1]:
        return False
    for row in scores.rows:
        said, words, times = ids[row, processor.begin_index :], array[row, :first_time], array[row, first_time:]
        array[row, processor.no_timestamps_token_id] = -np.inf
        if (timed := said[said >= first_time]).size:
            ends_with_time, latest = said[-1] >= first_time, timed[-1] - first_time
            if ends_with_time and len(said) > 1 and said[-2] < first_time:
                array[row, : processor.eos_token_id] = times[:latest] = -np.inf
            else:
                times[: None if ends_with_time else latest + 1] = -np.inf
        # A time comes next if all times together are likelier than any word.
        if processor._detect_timestamp_from_logprob and np.exp(times - words[words.argmax()]).sum() > 1:
            words[:] = -np.inf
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


FAST_VERSIONS: dict[type, Callable[[Any, Ids, Scores], bool]] = {
    stock.MinLengthLogitsProcessor: _min_length,
    stock.MinNewTokensLengthLogitsProcessor: _min_new_tokens,
    stock.SuppressTokensLogitsProcessor: _suppress,
    stock.SuppressTokensAtBeginLogitsProcessor: _suppress_at_begin,
    stock.ForcedBOSTokenLogitsProcessor: _forced_start,
    stock.ForcedEOSTokenLogitsProcessor: _forced_end,
    stock.SequenceBiasLogitsProcessor: _bias,
    stock.NoBadWordsLogitsProcessor: _bias,
    stock.NoRepeatNGramLogitsProcessor: _no_repeated_run,
    stock.LogitNormalization: _normalize,
    getattr(stock, NO_SPEECH_PROCESSOR): _no_speech,
    getattr(stock, TIMESTAMP_PROCESSOR): _timestamps,
    stock.RepetitionPenaltyLogitsProcessor: _repetition_penalty,
    stock.TemperatureLogitsWarper: _temperature,
    stock.TopKLogitsWarper: _top_k,
    stock.TopPLogitsWarper: _top_p,
    stock.MinPLogitsWarper: _min_p,
}


def fast_version_of(processor: object) -> Callable[[Any, Ids, Scores], bool] | None:
    kind = type(processor)
    return FAST_VERSIONS[kind] if kind in FAST_VERSIONS and has_stock_method(kind, "__call__") else None
