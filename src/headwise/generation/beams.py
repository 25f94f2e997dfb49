"""Beam search, in the place of transformers' `_beam_search` and with its results.

At each step a text's beams put forward their best continuations, its candidates. Those that end compete for the text's
table of results, and the best of the others are its next beams.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.generation import GenerateBeamDecoderOnlyOutput, GenerateBeamEncoderDecoderOutput

from headwise.generation.filters import Floats
from headwise.generation.passes import Passes, Request
from headwise.generation.processors import Ids, normalize
from headwise.generation.sampling import Sampler, tensor_of
from headwise.generation.scores import Scores
from headwise.generation.stopping import Stopper

Flags = NDArray[np.bool_]

# What stock adds to a score to rule it out. It shows in the results where too few texts are possible, so it is kept.
_RULED_OUT = np.float32(-1e9)
_FOLDS = 32


class Candidates(NamedTuple):
    """Each is [texts, candidates], best first."""

    scores: Floats
    beams: Ids  # the one that it continues, among its text's
    tokens: Ids


def search_beams(request: Request) -> Any:
    config, ids = request.config, request.prompt.numpy().astype(np.int64)
    sampler, stopper = Sampler(request.processors, do_sample=False), Stopper(request.criteria)
    calls_other_code = sampler.calls_other_code or stopper.calls_other_code
    passes, search = Passes(request, may_change=calls_other_code), _Search(ids, config)
    all_scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    all_logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    skips_finished = not (calls_other_code or passes.is_cache_shown or request.fused.reads_length)

    width, count = config.num_beams, search.candidates
    texts = list(range(len(ids) // width))  # those that are computed
    rows, offers = _rows_of(texts, width), _rows_of(texts, count)
    logits = passes.prefill()
    while True:
        if all_logits is not None:
            all_logits += (torch.from_numpy(logits.copy()),)
        for part in _parts(texts, len(search.totals)):
            normalize(logits[part.start * width : part.stop * width])
        scores = sampler.process(ids, logits, rows, is_private=True)
        if all_scores is not None:
            all_scores += (tensor_of(scores).clone(),)
        dense = scores.dense() if isinstance(scores, Scores) else scores.float().numpy(force=True)
        found = best_continuations(dense.reshape(len(search.totals), width, -1), search.totals, texts, count)

        parents = (found.beams + search.first_rows).ravel()
        longer = np.concatenate([ids[parents], found.tokens.reshape(-1, 1)], 1)
        has_ended = np.ones(len(longer), np.bool_)
        has_ended[going := stopper.unfinished(longer, all_scores, offers)] = False
        chosen = search.advance(found, parents, has_ended.reshape(-1, count))
        ids = longer[chosen]
        passes.reorder(parents[chosen])
        if not going or not (unsettled := search.is_open.nonzero()[0].tolist()):
            break
        if skips_finished and unsettled != texts:
            texts, rows, offers = unsettled, _rows_of(unsettled, width), _rows_of(unsettled, count)
        logits = passes.after(ids, rows, room=0)

    sequences, totals, beam_indices = map(torch.from_numpy, search.results())
    if not config.return_dict_in_generate:
        return sequences
    kind: Any = (
        GenerateBeamEncoderDecoderOutput if request.model.config.is_encoder_decoder else GenerateBeamDecoderOnlyOutput
    )
    return kind(
        sequences=sequences,
        sequences_scores=totals if config.output_scores else None,
        scores=all_scores,
        logits=all_logits,
        beam_indices=beam_indices,
        cache=passes.cache,
    )


class _Search:
    """The scores of each text's beams and results. A sequence is a node: its last token, and the node before."""

    def __init__(self, prompts: Ids, config: Any) -> None:
        self._config, self._prompts, width = config, prompts[:: config.num_beams], config.num_beams
        ends, texts = config._eos_token_tensor, len(self._prompts)
        # Enough go on, even if each beam puts every end token forward.
        self.candidates = width * max(2, 1 + (0 if ends is None else len(ends)))
        self._texts = np.arange(texts)[:, None]
        self.first_rows = self._texts * width
        self.totals = np.full((texts, width), _RULED_OUT)
        self.totals[:, 0] = 0  # the others are copies of it
        self.is_open = np.ones(texts, np.bool_)  # its results may still change
        self._beams = np.full(texts * width, -1)
        self._results, self._result_scores = np.full((texts, width), -1), np.full((texts, width), _RULED_OUT)
        self._has_ended = np.zeros((texts, width), np.bool_)  # else a result only holds a place
        self._steps: list[tuple[Ids, Ids, Ids]] = []  # for each candidate: the node before, its row, and its token

    @np.errstate(all="ignore")
    def advance(self, found: Candidates, parents: Ids, has_ended: Flags) -> Ids:
        """Returns the next beams, by their places among all texts' candidates."""
        width, first_node = self._config.num_beams, len(self._steps) * len(parents)
        self._steps.append((self._beams[parents], parents, found.tokens))
        self.totals, best = _highest(np.where(has_ended, found.scores + _RULED_OUT, found.scores), width)
        chosen = (best + self._texts * self.candidates).ravel()
        self._beams = first_node + chosen
        self._enter_results(found.scores, has_ended, first_node)
        self._close_texts()
        return chosen

    def results(self) -> tuple[Ids, Floats, NDArray[np.int32]]:
        """The best sequences, their scores, and the row that each of their tokens came from."""
        config, count = self._config, self._config.num_return_sequences
        before, rows, tokens = (np.concatenate(each, None) for each in zip(*self._steps, strict=True))
        paths: list[list[int]] = []
        for node in self._results[:, :count].ravel().tolist():
            paths.append(path := [])
            while node >= 0:
                path.append(node)
                node = before.item(node)
        ends = config._eos_token_tensor
        filler = -1 if ends is None else int(config._pad_token_tensor or ends[0])
        shape = len(paths), max(map(len, paths))
        written, sources = np.full(shape, filler, np.int64), np.full(shape, -1, np.int32)
        for row, path in enumerate(paths):
            written[row, : len(path)], sources[row, : len(path)] = tokens[path[::-1]], rows[path[::-1]]
        sequences = np.concatenate([self._prompts.repeat(count, 0), written], 1)
        return sequences, self._result_scores[:, :count].flatten(), sources

    def _enter_results(self, scores: Floats, has_ended: Flags, first_node: int) -> None:
        """Only a candidate that would have been a beam may enter."""
        width = self._config.num_beams
        enters = has_ended & self.is_open[:, None]
        enters[:, width:] = False
        scores = scores / self._penalty(len(self._steps)) + ~enters * _RULED_OUT
        scores[~self.is_open] = -np.inf
        self._result_scores, best = _highest(np.concatenate([self._result_scores, scores], 1), width)
        nodes = np.arange(first_node, first_node + scores.size).reshape(scores.shape)
        self._results = np.concatenate([self._results, nodes], 1)[self._texts, best]
        self._has_ended = np.concatenate([self._has_ended, enters], 1)[self._texts, best]

    def _close_texts(self) -> None:
        """A text with a full table closes once its best beam is not expected to beat the worst result."""
        config, length = self._config, len(self._steps)
        if config.early_stopping == "never" and config.length_penalty > 0:
            length = config.max_length - self._prompts.shape[1]
        is_full = self._has_ended.all(1)
        worst = np.where(is_full, self._result_scores[:, -1], _RULED_OUT)
        self.is_open &= self.totals[:, 0] / self._penalty(length) > worst
        if config.early_stopping is True:
            self.is_open &= ~is_full

    def _penalty(self, length: int) -> np.float32:
        return np.float32(length**self._config.length_penalty)


