"""The stretches of a text that a model points at: answers to questions, and named entities."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from headwise.data.batching import Batch, Source
from headwise.running.predictions import Prediction

Words = tuple[str | int, ...]  # token ids stand in where the text is not known

_LONGEST_ANSWER = 30  # tokens
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_TAG = re.compile(r"([BIESLU])(?:[-_](.+))?")


class Span(NamedTuple):
    words: Words
    score: float
    abstention: float  # the score of giving no answer
    right: tuple[Words, ...] | None  # any of these; None where there are no labels


def best_spans(prediction: Prediction, batch: Batch, sources: Sequence[Source]) -> list[Span]:
    """For each example, the span of its context with the highest sum of start and end logits."""
    logits, ids = prediction.rows.cpu().unflatten(0, (-1, 2)), batch.get("input_ids")
    segments = batch.get("token_type_ids")
    targets = [None] * len(sources) if prediction.targets is None else prediction.targets.view(-1, 2).tolist()
    spans = []
    for row, (source, (starts, ends), target) in enumerate(zip(sources, logits, targets, strict=True)):
        allowed = torch.ones(len(starts), dtype=torch.bool, device="cpu")
        if source.offsets:
            allowed[:] = False
            allowed[[place for place, offset in enumerate(source.offsets) if offset]] = True
        elif segments is not None and segments[row].any():
            allowed[1:] = segments[row, 1:].cpu() != 0  # the first token stands for no answer
        following = nn.functional.pad(ends.where(allowed, -torch.inf), (0, _LONGEST_ANSWER - 1), value=-torch.inf)
        scores = starts.where(allowed, -torch.inf)[:, None] + following.unfold(0, _LONGEST_ANSWER, 1)
        first, more = divmod(int(scores.argmax()), _LONGEST_ANSWER)
        words: Words
        if source.offsets:
            start, end = source.offsets[first], source.offsets[min(first + more, len(source.offsets) - 1)]
            words = answer_words(source.context[start[0] : end[1]]) if start and end else ()
            right = None if source.answers is None else tuple(map(answer_words, source.answers or [""]))
        else:
            tokens = range(len(starts)) if ids is None else ids[row].tolist()
            words = tuple(tokens[first : first + more + 1])
            right = target and ((tuple(tokens[target[0] : target[1] + 1]),) if min(target) >= 0 else ())
        spans.append(Span(words, scores[first, more].item(), (starts[0] + ends[0]).item(), right))
    return spans


def answer_words(text: str) -> Words:
    """As SQuAD compares answers: without letter case, punctuation or articles."""
    return tuple(re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split())


def overlap(found: Words, right: Words) -> float:
    """The F1 of two bags of words."""
    common = (Counter(found) & Counter(right)).total()
    return 2 * common / (len(found) + len(right)) if found or right else 1.0


def marks_entities(tags: Sequence[str]) -> bool:
    return "O" in tags or (bool(tags) and all(_TAG.fullmatch(tag) for tag in tags))


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Each one's type, first word and last word, from tags in the IO, BIO, BIOES or BILOU scheme.

    As in the CoNLL evaluation, a tag that continues nothing starts an entity.
    """
    found: list[tuple[str, int, int]] = []
    is_open = False
    for place, tag in enumerate(tags):
        match = _TAG.fullmatch(tag)
        mark, kind = (match[1], match[2] or "") if match else ("I", tag)
        if is_open and mark in "IEL" and found[-1][0] == kind:
            found[-1] = (kind, found[-1][1], place)
        elif tag != "O":
            found.append((kind, place, place))
        is_open = tag != "O" and mark in "BI"
    return set(found)
