"""Leave only the heads that fetch from far back with their whole cache."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from headwise.acceleration.accelerate import accelerate, obstacle_of
from headwise.acceleration.matrices import rounded_weights
from headwise.acceleration.stacks import cache_type
from headwise.acceleration.storage import settings_of
from headwise.checkpoints.loading import load_processor
from headwise.compression.caches import judging
from headwise.compression.caches.choice import candidates, choose, language_model_in, set_short_heads
from headwise.compression.caches.contexts import FIRST, LEAST_ROOM, Planter
from headwise.compression.caches.prose import read_prose, sampled_prose, start_token
from headwise.compression.caches.report import CacheReport
from headwise.compression.options import CACHE_WINDOW, EVAL_LENGTH, EVAL_TEXTS, check_cache_options
from headwise.compression.report import Change
from headwise.data.batches import check_tokenizer, special_ends, tokenizer_in
from headwise.models.adapters.tokens import longest_input
from headwise.models.copies import frozen_copy
from headwise.models.heads import structure_of, unwrapped
from headwise.models.names import Head, HeadLike, parse_head
from headwise.models.structure import Site
from headwise.running.inputs import AnyBatch
from headwise.running.runner import measuring
from headwise.support.progress import Progress

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

_RANKED_TEXTS, _RANKED_BEYOND = 4, 768  # each is that much longer than the window
_LONGEST_REPORTED = 131_072
_PAGE = 64  # tokens, as in the core's cache


def prune_cache(
    model: nn.Module,
    batches: Iterable[AnyBatch] | None = None,
    *,
    keep: float,
    window: int = CACHE_WINDOW,
    scores: Mapping[HeadLike, float] | None = None,
    tokenizer: "Tokenizer | None" = None,
    eval_batches: Iterable[AnyBatch] | None = None,
    eval_texts: int = EVAL_TEXTS,
    eval_length: int | None = None,
    progress: bool = True,
) -> CacheReport:
    """Leave the share `keep` of a language model's key-value heads with their whole cache, in place.

    The others see only a text's first 16 and last `window` tokens, and an accelerated model holds no more for them. It
    patches the model. A second call replaces the first, and `keep=1` undoes it. If this raises, nothing has changed.

    Args:
        batches: typical texts, the longer the better. The default is text that the model writes itself.
        scores: choose by these, such as an earlier report's, and do not rank the heads again.
        tokenizer: to plant facts in words. The default is the one saved with a pretrained model.
        eval_batches: judge on these, and not on held-out parts of `batches`.
        eval_texts: how many texts to judge on. With 0, nothing is judged.
        eval_length: their tokens. The default is 2,048 or twice the window, up to the model's limit.
    """
    check_cache_options(keep, window, eval_texts, eval_length)
    model, window = unwrapped(model), int(window)
    language_model = language_model_in(model)
    sites = [site for site in structure_of(language_model).sites if site.heads]
    layers = candidates(sites, window)
    heads = [head for site in layers for head in site.heads]
    given = None if scores is None else _checked_scores(scores, heads)
    notes = [f"No layer sees more than {window:,} tokens, so there is nothing to drop."] * (not layers)
    short = choose(layers, given or dict.fromkeys(heads, 0.0), keep)  # with no scores yet, it shows if there are any
    figures: dict[str, Any] = {"perplexity": None, "recall": None, "recall_by_distance": [], "judged_on": ""}
    is_ranked = given is None and keep > 0
    if short and (is_ranked or eval_texts):
        with measuring(), torch.autocast("cpu", enabled=False):
            trial = _Trial(language_model, window, tokenizer, eval_length, Progress(progress))
            trial.gather(batches, eval_batches, _RANKED_TEXTS * is_ranked, eval_texts)
            if is_ranked:
                short = choose(layers, given := trial.ranked(heads), keep)
            figures |= trial.judged(short)
        notes += trial.notes
    if short and (settings_of(language_model) is None or obstacle_of(language_model) is not None):
        notes.append("Only a model that is accelerated on the CPU frees this memory.")
    kv_heads = [_kv_heads(site, short) for site in sites]
    report = CacheReport(
        kv_heads=Change(sum(map(sum, kv_heads)), sum(whole for whole, _ in kv_heads)),
        short_heads=short,
        first=FIRST,
        window=window,
        scores=given or {},
        cache_bytes=_cache_sizes(language_model, sites, short, window),
        notes=notes,
        **figures,
    )
    set_short_heads(model, short, window)
    return report


def text_length(model: nn.Module, window: int, asked: int | None) -> int:
    """Of the texts that judge. It raises if they leave no room for a fact outside the window."""
    length = longest_input(model, most=asked or max(EVAL_LENGTH, 2 * window))
    if length < (least := FIRST + window + LEAST_ROOM):
        raise ValueError(
            f"a window of {window:,} needs texts of {least:,} tokens or more, and "
            f"{'eval_length is' if length == asked else 'the model takes'} {length:,}: choose a smaller window"
        )
    return length


class _Trial:
    """Ranks and judges on copies that share the model's weights."""

    def __init__(
        self, model: Any, window: int, tokenizer: "Tokenizer | None", length: int | None, progress: Progress
    ) -> None:
        self._model, self._window, self._progress = model, window, progress
        self._length = text_length(model, window, length)
        self._ranked_length = min(self._length, window + _RANKED_BEYOND)
        if tokenizer is None:
            with suppress(OSError, ValueError, ImportError):  # the report then says that the facts were not in words
                tokenizer = check_tokenizer(model, tokenizer_in(load_processor(model)))
        else:
            tokenizer = check_tokenizer(model, tokenizer)
        self._start = start_token(model) if tokenizer is None else special_ends(tokenizer)[0]
        self._vocabulary = model.get_input_embeddings().num_embeddings
        self._planter = Planter(tokenizer, self._vocabulary, self._start, window)
        self._served: Any = None
        self.notes: list[str] = []

    def gather(
        self, batches: Iterable[AnyBatch] | None, eval_batches: Iterable[AnyBatch] | None, ranked: int, judged: int
    ) -> None:
        """Find prose for so many texts. The user's goes to the judge first, and the model writes what is lacking."""
        to_rank, to_judge = ranked * self._ranked_length, judged * self._length
        fitted, longest = self._read(batches, to_rank + to_judge * (eval_batches is None))
        held, longest = (fitted, longest) if eval_batches is None else self._read(eval_batches, to_judge)
        count = min(judged, len(held) // self._length)
        if count >= min(2, judged):  # one text gives no interval
            held = held[len(held) - count * self._length :]
            fitted = fitted[: len(fitted) - len(held) * (eval_batches is None)]
            self._source = "held-out" if eval_batches is None else "evaluation"
            if held and longest <= FIRST + self._window:
                self.notes.append("No text is longer than the window, so perplexity is flattered: give longer ones.")
        elif eval_batches is not None:
            raise ValueError(
                f"eval_batches must hold {min(2, judged) * self._length:,} tokens or more; got {len(held):,}. Give "
                "more, or lower eval_length"
            )
        else:
            held, self._source = [], "sampled"
            self.notes.append(f"The model wrote those texts itself: for your own, give {to_rank + to_judge:,} tokens.")
        lacking = max(0, to_rank - len(fitted)), to_judge * (self._source == "sampled")
        written = []
        if any(lacking):
            length = max(2 * self._window, EVAL_LENGTH // 4)
            written = sampled_prose(self._as_served([]), sum(lacking), length, self._start, self._progress)
        self._fitted, self._held = (fitted + written)[:to_rank], held or written[lacking[0] :]

    def ranked(self, heads: Collection[Head]) -> dict[Head, float]:
        from headwise.compression.caches.ranking import rank_heads  # which needs transformers

        contexts = self._planter.for_ranking(self._fitted, self._ranked_length)
        return rank_heads(self._model, set(heads), contexts, self._window, self._progress)

    def judged(self, short: Collection[Head]) -> dict[str, Any]:
        """The report's figures."""
        if not (contexts := self._planter.for_judging(self._held, self._length)):
            return {}
        before, after = (judging.outcomes_of(self._as_served(each), contexts, self._progress) for each in ([], short))
        recall, *by_distance = judging.recalls(contexts, before, after)
        if not recall.figure.before:
            self.notes.append("The model recalls no fact with its whole cache, so recall cannot judge this choice.")
        facts = "five-digit numbers" if self._planter.judges_words else "runs of random tokens"
        return {
            "perplexity": judging.perplexity(contexts, before, after),
            "recall": recall,
            "recall_by_distance": by_distance,
            "judged_on": f"{len(contexts):,} {self._source} texts of {self._length:,} tokens, with {facts} planted",
        }

    def _read(self, batches: Iterable[AnyBatch] | None, most: int) -> tuple[list[int], int]:
        return ([], 0) if batches is None or not most else read_prose(batches, most, self._start, self._vocabulary)

    def _as_served(self, short: Collection[Head]) -> Any:
        """In the model's own precision. One that is not accelerated yet is judged as if it were."""
        if self._served is None:
            self._served = frozen_copy(self._model, fast_paths=True)
            if settings_of(self._model) is None and obstacle_of(self._model) is None:
                accelerate(self._served)
        set_short_heads(self._served, short, self._window)
        return self._served


def _checked_scores(scores: Mapping[HeadLike, float], heads: Sequence[Head]) -> dict[Head, float]:
    if not isinstance(scores, Mapping):
        raise TypeError(f"scores must map heads to numbers, as a report's scores do; got {type(scores).__name__}")
    found = {parse_head(head): score for head, score in scores.items()}
    for head in heads:
        if not isinstance(score := found.get(head), Real) or math.isnan(score):
            raise ValueError(f"scores must give every head a number; got {score!r} for head {head}")
    return {head: float(found[head]) for head in heads}


def _kv_heads(site: Site, short: Collection[Head]) -> tuple[int, int]:
    """How many are whole, and how many short."""
    count = len({kv_head for head, kv_head in zip(site.heads, site.kv_index, strict=True) if head in short})
    return site.kv_heads - count, count


def _cache_sizes(model: Any, sites: Sequence[Site], short: Collection[Head], window: int) -> dict[int, Change[int]]:
    """At the model's longest input, or the power of two below it, and at three shorter ones."""
    roundings = [rounding for _, _, rounding in rounded_weights(model)]
    precisions, is_turned = {each.precision for each in roundings}, any(each.turned for each in roundings)
    itemsize = getattr(torch, cache_type(model.dtype, precisions, is_turned=is_turned)).itemsize

    def size(tokens: int, short: Collection[Head]) -> int:
        total, end = 0, -(-tokens // _PAGE)
        for site in sites:
            start = 0 if site.window is None else max(0, tokens - 1 - site.window) // _PAGE
            dropped = len(range(max(start, -(-FIRST // _PAGE)), (tokens - window) // _PAGE))
            pages = site.kv_heads * (end - start) - _kv_heads(site, short)[1] * dropped
            total += pages * _PAGE * 2 * site.head_size * itemsize
        return total

    longest = 1 << longest_input(model, most=_LONGEST_REPORTED).bit_length() - 1
    return {tokens: Change(size(tokens, ()), size(tokens, short)) for tokens in (longest >> n for n in (3, 2, 1, 0))}
