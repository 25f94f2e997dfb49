"""Examples as a model's keyword arguments."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, cast

from torch import nn

from headwise.data.batching import IGNORED, Batch, Piece, Source, batched, piece_of
from headwise.data.chats import rendered
from headwise.data.examples import Example, Examples, Value, joined, spread
from headwise.data.labels import LabelIds
from headwise.models.adapters.sentence import Role, is_pipeline, pipeline_row
from headwise.models.adapters.tokens import token_embedding

if TYPE_CHECKING:
    from transformers import BatchEncoding
    from transformers import PreTrainedTokenizerBase as Tokenizer

Processor = Callable[..., Mapping[str, Any]]  # a tokenizer, an image processor, a feature extractor or a bundle of them
Row = Mapping[str, Any]  # one example's ids, and what goes with them
LabelKind = Literal["class", "token", "target"]

_SURROGATE = re.compile("[\ud800-\udfff]")
LONGEST_TOKEN = 64  # characters; what lies beyond max_length of these is cut before it is tokenised


@dataclass
class Batches:
    """Dictionaries of tensors, padded on the right. For some tasks they also hold SOURCES."""

    batches: list[Batch]
    examples: int
    notes: list[str]  # for the user: what was cut or left out

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.batches)

    def __len__(self) -> int:
        return len(self.batches)


def tokenizer_in(processor: object) -> "Tokenizer | None":
    found = getattr(processor, "tokenizer", processor)
    return cast("Tokenizer", found) if hasattr(found, "convert_ids_to_tokens") else None


def check_tokenizer(model: nn.Module, processor: Processor | None) -> "Tokenizer":
    """Raise unless there is a tokenizer, and the model has an embedding for each of its tokens."""
    if processor is None:
        raise ValueError(
            "texts need a tokenizer, and none was saved with this model: save it in the model's folder, or in Python "
            "pass tokenizer="
        )
    if (tokenizer := tokenizer_in(processor)) is None:
        raise TypeError(f"tokenizer must be a transformers tokenizer, as AutoTokenizer gives; got {processor!r:.60}")
    embedding = token_embedding(model)
    if embedding is not None and tokenizer.vocab_size > embedding.num_embeddings:
        raise ValueError(
            f"the tokenizer has {tokenizer.vocab_size:,} tokens and the model {embedding.num_embeddings:,}: "
            "give the model's own tokenizer"
        )
    return tokenizer


class Batcher:
    """Gathers a file's rows, tokenised as a pipeline would if the model is one, and counts what was cut."""

    def __init__(
        self, examples: Examples, tokenizer: "Tokenizer", max_length: int, size: int, model: nn.Module | None = None
    ) -> None:
        if max_length <= tokenizer.num_special_tokens_to_add(examples.columns.pair is not None):
            raise ValueError(f"a length of {max_length} tokens leaves no room for text: raise it")
        self.examples, self.tokenizer, self.max_length, self.size = examples, tokenizer, max_length, size
        self.model = model
        self.prefix = ""  # goes before each example's text
        self.pieces: list[Piece] = []
        self.truncated = self.empty = 0

    def encode(self, text: Value, pair: str | None = None, role: Role | None = None, **options: Any) -> Row:
        if not is_pipeline(self.model):
            encoding, cut = encode(self.tokenizer, self.max_length, text, pair, **options)
            self.truncated += cut
            return encoding
        most = self.max_length * LONGEST_TOKEN
        row = pipeline_row(self.model, joined(text)[:most], pair and pair[:most], role, self.max_length) or {}
        self.truncated += len(row["input_ids"]) >= self.max_length
        return row

    def encode_example(self, example: Example) -> Row:
        """A chat goes through the tokenizer's template, if it has one."""
        with self.examples.blaming(example.line):
            chat = None if is_pipeline(self.model) else rendered(example.turns, self.tokenizer)
            if chat is None:
                return self.encode(self.prefix + joined(example.text) if self.prefix else example.text, example.pair)
            return self.encode(chat, add_special_tokens=False)

    def add(self, text: Value, source: Source) -> None:
        role = source.role if source.role in ("query", "passage") else None
        self.add_row(self.encode(text, role=role), source)

    def add_row(self, row: Row, source: Source | None = None) -> None:
        if row["input_ids"]:
            self.pieces.append(piece_of(row, source))
        else:
            self.empty += 1

    def finish(self, notes: list[str]) -> Batches:
        """Batched by length."""
        if not self.pieces:
            raise ValueError(f"the tokenizer finds no tokens in {self.examples.path}: give a file of text")
        if self.truncated:
            notes.append(truncation_note(self.truncated, len(self.pieces), self.max_length))
        if self.empty:
            notes.append(f"texts skipped because they have no tokens: {self.empty:,}")
        batches = batched(self.pieces, self.tokenizer.pad_token_id, examples=self.size)
        return Batches(list(batches), len(self.pieces), notes)


