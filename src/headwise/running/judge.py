"""How good a changed model is, beside the original on the same examples."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import compress
from numbers import Real
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from headwise.data.batching import Batch
from headwise.models.adapters.writing import encoded
from headwise.running import formulas
from headwise.running.answers import Answer, Reference, answers_of, mean_harm
from headwise.running.figures import Figure
from headwise.running.inputs import identities
from headwise.running.labels import label_mismatch
from headwise.running.measures import Measure, Measures, Row
from headwise.running.metrics import ERROR_RATES, Metric, check_metric, measure_named
from headwise.running.predictions import Kind, Predictor
from headwise.running.ranks import Ranks
from headwise.running.retrieval import grouped
from headwise.running.texts import CHRF, WER, Texts, text_measure, with_references
from headwise.support.progress import Progress

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

_NOTHING = "there is nothing to measure {} on: give more examples, with labels or tokens"


class Verdict(NamedTuple):
    quality: float
    drop: float  # in points, in percent of perplexity, or in a function's own units
    likely_drop: float  # with one standard error added
    harm: float  # smooth, and lower is better: it tells apart models whose accuracy is the same
    figures: tuple[Figure, ...]  # the measure above, and then the task's usual ones
    tallies: list[Tensor]  # for each named measure, a row an example


class Judge:
    """Holds this process's share of some batches, and what the original model made of them.

    With no `metric`, it takes the task's usual measure. That is against the labels, or where there are none against the
    original's own answers. It judges the text that a model writes only with a `tokenizer`. Call it under `measuring`.
    """

    def __init__(
        self,
        original: Predictor,
        batches: list[Batch],
        ranks: Ranks,
        progress: Progress,
        metric: Metric | None = None,
        tokenizer: "Tokenizer | None" = None,
    ) -> None:
        check_metric(metric)
        self.ranks, self.progress = ranks, progress
        self._given = list(ranks.share(batches))
        named = measure_named(metric) if isinstance(metric, str) else None
        of_text = text_measure(original, tokenizer, batches[0]) if batches else None
        if not (original.gives_text and (of_text or named in (WER, CHRF))):
            tokenizer = None
        if tokenizer is not None:
            self._given = [with_references(original, tokenizer, batch) for batch in self._given]
        self._generates = tokenizer is not None and original.writes
        self.batches = [original.prepare(batch) for batch in self._given]
        self._identities: list[bytes] = []
        self._references: list[Reference] = []
        self._kind: Kind = "values"
        originals = self._answers(original)
        if not originals:
            raise ValueError(_NOTHING.format("quality"))
        if not math.isfinite(sum(answer.harms.sum() for answer in originals)):
            raise ValueError("the model's output is not finite: look for NaN in the batches, and try float32")
        kind = ranks.agree(self._kind)

        def measures_on(answers: list[Answer]) -> Measures:
            texts = None if tokenizer is None else Texts(original, tokenizer, answers)
            return Measures(original, kind, answers, texts, of_text)

        measures = measures_on(originals)
        self.label_mismatch = label_mismatch(measures)
        self._copies, distinct = _repeats(originals, ranks.gathered(self._identities))
        once = measures_on(distinct)
        self._function = None if metric is None or isinstance(metric, str) else metric
        asked = named or measures.usual()[0]
        wanted = {measures[name].name: name for name in ([] if self._function else [asked]) + measures.usual()}
        # Copies of an example err together, which multiplies the variance by Kish's design effect.
        effect = sum(count**2 for count in self._copies.values()) / max(self._copies.total(), 1)
        scales = [
            _Scale(measures[name], measures[name].tallies(originals), len(once[name].tallies(distinct)), effect)
            for name in wanted.values()
        ]
        self._scales = [scale for scale in scales if scale.examples]
        self.needs_labels = self._function is None and scales[0].measure.has_labels
        if self._function is not None:
            name = getattr(metric, "__name__", type(metric).__name__)
            self.measure = name if name.isidentifier() and name not in wanted else "metric"
            self.before, self.examples = self._called(self._function, original.model), len(distinct)
            if not math.isfinite(self.before):
                raise ValueError(f"metric must give a finite number for the original model; got {self.before}")
        elif scales[0].examples:
            self.measure, self.before, self.examples = scales[0].measure.name, scales[0].before, scales[0].examples
        else:
            raise ValueError(_NOTHING.format(scales[0].measure.name))

    def __call__(self, predictor: Predictor) -> Verdict:
        answers = self._answers(predictor)
        tallies = [scale.measure.tallies(answers) for scale in self._scales]
        found = [scale.compare(rows) for scale, rows in zip(self._scales, tallies, strict=True)]
        if self._function is not None:
            after = self._called(self._function, predictor.model)
            found.insert(0, (Figure(self.measure, self.before, after, self.before - after), self.before - after))
        (first, likely), harm = found[0], mean_harm(answers, by_loss=predictor.is_language_model)
        figures = tuple(figure for figure, _ in found)
        return Verdict(first.after, first.drop, likely, harm, figures, tallies)

    def overlap(self, others: set[bytes]) -> float:
        """The share of these examples whose `identities` are among the `others`."""
        repeated = sum(count for example, count in self._copies.items() if others.issuperset(example))
        return repeated / max(self._copies.total(), 1)

    def _answers(self, predictor: Predictor) -> list[Answer]:
        """The answers of every process. The first model to be asked is the original."""
        answers = []
        for place, batch in enumerate(self.progress.track(self.batches, "measuring: batch")):
            batch = batch | encoded(predictor.model, batch) if self._generates else batch
            prediction, written = predictor(batch), predictor.served_text(batch) if self._generates else ()
            if place == len(self._references):
                self._references.append(Reference.of(prediction))
                self._kind = prediction.kind
                found = identities(self._given[place], len(prediction.real), batch_first=predictor.batch_first)
                self._identities += compress(found, prediction.real.any(1).tolist())
            finds_spans = predictor.task == "question-answering"
            answers += answers_of(prediction, batch, self._references[place], finds_spans=finds_spans, written=written)
        return self.ranks.gathered(answers)

    def _called(self, function: Callable[[nn.Module], float], model: nn.Module) -> float:
        value: object = function(model)
        value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
        if not isinstance(value, Real):
            raise TypeError(f"metric(model) must return one number, higher being better; got {value!r:.60}")
        return self.ranks.agree(float(value))


def paired_figure(name: str, formula: formulas.Formula, before: Sequence[Row], after: Sequence[Row]) -> Figure:
    """From rows (sum or part, count) that the caller has tallied against labels, one for each independent example."""
    first, second = (torch.tensor(rows, dtype=torch.float64, device="cpu") for rows in (before, after))
    counted = None if formula is formulas.mean else lambda rows: rows[:, 1].sum().item()
    return _Scale(Measure(name, lambda _: iter(()), formula, True, counted), first, len(first), 1.0).compare(second)[0]


def _repeats(answers: list[Answer], digests: list[bytes]) -> tuple[Counter[frozenset[bytes]], list[Answer]]:
    """How often each example comes, and the answers to the first copy of each. Rows that share a group are one."""
    copies: Counter[frozenset[bytes]] = Counter()
    first = []
    for places in grouped(answers):
        # Passages are what is searched, and are not examples.
        if example := frozenset(digests[place] for place in places if answers[place].source.role != "passage"):
            copies[example] += 1
        if copies[example] <= 1:
            first += places
    return copies, [answers[place] for place in sorted(first)]


class _Scale:
    """One measure, and the original's score on it. `examples` counts the distinct ones."""

    def __init__(self, measure: Measure, tallies: Tensor, examples: int, design_effect: float) -> None:
        self.measure, self.is_loss = measure, measure.name == "perplexity"
        self.examples = examples
        self.design_effect = design_effect if examples < len(tallies) else 1.0
        if self.examples:
            self.value, self.influences = formulas.with_influences(measure.formula, tallies)
            self.before = self._shown(self.value)
            self.step = 100 / (measure.predictions(tallies) / self.design_effect + 2) if measure.predictions else 0.0

    def compare(self, tallies: Tensor) -> tuple[Figure, float]:
        """The figure, and its drop with one standard error added."""
        value, influences = formulas.with_influences(self.measure.formula, tallies)
        error = formulas.standard_error(influences - self.influences) * math.sqrt(self.design_effect)
        interval = None
        if self.examples > 1:
            margin = formulas.margin(error, self.examples, self.step)
            low, high = self._drop(value, -margin), self._drop(value, margin)
            # Against the original's own answers, no model can gain.
            interval = (low if self.measure.has_labels else max(low, min(0.0, self._drop(value))), high)
            if self.measure.formula in (formulas.share, formulas.mean_share, formulas.character_f) and self.step:
                interval = (max(interval[0], -100.0), min(high, 100.0))
        figure = Figure(
            self.measure.name,
            self.before,
            self._shown(value),
            self._drop(value),
            interval,
            self.examples,
            "labels" if self.measure.has_labels else "original",
        )
        return figure, self._drop(value, error)

    def _shown(self, value: float) -> float:
        return math.exp(min(value, 700)) if self.is_loss else value

    def _drop(self, value: float, worse: float = 0.0) -> float:
        if self.is_loss:
            return 100 * (self._shown(value - self.value + worse) - 1)
        return (value - self.value if self.measure.name in ERROR_RATES else self.value - value) + worse
