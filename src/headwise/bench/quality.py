"""How far a model's answers lie from its stock self's, with an interval over the texts."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from headwise.checkpoints.pipeline_files import pooling_of
from headwise.data.batching import Batch
from headwise.running import formulas
from headwise.running.figures import Figure
from headwise.running.inputs import identities
from headwise.running.judge import Judge
from headwise.running.predictions import Predictor
from headwise.running.ranks import Ranks
from headwise.running.runner import measuring
from headwise.running.texts import text_measure
from headwise.support.progress import Progress

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers import PreTrainedTokenizerBase as Tokenizer


class Estimate(NamedTuple):
    measure: str
    mean: float
    interval: tuple[float, float] | None  # 95%, over the texts. One text gives none.
    least: float | None  # of the cosines
    examples: int


class Quality:
    """Judges the very model that is timed, where a predictor of its own would run a copy."""

    def __init__(
        self, stock: "PreTrainedModel", batches: Iterable[Batch], tokenizer: "Tokenizer | None" = None
    ) -> None:
        self._model, self.tokenizer, self._given = stock, tokenizer, list(batches)
        predictor = Predictor(stock, pooling_of(stock))
        with measuring():
            self.batches = [predictor.prepare(batch) for batch in self._given]
        self.calls = [predictor.bound(stock, batch).keywords for batch in self.batches]

    @cached_property
    def stock(self) -> Predictor:
        """Made after the timing. Its copy views the weights, which an accelerated model then reads at each call."""
        return Predictor(self._model, pooling_of(self._model))

    def agreement(self, ours: nn.Module) -> Estimate | None:
        """None for a model that neither chooses nor embeds."""
        with measuring():
            if (kind := self.stock(self.batches[0]).kind) == "values":
                return None
            metric = "cosine" if kind == "embedding" else "agreement"
            judge = Judge(self.stock, self.batches, Ranks(None, self.stock.device), Progress(False), metric)
            verdict = judge(self._reader(ours))
        figure, cosines = verdict.figures[0], verdict.tallies[0][:, 0]
        return Estimate(
            measure=figure.measure if kind == "embedding" else "same prediction",
            mean=figure.after / 100,
            interval=figure.interval and (1 - figure.interval[1] / 100, 1 - figure.interval[0] / 100),
            least=cosines.min().item() if kind == "embedding" else None,
            examples=figure.examples or 0,
        )

    def divergence(self, ours: nn.Module) -> Estimate:
        """Of a language model's next token, from the stock model's, with both reading the same text."""
        reader = self._reader(ours)
        # Copies of a text share one row of (sum, tokens), so they weigh each time but do not narrow the interval.
        tallies: dict[bytes, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
        with measuring():
            for batch in self.batches:
                expected = self.stock(batch)
                texts = reader(batch).divergence(expected).cpu().split(expected.real.sum(1).tolist())
                for identity, text in zip(identities(batch, len(texts), batch_first=True), texts, strict=True):
                    tallies[identity] += torch.tensor([text.sum(), len(text)])
        mean, influences = formulas.with_influences(formulas.mean, torch.stack(list(tallies.values())))
        mean, interval = max(mean, 0.0), None  # rounding can leave it just under zero
        if len(tallies) > 1:
            margin = formulas.margin(formulas.standard_error(influences), len(tallies), step=0.0)
            interval = (max(mean - margin, 0.0), mean + margin)
        return Estimate("KL divergence for each token", mean, interval, None, len(tallies))

    def of_text(self, ours: nn.Module) -> Figure | None:
        """The word error rate or chrF of both sides, where that is the task's measure."""
        if text_measure(self.stock, self.tokenizer, self._given[0]) is None:
            return None
        with measuring():
            judge = Judge(
                self.stock, self._given, Ranks(None, self.stock.device), Progress(False), None, self.tokenizer
            )
            return judge(self._reader(ours)).figures[0]

    def _reader(self, ours: nn.Module) -> Predictor:
        reader = copy.copy(self.stock)
        reader.model = ours
        return reader
