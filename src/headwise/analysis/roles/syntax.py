"""Syntactic roles, by the method of Clark et al. 2019: is a word's most-attended other word its governor?"""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor

from headwise.analysis.roles.detectors import Facts
from headwise.analysis.roles.tallies import STANDARD_ERRORS, Finding, uniform, weights_of
from headwise.data.treebank import Sentence
from headwise.nn.observers import Pass

_MARGIN = 0.1
_TIE = 1e-5


class Relations:
    """The relations seen so far, each with how often its governor stands at each offset."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self.offsets: dict[str, Counter[int]] = {}
        self.squares: Counter[str] = Counter()  # each relation's count in a sentence, squared and summed

    def add(self, sentence: Sentence) -> list[int]:
        """Count a sentence, and give each word's relation as a number, or -1."""
        for place, word in enumerate(sentence):
            if word.governor >= 0:
                self.numbers.setdefault(word.relation, len(self.numbers))
                self.offsets.setdefault(word.relation, Counter())[word.governor - place] += 1
        for relation, count in Counter(word.relation for word in sentence if word.governor >= 0).items():
            self.squares[relation] += count**2
        return [self.numbers[word.relation] if word.governor >= 0 else -1 for word in sentence]

    def summary(self) -> dict[str, dict[str, float]]:
        """The commonest relation comes first."""
        summary = {}
        for name, offsets in sorted(self.offsets.items(), key=lambda item: (-item[1].total(), item[0])):
            offset, hits = offsets.most_common(1)[0]
            summary[name] = {"count": offsets.total(), "offset": offset, "baseline": hits / offsets.total()}
        return summary


class SyntaxTally:
    def __init__(self, relations: Relations) -> None:
        self.relations = relations
        self.hits: dict[int, Tensor] = {}  # by relation: [real or uniform attention, direction, H]

    def add(self, seen: Pass, facts: Facts) -> None:
        word = facts["word"]
        is_first_piece = word != word.roll(1, -1)
        sample, token = (is_first_piece & (facts["relation"] >= 0) & (facts["governor"] >= 0)).nonzero().T
        dependent, governor, relation = (facts[name][sample, token] for name in ("word", "governor", "relation"))
        words = int(max(word.max(), facts["governor"].max())) + 1
        pieces = (word[..., None] == torch.arange(words, device=word.device))[:, None]
        choices = torch.stack([_most_attended(weights_of(part), pieces) for part in (seen, uniform(seen))], -2)
        choices = choices.permute(0, 2, 4, 3, 1)  # [B, from, to, real or uniform attention, H]
        hits = torch.stack([choices[sample, dependent, governor], choices[sample, governor, dependent]], -2)
        hits, relation = hits.cpu().double(), relation.cpu()
        for number in relation.unique().tolist():
            self.hits[number] = self.hits.get(number, 0) + hits[relation == number].sum(0)

    def findings(self) -> Iterator[Finding]:
        for name, facts in self.relations.summary().items():
            if (hits := self.hits.get(self.relations.numbers[name])) is None:
                continue
            # The largest that the error can be, if all of a sentence's words are right or wrong together.
            noise = STANDARD_ERRORS * 0.5 * self.relations.squares[name] ** 0.5 / facts["count"]
            for direction, score, even in zip(("dep", "gov"), *hits / facts["count"], strict=True):
                baseline = torch.full_like(score, facts["baseline"])
                # Uniform attention picks the word with the most pieces, which in some relations beats any offset.
                chance = torch.maximum(baseline, even)
                clear = score - chance > max(_MARGIN, noise)
                yield Finding(f"{direction}:{name}", score, baseline, clear * (score - chance))


def _most_attended(weights: Tensor, pieces: Tensor) -> Tensor:
    """[B, H, words, words]: 1 at each word's most-attended other word, shared equally in a tie."""
    if weights.isnan().any():
        return weights.new_full((*weights.shape[:2], pieces.shape[-1], pieces.shape[-1]), torch.nan)
    pieces = pieces.to(weights.dtype)
    between = (pieces / pieces.sum(-2, keepdim=True).clamp(min=1)).mT @ weights @ pieces
    between.diagonal(dim1=-2, dim2=-1).zero_()
    best = (between > between.amax(-1, keepdim=True) * (1 - _TIE)).to(weights.dtype)
    return best / best.sum(-1, keepdim=True).clamp(min=1)
