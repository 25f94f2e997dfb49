"""The inputs that show each role, as token ids with the facts that detectors read."""

import random
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import accumulate, cycle, islice
from typing import TYPE_CHECKING

import torch
from torch import nn

from headwise.analysis.roles.syntax import Relations
from headwise.data.batches import encode, special_ends
from headwise.data.samples import PASSAGES
from headwise.data.treebank import Sentence

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

# "input_ids", perhaps "token_type_ids", and facts: an integer for each token.
Row = dict[str, list[int]]

_PERIODS = (23, 29, 34, 39, 44, 50)  # several, so that attending at a fixed offset is not mistaken for copying
_NEEDLES, _NEEDLE_TOKENS = 3, 12
_LEAD = 20  # tokens before them, as even a head with a short cache sees the first few
_LEAST_GAP, _GAP = 52, 256  # between them and their copies: at least more than a period
_WORD = re.compile(r"[^\s.,;:!?()\[\]\"“”«»。，、]+|\S")  # noqa: RUF001
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])")  # noqa: RUF001
_MOST_PARTS = 4
_WORDS_AT_ONCE = 256

# Words of four letters or more that carry no topic. Shorter words are never taken for content words.
_FUNCTION_WORDS = frozenset(
    "about above across after again against along also although among another around because been before being "  # noqa: SIM905
    "below beside between both cannot could does down during each either even ever every from have having here "
    "however into itself just last later less many might more most much must near neither never often once only "
    "other others over past same shall should since some soon still such than that their them themselves then "
    "there these they this those though through together toward under until upon very were what when whenever "
    "where whether which while whom whose will with within without would your".split()
)