@np.errstate(all="ignore")
def best_continuations(scores: Floats, totals: Floats, texts: list[int], count: int) -> Candidates:
    """The highest of scores [texts, beams, V] + totals [texts, beams]. Only those of `texts` mean anything.

    Equal sums come in the order that `torch.topk` of all the sums gives.
    """
    vocabulary = scores.shape[2]
    if vocabulary > count:
        sums, places = _highest_by_folds(scores, totals, texts, count + 1)
        is_clear = np.asarray((sums[:, :-1] > sums[:, 1:]).all(1)).tolist()
        sums, places, texts = sums[:, :count], places[:, :count], [text for text in texts if not is_clear[text]]
    else:
        sums, places = np.zeros((len(scores), count), np.float32), np.zeros((len(scores), count), np.int64)
    for text in texts:
        sums[text], places[text] = _highest((scores[text] + totals[text, :, None]).ravel(), count)
    return Candidates(sums, *np.divmod(places, vocabulary))


def _highest_by_folds(scores: Floats, totals: Floats, texts: list[int], count: int) -> tuple[Floats, Ids]:
    """One pass folds each beam's scores into columns. The best scores lie in the columns with the best peaks."""
    _, width, vocabulary = scores.shape
    columns = max(count, math.ceil(vocabulary / _FOLDS))
    folds, rest = divmod(vocabulary, columns)
    peaks = np.zeros((len(scores), width, columns), np.float32)
    folded = scores[:, :, : folds * columns].reshape(len(scores), width, folds, columns)
    for part in _parts(texts, len(scores)):
        torch.amax(torch.from_numpy(folded[part]), 2, out=torch.from_numpy(peaks[part]))  # on all threads
    np.maximum(peaks[:, :, :rest], scores[:, :, folds * columns :], out=peaks[:, :, :rest])
    peaks += totals[:, :, None]
    beams, starts = np.divmod(_highest(peaks.reshape(len(scores), -1), count)[1][:, :, None], columns)
    each, tokens = np.arange(len(scores))[:, None], starts + np.arange(0, vocabulary, columns)
    places = (beams * vocabulary + tokens).reshape(len(scores), -1)
    sums = (
        scores.take(places + each * width * vocabulary, mode="clip").reshape(tokens.shape)
        + totals[each[:, None], beams]
    )
    sums[tokens >= vocabulary] = -np.inf
    sums, best = _highest(sums.reshape(places.shape), count)
    return sums, places[each, best]


def _highest(values: Floats, count: int) -> tuple[Floats, Ids]:
    """Along the last axis, and their places. It is torch that decides among equals, as in stock."""
    found, places = torch.from_numpy(values).topk(count)
    return found.numpy(), places.numpy()


def _parts(texts: list[int], count: int) -> list[slice]:
    """These of so many texts, in one piece if they are all."""
    return [slice(0, count)] if len(texts) == count else [slice(text, text + 1) for text in texts]


def _rows_of(texts: list[int], each: int) -> list[int]:
    return [row for text in texts for row in range(text * each, (text + 1) * each)]
