"""Guess a text's next tokens from where its last ones stood before."""

import math
from collections.abc import Iterator, Sequence
from itertools import count

MOST_ROWS = 16  # in a pass with a draft. More would seldom be right
_LEAST_CHANCE = 0.18  # at which one more row is worth its cost, which is about a ninth of a pass
MOST_TEXTS = int(1 / _LEAST_CHANCE)  # with more, not even a sure guess is worth its rows

_RUNS = (4, 2, 1)  # the lengths of the runs of tokens that are indexed, longest first

# A match's grade by its length, and how often each grade's next token came true in a chat model's answers.
_GRADES = (0, 0, 1, 2, 3, 3, 3, 3, 4, 4, 4, 4, 4, 4, 4, 4, 5)
_USUAL_HIT_RATES = (0.25, 0.45, 0.6, 0.7, 0.85, 0.93)
_LONGEST_MATCH = len(_GRADES) - 1
_LEARNING_RATE = 0.1

# A quotation that breaks off often goes on a few tokens later.
_SHORTEST_QUOTATION = 4
_LONGEST_GAP = 16


class Drafter:
    """Follows one text. It scores every guess that it could have made, so backing off from bad ones costs no pass."""

    def __init__(self, text: Sequence[int]) -> None:
        self._text = list(text[:-1])
        self._places: dict[tuple[int, ...], int] = {}  # what follows each run's latest occurrence
        for size in _RUNS:
            runs = zip(*(self._text[start:] for start in range(size)), strict=False)
            self._places.update(zip(runs, count(size)))
        self._hit_rates = list(_USUAL_HIT_RATES)
        self._place = self._matched = 0  # the text's last `_matched` tokens also stand just before `_place`
        self._broken_at = 0
        self.add(text[-1])

    def add(self, token: int) -> None:
        if self._matched:
            self._score(self._text[self._place] == token)
        self._text.append(token)
        self._find_longer_match()
        if self._matched < 2 and self._broken_at:
            nearby = self._text[self._broken_at : min(self._broken_at + _LONGEST_GAP, len(self._text) - 1)]
            if token in nearby:
                self._place, self._matched = self._broken_at + nearby.index(token) + 1, 2

    def guesses(self) -> Iterator[tuple[int, float]]:
        """Each next token, and its chance if those before it are right. A text that loops is guessed to go on so."""
        if self._matched:
            period = len(self._text) - self._place
            for ahead in count():
                grade = _GRADES[min(self._matched + ahead, _LONGEST_MATCH)]
                yield self._text[self._place + ahead % period], self._hit_rates[grade]

    def _score(self, is_hit: bool) -> None:
        grade = _GRADES[self._matched]
        self._hit_rates[grade] += _LEARNING_RATE * (is_hit - self._hit_rates[grade])
        if is_hit:
            self._place, self._matched = self._place + 1, min(self._matched + 1, _LONGEST_MATCH)
        else:
            if self._matched >= _SHORTEST_QUOTATION:
                self._broken_at = self._place
            self._matched = 0

    def _find_longer_match(self) -> None:
        text, end = self._text, len(self._text)
        for size in _RUNS:
            if size <= end:
                run = tuple(text[-size:])
                place, self._places[run] = self._places.get(run), end
                if place is not None and size > self._matched:
                    matched, most = size, min(place, _LONGEST_MATCH)
                    while matched < most and text[place - matched - 1] == text[end - matched - 1]:
                        matched += 1
                    self._place, self._matched = place, matched


def draft(drafters: Sequence[Drafter], most: float) -> list[tuple[int, ...]]:
    """For each of up to `most` next slots, a token for each text. A slot helps only if all of its tokens are right."""
    slots: list[tuple[int, ...]] = []
    most, chance = min(most, MOST_ROWS // len(drafters) - 1), 1.0
    for guesses in zip(*(drafter.guesses() for drafter in drafters), strict=False):
        tokens, chances = zip(*guesses, strict=True)
        chance *= math.prod(chances)
        if len(slots) >= most or chance < _LEAST_CHANCE * len(drafters):
            break
        slots.append(tokens)
    return slots
