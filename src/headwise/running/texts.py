"""The text that a model writes, beside the text that it should: word errors and shared runs of characters."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from headwise.data.batching import IGNORED, SOURCES, Batch, Source
from headwise.data.columns import UNSPACED
from headwise.models.adapters.writing import english_normalizer, translates
from headwise.running.answers import Answer
from headwise.running.predictions import Predictor
from headwise.support.extras import require

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

WER, CHRF = "word error rate", "chrF"

_LOW_CHRF, _NEAR = 30, 1.25
_REMARK = re.compile(r"\[[^\]\[]*\]|<[^<>]*>")  # such as [laughter]


def text_measure(predictor: Predictor, tokenizer: "Tokenizer | None", batch: Batch) -> str | None:
    """The usual one for a model that is given such a batch, if its task is judged by its text."""
    if tokenizer is None or not predictor.gives_text:
        return None
    if predictor.task != "seq2seq":
        return WER
    is_told = any(source.is_translation for source in batch.get(SOURCES, ()))
    return CHRF if is_told or translates(tokenizer, batch["input_ids"][0] if "input_ids" in batch else []) else None


def with_references(predictor: Predictor, tokenizer: "Tokenizer", batch: Batch) -> Batch:
    """A batch of the user's own has its references only as tokens."""
    if SOURCES in batch or batch.get("labels") is None:
        return batch
    repeats = {"group_tokens": False} if predictor.task == "ctc" else {}  # which only its output has to merge
    rows = ([token for token in row if token != IGNORED] for row in batch["labels"].tolist())
    texts = (tokenizer.decode(row, skip_special_tokens=True, **repeats) for row in rows)
    return batch | {SOURCES: [Source(reference=str(text)) for text in texts]}


class Texts:
    """Tallies each example against its reference, or where there are none against the original's text."""

    def __init__(self, predictor: Predictor, tokenizer: "Tokenizer", originals: Sequence[Answer]) -> None:
        self.tokenizer, self.is_ctc = tokenizer, predictor.task == "ctc"
        references = [answer.source.reference for answer in originals]
        self.has_references = None not in references
        self.references = list(map(str, references)) if self.has_references else self._texts(originals)
        self.normalizers = [english_normalizer(predictor.model, tokenizer, each.written) or str for each in originals]

    def word_errors(self, answers: Sequence[Answer]) -> Iterator[tuple[int, int]]:
        jiwer = require("jiwer", "transformers")
        for right, found in zip(self._reference_words, self._words(self._texts(answers)), strict=True):
            edits = jiwer.process_words(right, found)
            yield edits.substitutions + edits.deletions + edits.insertions, len(right.split())

    def character_matches(self, answers: Sequence[Answer]) -> Iterator[list[int]]:
        """sacreBLEU's statistics, as its own tests of significance use them."""
        chrf = require("sacrebleu", "transformers").CHRF()
        return iter(chrf._extract_corpus_statistics(self._texts(answers), [self.references]))

    def are_unrelated(self, answers: Sequence[Answer]) -> bool:
        """Whether the texts are about as far from their own references as from their neighbours'."""
        chrf, right = require("sacrebleu", "transformers").CHRF(), self._reference_words
        found = self._words(self._texts(answers))
        own, others = (chrf.corpus_score(found, [each]).score for each in (right, right[1:] + right[:1]))
        rambles = sum(map(len, found)) > 2 * sum(map(len, right))  # then the model is at fault
        return own < min(_LOW_CHRF, _NEAR * others) and not rambles

    @cached_property
    def _reference_words(self) -> list[str]:
        return self._words(self.references)

    def _texts(self, answers: Sequence[Answer]) -> list[str]:
        rows = (
            answer.chosen.clip(min=0) if self.is_ctc and answer.chosen is not None else answer.written
            for answer in answers
        )
        # CTC's blank, which parts a doubled letter, is a special token that only the tokenizer may drop.
        return [str(self.tokenizer.decode(list(row), skip_special_tokens=not self.is_ctc)) for row in rows]

    def _words(self, texts: list[str]) -> list[str]:
        return [spoken_words(normalize(text)) for normalize, text in zip(self.normalizers, texts, strict=True)]


def spoken_words(text: str) -> str:
    """Without what cannot be heard: letter case, punctuation and remarks. In unspaced scripts, a letter is a word."""
    text = _REMARK.sub(" ", unicodedata.normalize("NFKC", text).casefold())
    text = re.sub("['\u2019]", "", text)
    text = "".join(" " if unicodedata.category(each)[0] == "P" else each for each in text)
    return " ".join(UNSPACED.sub(r" \g<0> ", text).split())
