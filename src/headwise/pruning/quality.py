"""How good a pruned model is, beside the original on the same examples."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from headwise.data.batching import IGNORED
from headwise.running.inputs import Batch
from headwise.running.predictions import Prediction, Predictor
from headwise.running.ranks import Ranks
from headwise.support.progress import Progress

_TOP_CLASSES = 8  # of the original's logits are remembered


class Verdict(NamedTuple):
    quality: float
    drop: float  # in points, or in percent of perplexity
    likely_drop: float  # with one standard error added
    harm: float  # smooth, and lower is better: it tells apart models whose accuracy is the same


class _Reference(NamedTuple):
    rows: Tensor
    classes: Tensor | None  # which logits the rows hold
    grades: Tensor


def _measure_of(predictor: Predictor, prediction: Prediction) -> str:
    if prediction.kind != "logits":
        return "cosine similarity" if prediction.kind == "embedding" else "variance explained"
    if prediction.targets is None:
        return "agreement"
    return "perplexity" if predictor.is_language_model else "accuracy"


class Judge:
    """Holds this process's share of some batches, and what the original model made of them."""

    def __init__(self, original: Predictor, batches: list[Batch], ranks: Ranks, progress: Progress) -> None:
        self.ranks, self.progress = ranks, progress
        first = original(original.prepare(batches[0]))
        self.measure = _measure_of(original, first)
        self.batches = [original.prepare(batch) for batch in ranks.share(batches)]
        self.references = []
        sums = torch.zeros(6, dtype=torch.float64)
        for batch in progress.track(self.batches, "measuring: batch"):
            prediction = original(batch)
            rows, classes = prediction.rows, None
            if prediction.kind == "logits":
                rows, classes = rows.topk(min(_TOP_CLASSES, rows.shape[1]))
            grades, _ = self._grades(prediction, _Reference(rows, classes, rows))
            self.references.append(_Reference(rows, classes, grades))
            wide = rows.cpu().double()
            parts = (len(prediction.real), len(grades), grades.sum(), wide.numel(), wide.sum(), wide.square().sum())
            sums += torch.tensor([float(part) for part in parts], dtype=torch.float64)
        examples, self.count, total, size, first_moment, second_moment = ranks.total(sums).tolist()
        if not self.count:
            raise ValueError("there is nothing to measure quality on: give more examples, with labels or tokens")
        if not math.isfinite(total + second_moment):
            raise ValueError("the model's output is not finite: look for NaN in the batches, and try float32")
        self.examples = int(examples)
        self.variance = second_moment / size - (first_moment / size) ** 2
        self.mean = total / self.count
        self.before = self._quality(self.mean)

    def __call__(self, predictor: Predictor) -> Verdict:
        sums = torch.zeros(3, dtype=torch.float64)
        for batch, reference in zip(
            self.progress.track(self.batches, "measuring: batch"), self.references, strict=True
        ):
            grades, harms = self._grades(predictor(batch), reference)
            sums += torch.stack([grades.sum(), (grades - reference.grades).square().sum(), harms.sum()])
        mean, squared_change, harm = (self.ranks.total(sums) / self.count).tolist()
        error = math.sqrt(max(squared_change - (mean - self.mean) ** 2, 0) / self.count)
        likely = max(self._drop(mean + error), self._drop(mean - error))
        return Verdict(self._quality(mean), self._drop(mean), likely, harm)

    def _grades(self, prediction: Prediction, reference: _Reference) -> tuple[Tensor, Tensor]:
        """For each row that counts, the figure that quality averages; and for each row, its harm."""
        rows, labelled = prediction.rows, self.measure in ("perplexity", "accuracy")
        if labelled and prediction.targets is None:
            raise ValueError("some batches have labels and others have none: give them in all, or in none")
        if reference.classes is None:
            grades = harms = (rows - reference.rows).square().mean(-1)
            if prediction.kind == "embedding":
                grades = (rows * reference.rows).sum(-1)
        elif self.measure == "perplexity":
            grades = harms = prediction.label_losses()
        else:
            change = rows.gather(1, reference.classes) - reference.rows
            harms = (change - change.mean(-1, keepdim=True)).square().mean(-1)
            right = prediction.targets if labelled else reference.classes[:, 0]
            grades = rows.gather(1, right.clamp(min=0)[:, None])[:, 0] == rows.amax(-1)  # type: ignore[union-attr]
        if labelled:
            grades = grades[prediction.targets != IGNORED]
        return grades.cpu().double(), harms.cpu().double()

    def _quality(self, mean: float) -> float:
        if self.measure == "perplexity":
            return math.exp(min(mean, 700))
        return 100 * (1 - mean / max(self.variance, 1e-30) if self.measure == "variance explained" else mean)

    def _drop(self, mean: float) -> float:
        after = self._quality(mean)
        return 100 * (after / self.before - 1) if self.measure == "perplexity" else self.before - after
