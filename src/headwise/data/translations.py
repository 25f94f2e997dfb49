"""Which way a model translates a file that has a column for each language, and what it must be told."""

import copy
from itertools import permutations
from typing import TYPE_CHECKING, NamedTuple

from torch import nn

from headwise.data.columns import NO_COLUMN
from headwise.data.examples import Examples, joined
from headwise.data.languages import language_named
from headwise.data.text import quote
from headwise.models.adapters.writing import TRANSLATE, Direction, directions_of, language_codes

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer


class Translation(NamedTuple):
    examples: Examples  # with the source as the text, and the target as the label
    tokenizer: "Tokenizer"
    prefix: str  # goes before each source
    first_token: int | None  # that names the target language to a multilingual model
    notes: list[str]


def translation_for(model: nn.Module, tokenizer: "Tokenizer", examples: Examples) -> Translation:
    """The flags decide; then the languages that the model names; then the file's order."""
    known, (source, _, target), asked = directions_of(model, tokenizer), examples.columns, examples.asked
    pairs = [
        pair
        for pair in permutations(examples.languages, 2)
        if (asked.text is None or pair[0] == source) and (target is None or pair[1] == target)
    ]
    source, target = max(pairs, key=lambda pair: max((_fit(each, pair) for each in known), default=0))
    examples = examples.again(text=source, label=NO_COLUMN if asked.label == NO_COLUMN else target)
    notes = [f"translating {quote(source)} to {quote(target)}: for another direction, give --text and --label"]
    prefix, first_token = "", None
    if any(each.prefix for each in known) and not joined(examples.first.text).lower().startswith(TRANSLATE):
        made = f"{TRANSLATE}{language_named(source) or source} to {language_named(target) or target}: "
        prefix = next((each.prefix for each in known if _fit(each, (source, target)) == 2), made)
        notes.append(f"the model's prefix {quote(prefix)} goes before each text")
    if codes := language_codes(tokenizer):
        tokenizer = copy.deepcopy(tokenizer)  # the user's own is saved with the result
        tokenizer.src_lang, tokenizer.tgt_lang = _code(source, codes), _code(target, codes)
        first_token = codes[tokenizer.tgt_lang]
    return Translation(examples, tokenizer, prefix, first_token, notes)


def _fit(direction: Direction, pair: tuple[str, ...]) -> int:
    return sum(map(_is_same, direction[:2], pair))


def _is_same(one: str, other: str) -> bool:
    return (language_named(one) or one) == (language_named(other) or other)


def _code(column: str, codes: dict[str, int]) -> str:
    found = [column] if column in codes else [code for code in codes if _is_same(code, column)]
    if len(found) != 1:
        example = (found or list(codes))[0]
        raise ValueError(f"cannot tell which of the model's languages {quote(column)} is: rename it, as in {example}")
    return found[0]