class Prober:
    """Builds rows for one model. Without a tokenizer it can only make random tokens."""

    def __init__(self, tokenizer: "Tokenizer | None", embedding: nn.Embedding | None, max_length: int) -> None:
        self.tokenizer, self.embedding, self.max_length = tokenizer, embedding, max_length
        self.random = random.Random(0)
        self.special = set(tokenizer.all_special_ids) if tokenizer is not None else set()
        self.before, self.after = special_ends(tokenizer) if tokenizer is not None else ([], [])
        # Idle heads attend to the first token. GPT-2 adds no start token, so add one, or a word would get that weight.
        ids = [getattr(tokenizer, name, None) for name in ("bos_token_id", "eos_token_id")]
        self.start = [] if self.before or self.after else [token for token in ids if token is not None][:1]

    @property
    def knows_words(self) -> bool:
        return getattr(self.tokenizer, "is_fast", False)

    def repeats(self) -> Iterator[Row]:
        """Distinct random tokens, twice over."""
        vocabulary, before = self._vocabulary(), self.start + self.before
        longest = min(len(vocabulary), (self.max_length - len(before) - len(self.after)) // 2)
        for period in _PERIODS:
            period = period * min(longest, _PERIODS[-1]) // _PERIODS[-1]
            if period >= 2:
                left, right = [-1] * len(before), [-1] * len(self.after)
                yield {
                    "input_ids": before + self.random.sample(vocabulary, period) * 2 + self.after,
                    "item": left + list(range(period)) * 2 + right,
                    "copy": left + [0] * period + [1] * period + right,
                }

    def needles(self) -> Iterator[Row]:
        """Runs of random tokens that come again after much other text, in the opposite order, if they fit."""
        vocabulary, before, chance = self._vocabulary(), self.start + self.before, random.Random(1)
        room = self.max_length - len(before) - len(self.after) - _LEAD
        size = min(_NEEDLE_TOKENS, len(vocabulary) // (2 * _NEEDLES), (room - _LEAST_GAP) // (2 * _NEEDLES))
        if size < 4:
            return
        drawn = chance.sample(vocabulary, _NEEDLES * size)
        prose = self.tokenizer(" ".join(PASSAGES), verbose=False)["input_ids"] if self.tokenizer is not None else []
        others = set(vocabulary).difference(drawn)
        prose = [token for token in prose if token in others] or chance.choices(sorted(others), k=_LEAD + _GAP)
        filler = list(islice(cycle(prose), _LEAD + min(_GAP, room - 2 * len(drawn))))
        # Numbers are skipped between the runs, since nothing follows from a run's last token.
        runs = [[(drawn[run * size + at], run * (size + 1) + at) for at in range(size)] for run in range(_NEEDLES)]
        first, second = (
            [(token, item, copy) for run in order for token, item in run]
            for copy, order in enumerate((runs, runs[::-1]))
        )
        lead, gap, end = (
            [(token, -1, -1) for token in part] for part in (before + filler[:_LEAD], filler[_LEAD:], self.after)
        )
        columns = map(list, zip(*lead, *first, *gap, *second, *end, strict=True))
        yield dict(zip(("input_ids", "item", "copy"), columns, strict=True))

    def text(self, text: str, pair: str | None = None) -> tuple[Row, bool]:
        """The row, and whether it was truncated."""
        row, ends, truncated = self._encode(text, pair)
        row["delimiter"] = [
            int(place > 0 and self._is_delimiter(token)) for place, token in enumerate(row["input_ids"])
        ]
        row["content"] = _content_words(text if pair is None else f"{text} {pair}", ends)
        row["nearest"], row["second_nearest"] = self._nearest_words(row)
        return row, truncated

    def mixture(self, passages: Sequence[str]) -> Row:
        """The sentences of several passages, shuffled together."""
        parts = [(number, part) for number, passage in enumerate(passages) for part in _parts(passage)]
        self.random.shuffle(parts)
        texts = [part for _, part in parts]
        row, ends, _ = self._encode(" ".join(texts))
        row["content"] = _content_words(" ".join(texts), ends)
        row["part"] = _owners(texts, ends)
        row["passage"] = _per_token([number for number, _ in parts], row["part"])
        return row

    def sentence(self, sentence: Sentence, relations: Relations) -> Row | None:
        """None if the sentence is too long: cutting it would cut its dependencies."""
        forms = [word.form for word in sentence]
        row, ends, truncated = self._encode(" ".join(forms))
        if truncated or max(ends, default=-1) < 0:
            return None
        row["word"] = _owners(forms, ends)
        row["governor"] = _per_token([word.governor for word in sentence], row["word"])
        row["relation"] = _per_token(relations.add(sentence), row["word"])
        return row

    def _vocabulary(self) -> list[int]:
        sizes = [] if self.tokenizer is None else [len(self.tokenizer)]
        sizes += [] if self.embedding is None else [self.embedding.num_embeddings]
        return [token for token in range(min(sizes)) if token not in self.special]

    def _encode(self, text: str, pair: str | None = None) -> tuple[Row, list[int], bool]:
        """Also gives where each token ends in the text (a pair follows after one space), or -1."""
        assert self.tokenizer is not None
        options = {"return_offsets_mapping": True} if self.knows_words else {}
        encoding, truncated = encode(self.tokenizer, self.max_length - len(self.start), text, pair, **options)
        row = {"input_ids": self.start + encoding["input_ids"]}
        if pair is not None and "token_type_ids" in encoding:
            row["token_type_ids"] = [0] * len(self.start) + encoding["token_type_ids"]
        if not self.knows_words:
            return row, [-1] * len(row["input_ids"]), truncated
        spans = zip(encoding.sequence_ids(), encoding["offset_mapping"], strict=True)
        ends = [-1 if part is None else max(start, end - 1) + part * (len(text) + 1) for part, (start, end) in spans]
        return row, [-1] * len(self.start) + ends, truncated

    def _is_delimiter(self, token: int) -> bool:
        assert self.tokenizer is not None
        if token in self.special:
            return token != self.tokenizer.unk_token_id or token == self.tokenizer.eos_token_id
        piece = str(self.tokenizer.decode([token])).strip(" ")
        return piece != "" and all(letter == "\n" or unicodedata.category(letter)[0] == "P" for letter in piece)

    def _nearest_words(self, row: Row) -> tuple[list[int], list[int]]:
        """For each token of a content word, the two other content words whose embeddings are most like its own."""
        count = max(row["content"], default=-1) + 1
        if self.embedding is None or count < 5:
            return [-1] * len(row["content"]), [-1] * len(row["content"])
        weight, content = self.embedding.weight, torch.tensor(row["content"])
        # Called and not indexed, since an offloaded weight is there only during a call.
        ids = torch.tensor(row["input_ids"], device="cpu" if weight.is_meta else weight.device)
        pieces = self.embedding(ids).float().cpu()
        owners, pieces = content[content >= 0], pieces[content >= 0]
        words = pieces.new_zeros(count, pieces.shape[1]).index_add_(0, owners, pieces) / owners.bincount()[:, None]
        # Embeddings share a large common part, which would make a few words near to all.
        words = nn.functional.normalize(words - words.mean(0), dim=1)
        nearest = []
        for start in range(0, count, _WORDS_AT_ONCE):
            likeness = words[start : start + _WORDS_AT_ONCE] @ words.T
            likeness.diagonal(start).fill_(-torch.inf)
            nearest += likeness.topk(2).indices.tolist()
        first, second = zip(*nearest, strict=True)
        return _per_token(first, row["content"]), _per_token(second, row["content"])


def _content_words(text: str, ends: list[int]) -> list[int]:
    """A number for each token of a content word, the same wherever that word recurs; -1 for other tokens."""
    last = max(ends, default=-1)
    spellings: dict[int, str] = {}
    for word in _WORD.finditer(text):
        if word.start() > last:
            break
        spelling = word[0].casefold()
        if len(spelling.encode()) >= 4 and spelling[0].isalpha() and spelling not in _FUNCTION_WORDS:
            spellings.update(dict.fromkeys(range(word.start(), min(word.end(), last + 1)), spelling))
    numbers: dict[str, int] = {}
    return [numbers.setdefault(spellings[end], len(numbers)) if end in spellings else -1 for end in ends]


def _parts(passage: str) -> list[str]:
    """Its first few sentences, or the halves of a lone one."""
    sentences = [part for part in _SENTENCE_END.split(passage, _MOST_PARTS)[:_MOST_PARTS] if part]
    if len(sentences) > 1:
        return sentences
    words = passage.split()
    return [" ".join(half) for half in (words[: len(words) // 2], words[len(words) // 2 :]) if half]


def _owners(texts: Sequence[str], ends: list[int]) -> list[int]:
    """Which of the texts, joined by spaces, each token is from. A space belongs to the text after it."""
    limits = torch.tensor(list(accumulate(len(text) + 1 for text in texts))) - 1
    places = torch.tensor(ends, dtype=torch.int64)
    owners = torch.bucketize(places, limits, right=True).clamp(max=len(texts) - 1)
    return torch.where(places < 0, -1, owners).tolist()


def _per_token(values: Sequence[int], owners: list[int]) -> list[int]:
    return [values[owner] if owner >= 0 else -1 for owner in owners]
