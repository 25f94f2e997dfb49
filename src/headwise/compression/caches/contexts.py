"""Long texts in which facts are stated early, and asked for at the end."""

import random
from collections.abc import Sequence
from itertools import accumulate, pairwise, takewhile
from operator import eq
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

FIRST = 16  # tokens that a short head keeps. Heads rest their attention on the first few
_FACTS = 8  # in a context
_RUN = 4  # random tokens in a cue, and in its answer
LEAST_ROOM = 4 * _RUN  # for one such fact and its question

# The ranking never sees the judge's wording.
_JUDGED = "The code of the {} is", ("harbour", "tower", "garden", "cellar", "library", "bridge", "station", "market")
_RANKED = (
    ("The telephone number of {} is", ("Anna", "Boris", "Clara", "David", "Elena", "Frank", "Grace", "Henry")),
    ("Each {} box weighs", ("red", "green", "blue", "yellow", "black", "white", "orange", "purple")),
)


class Fact(NamedTuple):
    tokens: list[int]
    answer: range  # among them


class Question(NamedTuple):
    answer: range  # among the context's tokens
    distance: int  # back to where the fact was stated


class Context(NamedTuple):
    tokens: list[int]
    prose: list[int]  # the places of the running text, but for the first, which nothing predicts
    questions: list[Question]


class Planter:
    """Makes contexts whose facts no short head can see. With no tokenizer, a fact is a run of random tokens."""

    def __init__(self, tokenizer: "Tokenizer | None", vocabulary: int, start: list[int], window: int) -> None:
        self._tokenizer, self._start, self._window = tokenizer, start, window
        # Vocabularies start with special tokens and bytes, and end with tokens that training hardly saw.
        self._common = range(min(vocabulary // 50, 1000), min(vocabulary, 20_000))
        self.judges_words = True  # until a context gets random tokens in their place

    def for_ranking(self, prose: list[int], length: int) -> list[Context]:
        """Half of the facts are in words, which share a wording and so must be told apart. The others are runs."""
        chance, contexts = random.Random(0), []
        for number, start in enumerate(range(0, len(prose), length)):
            worded = self._fitting(self._worded(*_RANKED[number % len(_RANKED)], chance)[: _FACTS // 2], length)
            facts = self._fitting([*worded, *self._runs(chance)][:_FACTS], length)
            contexts.append(self._planted(prose[start : start + length], facts, chance))
        return contexts

    def for_judging(self, prose: list[int], length: int) -> list[Context]:
        chance, contexts = random.Random(1), []
        for start in range(0, len(prose), length):
            worded = self._fitting(self._worded(*_JUDGED, chance), length)
            self.judges_words &= bool(worded)
            facts = worded or self._fitting(self._runs(chance), length)
            contexts.append(self._planted(prose[start : start + length], facts, chance))
        return contexts

    def _worded(self, wording: str, subjects: Sequence[str], chance: random.Random) -> list[Fact]:
        """None where the tokenizer cannot spell them."""
        if self._tokenizer is None:
            return []
        facts = []
        for subject in chance.sample(subjects, _FACTS):
            texts = accumulate(["\n" + wording.format(subject), f" {chance.randrange(10_000, 100_000)}", ".\n"])
            cue, answered, whole = self._tokenizer(list(texts), add_special_tokens=False)["input_ids"]
            facts.append(Fact(whole, range(_shared(cue, whole), _shared(answered, whole))))
        is_spelt = all(
            fact.answer and self._tokenizer.unk_token_id not in fact.tokens[fact.answer.start : fact.answer.stop]
            for fact in facts
        )
        return facts if is_spelt else []

    def _runs(self, chance: random.Random) -> list[Fact]:
        return [Fact(chance.choices(self._common, k=2 * _RUN), range(_RUN, 2 * _RUN)) for _ in range(_FACTS)]

    def _fitting(self, facts: list[Fact], length: int) -> list[Fact]:
        sizes = accumulate(2 * len(fact.tokens) for fact in facts)
        return facts[: len(list(takewhile(lambda size: size <= length - FIRST - self._window, sizes)))]

    def _planted(self, prose: list[int], facts: list[Fact], chance: random.Random) -> Context:
        """As long as `prose`. The facts are spread between its first tokens and the window before the questions."""
        prose = prose[: len(prose) - len(self._start) - 2 * sum(len(fact.tokens) for fact in facts)]
        low, high = FIRST - len(self._start), len(prose) - self._window
        cuts = [low + int((high - low) * (number + chance.random()) / len(facts)) for number in range(len(facts))]
        facts = chance.sample(facts, len(facts))
        tokens, stated = list(self._start), []
        places: list[int] = []
        for (start, stop), fact in zip(pairwise([0, *cuts, len(prose)]), [*facts, Fact([], range(0))], strict=True):
            places += range(max(1, len(tokens)), len(tokens) + stop - start)
            tokens += prose[start:stop]
            stated.append(len(tokens))
            tokens += fact.tokens
        questions = []
        for number in chance.sample(range(len(facts)), len(facts)):
            fact, at = facts[number], len(tokens)
            questions.append(Question(range(at + fact.answer.start, at + fact.answer.stop), at - stated[number]))
            tokens += fact.tokens
        return Context(tokens, places, questions)


def _shared(start: list[int], whole: list[int]) -> int:
    """How many tokens they begin with alike. A tokenizer may join a text's last token with what follows."""
    return len(list(takewhile(bool, map(eq, start, whole))))