def make_batches(
    batcher: Batcher,
    limit: int | None,
    labels: LabelKind | None = None,
    label2id: Mapping[str, int] | None = None,
    source: Source | None = None,
) -> Batches:
    """Tokenise at most `limit` examples, spread through the file, and batch them by length.

    If the file has labels and `labels` says what they are, each batch has "labels": a class id an example, a class id
    on each word's first token, or the target's tokens. Each row gets the `source`, with what is its own added.
    """
    examples, tokenizer, max_length = batcher.examples, batcher.tokenizer, batcher.max_length
    kind = labels if examples.has_labels else None
    ids = LabelIds(label2id or {}, examples.label_names)
    for example in spread(examples, len(examples), limit):
        truncated = batcher.truncated
        encoding = batcher.encode_example(example)
        row, own = dict(encoding), source
        with examples.blaming(example.line):
            if kind == "target":
                target = joined(_label(example))[: max_length * LONGEST_TOKEN]
                row["labels"], cut = _target(target, tokenizer, max_length)
                own = (source or Source())._replace(reference=target)
                batcher.truncated = max(batcher.truncated, truncated + cut)
            elif kind == "class":
                row["labels"] = class_of(example, ids)
            elif kind == "token":
                row["labels"] = _word_classes(example.text, _label(example), cast("BatchEncoding", encoding), ids)
            elif labels == "token" and tokenizer.is_fast:
                own = Source(word_starts=tuple(_word_starts(cast("BatchEncoding", encoding))))
        batcher.add_row(row, own)
    return batcher.finish(examples.notes(limit, with_label=kind is not None))


def class_of(example: Example, ids: LabelIds) -> int:
    if isinstance(label := _label(example), tuple):
        raise ValueError("the label is a list, where the model predicts one class: pass --label none")
    return ids(label)


def _label(example: Example) -> Value:
    if not example.label:
        raise ValueError("this example has no label, though others do: give it one, or pass --label none")
    return example.label


def truncation_note(truncated: int, total: int, max_length: int) -> str:
    return f"{truncated:,} of {total:,} texts were truncated to {max_length} tokens"


def make_windows(
    examples: Examples, tokenizer: "Tokenizer", *, length: int = 256, limit: int | None = None, batch_size: int = 4
) -> Batches:
    """Cut the file, as running text, into windows of `length` tokens; keep at most `limit`, evenly spaced.

    Each window has the special tokens that the tokenizer puts around a text. The last, shorter window is kept only if
    there is no other.
    """
    before, after = special_ends(tokenizer)
    room = length - len(before) - len(after)
    if room < 2:
        raise ValueError(f"a length of {length} tokens leaves no room for text: raise it")
    # A stretch holds a few windows, so no more of a long file is tokenised than a few times what is kept.
    size = max(16 * length, 1024)
    total = sum(1 for _ in _stretches(examples, size))
    whole = limit is None or total <= limit
    windows: list[list[int]] = []
    tokens: list[int] = []
    for stretch in spread(_stretches(examples, size), total, limit, jitter=False):
        tokens += tokenizer(stretch, add_special_tokens=False, verbose=False)["input_ids"]
        while len(tokens) >= room:
            windows.append(tokens[:room])
            tokens = tokens[room:] if whole else []
    if not windows and len(tokens) < 2:
        raise ValueError(f"{examples.path} has fewer than two tokens: give more text")
    windows = windows or [tokens]
    kept = spread(windows, len(windows), limit, jitter=False)
    rows = [piece_of({"input_ids": before + window + after}) for window in kept]
    made = Batches(list(batched(rows, examples=batch_size)), len(rows), examples.notes(None))
    if not whole or len(rows) < len(windows):
        made.notes.append(f"using {len(rows):,} windows of {length} tokens, evenly spaced")
    return made


