"""Each task's measures: which apply to a model, and what each counts in an example."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from headwise.data.batching import IGNORED
from headwise.running import formulas, retrieval
from headwise.running.answers import Answer
from headwise.running.predictions import Kind, Predictor
from headwise.running.spans import Words, entities, marks_entities, overlap
from headwise.running.texts import CHRF, WER, Texts

Row = Sequence[float] | np.ndarray
Answers = Sequence[Answer]


class Measure(NamedTuple):
    name: str
    tally: Callable[[Answers], Iterator[Row]]  # a row for each example that counts, the same ones for any model
    formula: formulas.Formula
    has_labels: bool
    predictions: Callable[[torch.Tensor], float] | None = None  # how many the original's rows count, if it counts any

    def tallies(self, answers: Answers) -> torch.Tensor:
        return torch.from_numpy(np.array(list(self.tally(answers)), dtype=float))


class Measures:
    """Those that can be taken on some examples, given the original model's answers to them.

    `of_text` is the task's usual measure, if that is one of its `texts`.
    """

    def __init__(
        self,
        predictor: Predictor,
        kind: Kind,
        originals: Answers,
        texts: Texts | None = None,
        of_text: str | None = None,
    ) -> None:
        self.texts, self.of_text, self.gives_text = texts, of_text, predictor.gives_text
        self.kind, self.originals, self.task = kind, originals, predictor.task
        self.model_name, self.is_language_model = type(predictor.model).__name__, predictor.is_language_model
        self.roles = {answer.source.role for answer in originals} - {None}
        self.has_targets = originals[0].targets is not None
        if self.has_targets and any(answer.targets is None for answer in originals):
            if kind == "logits":
                raise ValueError("some batches have labels and others have none: give them in all, or in none")
            self.has_targets = False
        self.has_scores = originals[0].source.score is not None
        names = getattr(predictor.config, "id2label", None) or {}
        self.tags = {int(number): str(name) for number, name in names.items()}
        self.is_tagger = self.task == "token-classification" and marks_entities(list(self.tags.values()))
        self.is_multi_label = kind == "values" and (
            getattr(predictor.config, "problem_type", None) == "multi_label_classification"
        )
        self.has_one_score = kind != "embedding" and all(
            answer.values is not None and answer.values.size == 1 for answer in originals
        )
        has_own = hasattr(predictor.model, "similarity_fn_name") and kind == "embedding"
        self.similarity: retrieval.Similarity = predictor.model.similarity if has_own else retrieval.cosines

    def usual(self) -> list[str]:
        """What people report for this task. The first is the one that a budget is for."""
        if self.of_text is not None:
            return [self.of_text]
        if self.originals[0].span is not None:
            return ["F1", "exact match"]
        if self.roles:
            return ["Spearman"] if "half" in self.roles else ["recall at 1", "MRR"]
        if self.is_tagger and self.kind == "logits":
            return ["entity F1"]
        if self.is_multi_label:
            return ["macro F1"]
        if self.kind == "values" and self.has_one_score and self.task.endswith("classification"):
            return ["Spearman"]
        return [self._of_kind()]

    def __getitem__(self, name: str) -> Measure:
        if name in (WER, CHRF) and self.gives_text and self.texts is None:
            raise ValueError(
                f"{name} needs the tokenizer of {self.model_name}, and none is saved where the model came from: save "
                "it in the model's folder, or in Python give a function metric(model)"
            )
        if (found := self._find(name)) is None:
            fitting = [each for each in (*self.usual(), self._of_kind(), *_OTHERS) if self._find(each)]
            raise ValueError(
                f"{name} cannot be measured for {self.model_name} on these examples: use "
                f"{', '.join(dict.fromkeys(fitting))}; or in Python, a function metric(model)"
            )
        return found

    def _of_kind(self) -> str:
        if self.kind != "logits":
            return "cosine similarity" if self.kind == "embedding" else "variance explained"
        if not self.has_targets:
            return "agreement"
        return "perplexity" if self.is_language_model else "accuracy"

    def _find(self, name: str) -> Measure | None:
        chooses, embeds, labelled = self.kind == "logits", self.kind == "embedding", self.has_targets
        span = self.originals[0].span
        if name == WER and (texts := self.texts):
            return Measure(name, texts.word_errors, formulas.error_rate, texts.has_references, _wholes)
        if name == CHRF and (texts := self.texts):
            return Measure(name, texts.character_matches, formulas.character_f, texts.has_references, _reference_words)
        if name == "F1" and span is None:
            return self._find("entity F1" if self.is_tagger else "macro F1")
        if name in ("F1", "exact match") and span is not None:
            tally = partial(self._spans, grade=overlap if name == "F1" else tuple.__eq__)
            return Measure(name, tally, formulas.share, span.right is not None, len)
        if name in ("accuracy", "agreement") and chooses:
            labelled = labelled and name == "accuracy"
            tally = partial(self._right_classes, labelled=labelled)
            return Measure("accuracy" if labelled else "agreement", tally, formulas.share, labelled, _wholes)
        if name == "entity F1" and chooses and self.is_tagger:
            return Measure(name, self._entities, formulas.share, labelled, lambda rows: _wholes(rows) / 2)
        if name == "macro F1" and (self.is_multi_label or (chooses and not self.is_language_model and span is None)):
            return Measure(name, self._classes, formulas.mean_share, labelled, lambda rows: _wholes(rows) / 2)
        if name == "perplexity" and chooses and labelled:
            return Measure(name, self._losses, formulas.mean, True)
        if name == "cosine similarity" and embeds:
            return Measure(name, self._cosines, formulas.share, False)
        if name == "variance explained" and not chooses:
            return Measure(name, self._errors, formulas.explained, False)
        if name == "Spearman" and (embeds or self.has_one_score):
            labelled = "half" in self.roles and self.has_scores if embeds else labelled or self.has_scores
            return Measure(name, partial(self._scores, labelled=labelled), formulas.rank_correlation, labelled, len)
        if name.startswith(("recall", "MRR")) and (embeds or ("candidate" in self.roles and self.has_one_score)):
            tally = partial(self._ranks, within=None if name == "MRR" else int(name.split()[-1]))
            labelled = "passage" in self.roles or ("candidate" in self.roles and self.has_scores)
            return Measure(name, tally, formulas.share, labelled, len)
        return None

    def choices(self, answers: Answers, labelled: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each example's chosen classes and the right ones, for the predictions that count."""
        for answer, original in zip(answers, self.originals, strict=True):
            right = answer.targets if labelled else original.chosen
            assert answer.chosen is not None and right is not None
            counted = np.flatnonzero(right != IGNORED) if labelled else list(answer.source.word_starts) or slice(None)
            if len(right[counted]):
                yield answer.chosen[counted], right[counted]

    def _right_classes(self, answers: Answers, labelled: bool) -> Iterator[Row]:
        return (((chosen == right).sum(), len(right)) for chosen, right in self.choices(answers, labelled))

    def _entities(self, answers: Answers) -> Iterator[Row]:
        for classes in self.choices(answers, self.has_targets):
            found, right = (entities([self.tags.get(each, "O") for each in part.tolist()]) for part in classes)
            yield 2 * len(found & right), len(found) + len(right)

    def _classes(self, answers: Answers) -> Iterator[Row]:
        if self.is_multi_label:
            for answer, original in zip(answers, self.originals, strict=True):
                labels = _only(answer.targets) if self.has_targets else _only(original.values) > 0
                counted = labels != IGNORED
                chosen, right = (_only(answer.values) > 0) & counted, labels > 0.5
                if counted.any():
                    yield np.concatenate([2 * (chosen & right), chosen.astype(int) + right])
            return
        choices = list(self.choices(answers, self.has_targets))
        size = 1 + max((part.max() for pair in choices for part in pair), default=0)
        for chosen, right in choices:
            hits, seen = right[chosen == right], np.concatenate([chosen[chosen >= 0], right])
            yield np.concatenate([2 * np.bincount(hits, minlength=size), np.bincount(seen, minlength=size)])

    def _losses(self, answers: Answers) -> Iterator[Row]:
        for answer in answers:
            assert answer.losses is not None
            if count := np.sum(answer.targets != IGNORED):
                yield answer.losses.sum(dtype=float), count

    def _cosines(self, answers: Answers) -> Iterator[Row]:
        found = torch.cosine_similarity(retrieval.values_of(answers), retrieval.values_of(self.originals))
        return ((cosine, 1) for cosine in found.tolist())

    def _errors(self, answers: Answers) -> Iterator[Row]:
        for answer, original in zip(answers, self.originals, strict=True):
            assert original.moments is not None
            yield len(answer.harms), answer.harms.sum(dtype=float), *original.moments.sum(0)

    def _scores(self, answers: Answers, labelled: bool) -> Iterator[Row]:
        if self.kind == "embedding":
            ours, theirs = (retrieval.pair_similarities(each, self.similarity) for each in (answers, self.originals))
            for (score, label), (original, _) in zip(ours, theirs, strict=True):
                yield score, original if label is None else label
            return
        for answer, reference in zip(answers, self.originals, strict=True):
            right = answer.source.score
            if right is None:
                right = _only(answer.targets if labelled else reference.values).item()
            if not (labelled and right == IGNORED):
                yield _only(answer.values).item(), right

    def _ranks(self, answers: Answers, within: int | None) -> Iterator[Row]:
        if "passage" in self.roles:
            ranks = retrieval.passage_ranks(answers, self.similarity)
        elif "candidate" in self.roles:
            ranks = retrieval.candidate_ranks(answers, self.originals)
        else:
            ranks = retrieval.neighbour_ranks(answers, self.originals, self.similarity)
        return ((1 / rank if within is None else rank <= within, 1) for rank in ranks)

    def _spans(self, answers: Answers, grade: Callable[[Words, Words], float]) -> Iterator[Row]:
        for places in retrieval.grouped(answers):
            found, right = _best_of([answers[place] for place in places])
            if right is None:
                right = (_best_of([self.originals[place] for place in places])[0],)
            if right:
                yield max(grade(found, each) for each in right), 1


_OTHERS = ("agreement", "macro F1", "perplexity", "recall at 1", "MRR", "Spearman")


def _best_of(windows: Answers) -> tuple[Words, tuple[Words, ...] | None]:
    """A question's answer from all of its context's windows, and the right ones."""
    spans = [window.span for window in windows if window.span is not None]
    best = max(spans, key=lambda span: span.score)
    abstains = windows[0].source.may_abstain and min(span.abstention for span in spans) > best.score
    return () if abstains else best.words, best.right


def _only(rows: np.ndarray | None) -> np.ndarray:
    assert rows is not None
    return rows[0]


def _reference_words(tallies: torch.Tensor) -> float:
    """About, from their letters."""
    return tallies[:, 1].sum().item() / 5


def _wholes(tallies: torch.Tensor) -> float:
    return tallies.chunk(2, dim=1)[1].sum().item()
