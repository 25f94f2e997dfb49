"""Examples as a model's keyword arguments."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, cast

from torch import Tensor, nn

from headwise.data.batching import IGNORED, batched, piece_of
from headwise.data.examples import Example, Examples, Value, joined, spread
from headwise.data.labels import LabelIds
from headwise.models.adapters.tokens import token_embedding

if TYPE_CHECKING:
    from transformers import BatchEncoding
    from transformers import PreTrainedTokenizerBase as Tokenizer

Processor = Callable[..., Mapping[str, Any]]  # a tokenizer, an image processor, a feature extractor or a bundle of them

_SURROGATE = re.compile("[\ud800-\udfff]")
_LONGEST_TOKEN = 64  # characters; what lies beyond max_length of these is cut before it is tokenised


@dataclass
class Batches:
    """Dictionaries of tensors, padded on the right."""

    batches: list[dict[str, Tensor]]
    examples: int
    notes: list[str]  # for the user: what was cut or left out

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        return iter(self.batches)

    def __len__(self) -> int:
        return len(self.batches)


def tokenizer_in(processor: Processor | None) -> "Tokenizer | None":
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


def make_batches(
    examples: Examples,
    tokenizer: "Tokenizer",
    *,
    labels: Literal["class", "token", "target"] | None = None,
    label2id: Mapping[str, int] | None = None,
    max_length: int = 512,
    limit: int | None = None,
    batch_size: int = 16,
) -> Batches:
    """Tokenise at most `limit` examples, spread through the file, and batch them by length.

    If the file has labels and `labels` says what they are, each batch has "labels": a class id an example, a class id
    on each word's first token, or the target's tokens.
    """
    if max_length <= tokenizer.num_special_tokens_to_add(examples.columns.pair is not None):
        raise ValueError(f"a length of {max_length} tokens leaves no room for text: raise it")
    kind = labels if examples.has_labels else None
    ids = LabelIds(label2id or {}, examples.label_names)
    rows, truncated, empty = [], 0, 0
    for example in spread(examples, len(examples), limit):
        encoding, cut = encode(tokenizer, max_length, example.text, example.pair)
        row = dict(encoding)
        if not row["input_ids"]:
            empty += 1
            continue
        try:
            if kind == "target":
                row["labels"], cut_target = _target(example, tokenizer, max_length)
                cut |= cut_target
            elif kind is not None:
                row["labels"] = _class(example, ids) if kind == "class" else _word_classes(example, encoding, ids)
        except ValueError as error:
            raise examples.mistake(example.line, str(error)) from None
        rows.append(piece_of(row))
        truncated += cut
    if not rows:
        raise ValueError(f"the tokenizer finds no tokens in {examples.path}: give a file of text")

    notes = examples.notes(limit, with_label=kind is not None)
    if truncated:
        notes.append(truncation_note(truncated, len(rows), max_length))
    if empty:
        notes.append(f"texts skipped because they have no tokens: {empty:,}")
    return Batches(list(batched(rows, tokenizer.pad_token_id, examples=batch_size)), len(rows), notes)


def truncation_note(truncated: int, total: int, max_length: int) -> str:
    return f"{truncated:,} of {total:,} texts were truncated to {max_length} tokens"


def make_windows(
    examples: Examples,
    tokenizer: "Tokenizer",
    *,
    length: int = 256,
    limit: int | None = None,
    batch_size: int = 4,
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
    most = max_length * _LONGEST_TOKEN
    split = isinstance(text, tuple)
    parts: list[Any] = [part[:most] for part in (text, pair) if part is not None]
    if any(_SURROGATE.search(joined(part)) for part in parts):  # how Python reads such bytes in a command line
        raise ValueError("the text holds bytes that are not UTF-8: convert it first")
    if split:
        # Byte-level tokenizers see a word's start by the space before it, and not all of them add one.
        space = " " * (getattr(tokenizer, "add_prefix_space", None) is False and _spells_spaces(tokenizer))
        parts = [[space + word for word in (part.split() if isinstance(part, str) else part)] for part in parts]
    encoding = tokenizer(*parts, is_split_into_words=split, verbose=False, **options)
    if len(encoding["input_ids"]) <= max_length:
        return encoding, max(len(text), len(pair or "")) > most
    return tokenizer(*parts, is_split_into_words=split, truncation=True, max_length=max_length, **options), True


def _spells_spaces(tokenizer: "Tokenizer") -> bool:
    return tokenizer.tokenize(" a") != tokenizer.tokenize("a")


def _label(example: Example) -> Value:
    if example.label is None:
        raise ValueError("this row has no label, though others do: fill it in, or pass --label none")
    return example.label


def _class(example: Example, ids: LabelIds) -> int:
    label = _label(example)
    if isinstance(label, tuple):
        raise ValueError("the label is a list, where the model predicts one class: pass --label none")
    return ids(label)


def _word_classes(example: Example, encoding: "BatchEncoding", ids: LabelIds) -> list[int]:
    label = _label(example)
    if not isinstance(label, tuple) or not isinstance(example.text, tuple) or len(label) != len(example.text):
        raise ValueError("a token classifier needs a list of words and a list of as many labels: or pass --label none")
    classes = [IGNORED if name == str(IGNORED) else ids(name) for name in label]
    words = [
        word if part == 0 else None for word, part in zip(encoding.word_ids(), encoding.sequence_ids(), strict=True)
    ]
    return [
        IGNORED if word is None or word == previous else classes[word]
        for previous, word in zip([None, *words], words, strict=False)
    ]


def _target(example: Example, tokenizer: "Tokenizer", max_length: int) -> tuple[list[int], bool]:
    target = joined(_label(example))[: max_length * _LONGEST_TOKEN]
    tokens = tokenizer(text_target=target, verbose=False)["input_ids"]
    if len(tokens) <= max_length:
        return tokens, False
    return tokenizer(text_target=target, truncation=True, max_length=max_length)["input_ids"], True


def _stretches(examples: Examples, size: int) -> Iterator[str]:
    """The running text in pieces of about `size` characters, cut before a space so that tokens stay whole."""
    pending = ""
    for piece in examples.plain.lines(longest=size) if examples.plain else map(_as_passage, examples):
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


def _as_passage(example: Example) -> str:
    text = joined(example.text)
    return f"{text} {example.pair}\n" if example.pair else f"{text}\n"