def special_ends(tokenizer: "Tokenizer") -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before and after a text."""
    encoding = tokenizer("a", return_special_tokens_mask=True)
    ids, added = list(encoding["input_ids"]), list(encoding["special_tokens_mask"])
    if 0 not in added:
        return ids[:1], ids[1:]
    return ids[: added.index(0)], ids[len(ids) - added[::-1].index(0) :]


def encode(
    tokenizer: "Tokenizer", max_length: int, text: Value, pair: str | None, **options: Any
) -> tuple["BatchEncoding", bool]:
    """The encoding, and whether it was truncated."""
    most = max_length * LONGEST_TOKEN
    split = isinstance(text, tuple)
    parts: list[Any] = [part[:most] for part in (text, pair) if part is not None]
    if any(_SURROGATE.search(joined(part)) for part in parts):  # how Python reads such bytes in a command line
        raise ValueError("the text holds bytes that are not UTF-8: convert it first")
    if split:
        # Byte-level tokenizers see a word's start by the space before it, and not all of them add one.
        adds_none = getattr(tokenizer, "add_prefix_space", None) is False
        space = " " * (adds_none and tokenizer.tokenize(" a") != tokenizer.tokenize("a"))
        parts = [[space + word for word in (part.split() if isinstance(part, str) else part)] for part in parts]
    encoding = tokenizer(*parts, is_split_into_words=split, verbose=False, **options)
    if len(encoding["input_ids"]) <= max_length:
        return encoding, max(len(text), len(pair or "")) > most
    return tokenizer(*parts, is_split_into_words=split, truncation=True, max_length=max_length, **options), True


def _word_classes(text: Value, label: Value, encoding: "BatchEncoding", ids: LabelIds) -> list[int]:
    if not isinstance(label, tuple) or not isinstance(text, tuple) or len(label) != len(text):
        raise ValueError("a token classifier needs a list of words and a list of as many labels: or pass --label none")
    classes = [IGNORED if name == str(IGNORED) else ids(name) for name in label]
    starts = _word_starts(encoding)
    return [classes[starts[place]] if place in starts else IGNORED for place in range(len(encoding["input_ids"]))]


def _word_starts(encoding: "BatchEncoding") -> dict[int, int]:
    """The place of each word's first token in the first text, and that word's number."""
    places: dict[int, int] = {}
    for place, (word, part) in enumerate(zip(encoding.word_ids(), encoding.sequence_ids(), strict=True)):
        if part == 0 and word is not None:
            places.setdefault(word, place)
    return {place: word for word, place in places.items()}


def _target(target: str, tokenizer: "Tokenizer", max_length: int) -> tuple[list[int], bool]:
    tokens = tokenizer(text_target=target, verbose=False)["input_ids"]
    if len(tokens) <= max_length:
        return tokens, False
    return tokenizer(text_target=target, truncation=True, max_length=max_length)["input_ids"], True


def _stretches(examples: Examples, size: int) -> Iterator[str]:
    """The running text in pieces of about `size` characters, cut before a space so that tokens stay whole."""
    pending = ""
    passages = (f"{joined(example.text)} {example.pair or ''}".rstrip() + "\n" for example in examples)
    for piece in examples.plain.lines(longest=size) if examples.plain else passages:
        pending += piece
        start = 0
        while len(pending) - start > size:
            space = pending.rfind(" ", start + size // 2, start + size)
            end = space if space > 0 else start + size
            yield pending[start:end]
            start = end
        pending = pending[start:]
    if pending:
        yield pending
