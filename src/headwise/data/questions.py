"""Questions and their contexts, for a model that points at the answer."""

import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import TYPE_CHECKING, NamedTuple

from headwise.data.batches import Batcher, Batches
from headwise.data.batching import Source
from headwise.data.examples import Example, Examples, cell_text, joined, spread
from headwise.data.labels import score_of
from headwise.data.text import quote

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

Offsets = tuple[tuple[int, int] | None, ...]

_LONGEST = 1_000_000  # characters in a question and its context, all of which are tokenised at once


class _Answer(NamedTuple):
    text: str
    start: float  # about where, in the context's characters


def question_batches(examples: Examples, batcher: Batcher, limit: int, *, labels: bool) -> Batches:
    """A long context is cut into windows that overlap by a third, so that no answer is lost."""
    chosen = list(spread(examples, len(examples), limit))
    if long := next((each for each in chosen if len(joined(each.text)) + len(str(each.pair)) > _LONGEST), None):
        raise examples.mistake(long.line, f"the limit for a question and context is {_LONGEST:,} characters: split it")
    golds = [_answers(examples, example) if labels else None for example in chosen]
    found = [gold[0].text in str(example.pair) for example, gold in zip(chosen, golds, strict=True) if gold]
    is_labelled = 2 * sum(found) > len(found)
    notes = examples.notes(limit, with_gold=is_labelled)
    if found and not is_labelled:
        notes.append(f"{quote(examples.gold_column)} is left out, since most of its answers are not in their contexts")
    for group, (example, gold) in enumerate(zip(chosen, golds, strict=True)):
        if is_labelled and gold is None:
            raise examples.mistake(example.line, "this question lacks its answers: list them, or pass --label none")
        context = str(example.pair)
        answers = tuple(answer.text for answer in gold or ()) if is_labelled else None
        source = Source(group, context=context, answers=answers, may_abstain=is_labelled and len(found) < len(chosen))
        for row, offsets in _windows(batcher.tokenizer, joined(example.text), context, batcher.max_length):
            if is_labelled:
                row["start_positions"], row["end_positions"] = _tokens_of(gold[0], context, offsets) if gold else (0, 0)
            batcher.add_row(row, source._replace(offsets=offsets))
    if len(batcher.pieces) > len(chosen):
        notes.append(f"the contexts of {len(chosen):,} questions make {len(batcher.pieces):,} windows")
    return batcher.finish(notes)


def _answers(examples: Examples, example: Example) -> list[_Answer] | None:
    """From SQuAD's list of objects, the `datasets` library's object of lists, or plain text."""
    gold = example.gold
    if gold is None:
        return None
    if isinstance(gold, dict) and isinstance(texts := gold.get("text"), list):
        starts = gold["answer_start"] if isinstance(gold.get("answer_start"), list) else [gold.get("answer_start")]
        gold = [{"text": text, "answer_start": start} for text, start in zip_longest(texts, starts[: len(texts)])]
    answers = []
    for each in gold if isinstance(gold, list) else [gold]:
        text, start = (each.get("text"), each.get("answer_start")) if isinstance(each, dict) else (each, 0)
        if not isinstance(text, str | int | float) or (place := score_of(start or 0)) is None:
            cure = 'write it as {"text": "...", "answer_start": 0}, or pass --label none'
            raise examples.mistake(example.line, f"{quote(each)} is not an answer: {cure}")
        answers.append(_Answer(cell_text(text, examples.gold_column), place))
    return [answer for answer in answers if answer.text]


def _windows(
    tokenizer: "Tokenizer", question: str, context: str, length: int
) -> Iterator[tuple[dict[str, list[int] | int], Offsets]]:
    asked = tokenizer(question, add_special_tokens=False, return_offsets_mapping=True, verbose=False)["offset_mapping"]
    if len(asked) > (most := (length - tokenizer.num_special_tokens_to_add(pair=True)) // 2):
        question = question[: asked[most][0]]
    encoding = tokenizer(question, context, return_offsets_mapping=True, verbose=False)
    parts, offsets = encoding.sequence_ids(), encoding.pop("offset_mapping")
    inside = [place for place, part in enumerate(parts) if part == 1]
    if not inside:
        return
    before, after = list(range(inside[0])), list(range(inside[-1] + 1, len(parts)))
    room = max(1, length - len(before) - len(after))
    shared = min(length // 3, room // 2)
    for start in range(0, max(1, len(inside) - shared), room - shared):
        kept = before + inside[start : start + room] + after
        row: dict[str, list[int] | int] = {name: [each[place] for place in kept] for name, each in encoding.items()}
        yield row, tuple(tuple(offsets[place]) if parts[place] == 1 else None for place in kept)


def _tokens_of(answer: _Answer, context: str, offsets: Offsets) -> tuple[int, int]:
    """Its first and last. In a window that lacks it, both are the first token, as in training."""
    starts = (match.start() for match in re.finditer(re.escape(answer.text), context))
    start = min(starts, key=lambda found: abs(found - answer.start), default=-1)
    end, spans = start + len(answer.text), {place: span for place, span in enumerate(offsets) if span}
    covering = [place for place, (first, last) in spans.items() if first < end and last > start]
    if start < 0 or not covering or spans[covering[0]][0] > start or spans[covering[-1]][1] < end:
        return 0, 0
    return covering[0], covering[-1]
