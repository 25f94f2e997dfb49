"""The one reader of users' data files."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, pairwise
from numbers import Number
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from headwise.data.chats import Turn, is_chat, turns_of
from headwise.data.columns import NO_COLUMN, Columns, choose_columns, gold_column, simplify
from headwise.data.conll import open_conll
from headwise.data.records import Rows, is_squad, json_rows, parquet_label_names, parquet_rows, with_questions
from headwise.data.tables import looks_like_table, open_table
from headwise.data.text import TextFile, existing_file, mistake, quote
from headwise.support.files import PathLike

Item = TypeVar("Item")
Value = str | tuple[str, ...]

_SAMPLE_ROWS = 50
_SHOWN = 70  # characters of each part of the first example


class Example(NamedTuple):
    line: int  # the row in Parquet, and the question in SQuAD's format
    text: Value  # a tuple of words where the file has them already split
    pair: str | None = None
    label: Value | None = None  # as written: an id, a name, a target text, or one label a word
    gold: object = None  # unchecked, for the models that can use it: a question's answers, or a pair's score
    turns: tuple[Turn, ...] = ()  # of a chat, whose `text` is then all that was said


@dataclass
class Examples:
    """A checked file. Each iteration reads it again, so it is never held in memory."""

    path: Path
    columns: Columns
    rows: Callable[[], Rows]
    plain: TextFile | None = None  # set where the file is running text, with no columns
    unit: str = "line"
    label_names: tuple[str, ...] = ()  # what the file itself calls its label ids
    gold_column: str | None = None
    remarks: tuple[str, ...] = ()  # on how the file was read
    count: int = 0
    characters: int = 0  # of all texts
    skipped: int = 0  # rows that have no text
    has_labels: bool = False
    first: Example = Example(0, "")  # noqa: RUF009

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Example]:
        return (example for example in self._all() if example.text)

    def mistake(self, line: int, problem: str) -> ValueError:
        return mistake(self.path, line, problem, self.unit)

    def notes(self, limit: int | None, with_label: bool = False, with_gold: bool = False) -> list[str]:
        """For the user: how the file was read, and what is left out."""
        used = self.columns if with_label and self.has_labels else self.columns._replace(label=None)
        used = used._replace(label=self.gold_column) if with_gold else used
        flags = " ".join(f"--{flag} {quote(name)}" for flag, name in used._asdict().items() if name is not None)
        notes = [] if self.plain else [f"read {self.path.name} with {flags}"]
        first = self.first
        parts = (first.text, first.pair, used.label and (first.gold if with_gold else first.label))
        shown = " | ".join(quote(joined(p) if isinstance(p, tuple) else p, _SHOWN) for p in parts if p is not None)
        notes += [f"the first example, at {self.unit} {first.line}: {shown}", *self.remarks]
        if self.skipped:
            notes.append(f"rows skipped because they have no text: {self.skipped:,}")
        if limit is not None and limit < self.count:
            notes.append(f"using {limit:,} of {self.count:,} examples, spread through the file")
        return notes

    def _all(self) -> Iterator[Example]:
        for line, row in self.rows():
            if is_chat(chat := _value(row, self.columns.text)):
                try:
                    turns = turns_of(chat)
                except ValueError as error:
                    raise self.mistake(line, str(error)) from None
                row = {**row, str(self.columns.text): "\n".join(turn.content for turn in turns)}
            else:
                turns = ()
            text, pair, label = (self._cell(line, row, name) for name in self.columns)
            text = text if any(text) else ""  # a list of blank words is no text either
            if isinstance(pair, tuple):
                raise self.mistake(line, "the pair is a list: join its words into one text")
            if text and self.columns.pair is not None and not pair:
                raise self.mistake(line, f"{quote(self.columns.pair)} is empty: fill it in, or pass --pair none")
            gold = _value(row, self.gold_column)
            yield Example(line, text, pair or None, None if label in ("", ()) else label, gold, turns)

    def _cell(self, line: int, row: dict[str, Any], name: str | None) -> Value:
        if name is None:
            return ""
        value = _value(row, name)
        if value is None and name == self.columns.text and row and simplify(name) not in map(simplify, row):
            raise self.mistake(line, f"there is no {quote(name)}: add it, or remove this row")
        try:
            return tuple(map(cell_text, value)) if isinstance(value, list) else cell_text(value)
        except (TypeError, UnicodeError):
            problem = f"{quote(name)} holds {quote(value)}, which is not text: mend it, or choose another column"
            raise self.mistake(line, problem) from None


def read_examples(
    path: PathLike,
    text: str | None = None,
    pair: str | None = None,
    label: str | None = None,
    encoding: str | None = None,
) -> Examples:
    """Open and check a text, CSV, TSV, JSON Lines, SQuAD, CoNLL or Parquet file.

    `text`, `pair` and `label` name columns, or number them from 1 in a table with no header. Those not given are found
    by their names and contents; "none" leaves out a pair or a label.
    """
    examples = _open(existing_file(path), Columns(text, pair, label), encoding)
    for example in examples._all():
        examples.first = examples.first if examples.count else example
        examples.count += bool(example.text)
        examples.characters += len(example.text)
        examples.skipped += not example.text
        examples.has_labels |= example.label not in (None, "-1")  # test sets have -1 in every row
    if not examples.count:
        where = "" if examples.plain else f" in its column {quote(examples.columns.text)}"
        raise ValueError(f"{examples.path} has no text{where}: give a file with at least one example")
    if examples.count == 1 and _is_column(examples.first.text):
        problem = f"{quote(examples.columns.text)} lists many texts, where an example has one"
        raise examples.mistake(examples.first.line, f'{problem}: write a row for each, as in {{"text": "..."}}')
    return examples


def joined(value: Value) -> str:
    return " ".join(value) if isinstance(value, tuple) else value


def spread(items: Iterable[Item], total: int, limit: int | None, *, jitter: bool = True) -> Iterator[Item]:
    """At most `limit` of `total` items: one from each equal part, so that a sorted file gives all of its kinds.

    The seeded `jitter` within each part does the same for a file whose kinds take turns.
    """
    if limit is None or limit >= total:
        return iter(items)
    if limit < 1:
        raise ValueError(f"the limit on examples must be at least 1; got {limit}")
    draw = random.Random(0).randrange
    parts = pairwise(part * total // limit for part in range(limit + 1))
    chosen = {draw(start, end) if jitter else start for start, end in parts}
    return (item for place, item in enumerate(items) if place in chosen)


def _open(path: Path, asked: Columns, encoding: str | None) -> Examples:
    with path.open("rb") as raw:
        start = raw.read(5)
    if path.suffix.lower() in (".parquet", ".pq") or start == b"PAR1\x15":
        found = _of_records(path, partial(parquet_rows, path), asked, "row")
        used = [name for name in dict.fromkeys([*found.columns, found.gold_column]) if name is not None]
        names = () if found.columns.label is None else parquet_label_names(path, found.columns.label)
        return replace(found, rows=partial(parquet_rows, path, used), label_names=names)
    if path.suffix.lower() == ".conllu":
        raise ValueError(f"{path} is a treebank: give it to `headwise roles` as --treebank")
    file = TextFile.open(path, encoding)
    found = _of_text(file, asked)
    return replace(found, remarks=(*found.remarks, *file.notes()))


def _of_text(file: TextFile, asked: Columns) -> Examples:
    path, suffix = file.path, file.path.suffix.lower()
    start = "".join("".join(islice(filter(str.strip, file.lines(longest=1000)), 3)).split())
    if suffix in (".jsonl", ".ndjson", ".json") or start.startswith(('{"', '[{"')):
        unit = "question" if any(is_squad(row) for _, row in islice(json_rows(file), 1)) else "line"
        return _of_records(path, lambda: with_questions(path, json_rows(file)), asked, unit)
    if (conll := open_conll(file)) is not None:
        usual = Columns(asked.text or conll.word_column, asked.pair, asked.label or conll.names[-1])
        return _chosen(Examples(path, usual, conll.rows), str(path), conll.names, [])
    names_columns = any(name not in (None, NO_COLUMN) for name in asked)
    if suffix in (".csv", ".tsv", ".tab") or names_columns or looks_like_table(file):
        table = open_table(file, asked)
        sample = [row for _, row in islice(table.rows(), _SAMPLE_ROWS)]
        remarks = () if table.has_header or asked.text else ("no header was found, so the first row is an example",)
        where = f"{path}, line {table.first_line - table.has_header}"
        return _chosen(Examples(path, asked, table.rows, remarks=remarks), where, table.names, sample)
    return Examples(path, Columns("text"), partial(_plain_rows, file), plain=file)


def _is_column(text: Value) -> bool:
    """A list of sentences, as in JSON that has a list for each column, and not one sentence's words."""
    return isinstance(text, tuple) and 2 * sum(" " in part for part in text) > len(text)


def _plain_rows(file: TextFile) -> Rows:
    return ((number, {"text": line}) for number, line in enumerate(file.lines(), 1) if line.strip())


def _of_records(path: Path, rows: Callable[[], Rows], asked: Columns, unit: str) -> Examples:
    sample = list(islice(rows(), _SAMPLE_ROWS))
    if not sample:
        raise ValueError(f"{path} is empty: give a file with at least one example")
    names: list[str] = []
    for _, row in sample:  # rows may spell a key in different letter cases
        known = {simplify(name) for name in names}
        names += [name for name in row if simplify(name) not in known]
    where = f"{path}, {unit} {sample[0][0]}"
    return _chosen(Examples(path, asked, rows, unit=unit), where, names, [row for _, row in sample])


def _chosen(examples: Examples, where: str, names: Sequence[str], sample: list[dict[str, Any]]) -> Examples:
    """With the columns that were asked for made complete."""
    try:
        columns = choose_columns(names, examples.columns, sample)
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None
    gold = columns.label or (None if examples.columns.label == NO_COLUMN else gold_column(names, columns))
    if columns.pair and any(_is_nested(_value(row, columns.label)) for row in sample):  # answers, and no class
        columns = columns._replace(label=None)
    return replace(examples, columns=columns, gold_column=gold)


def _is_nested(value: object) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and any(isinstance(part, dict) for part in value))


def _value(row: dict[str, Any], name: str | None) -> Any:
    if name is None or name in row:
        return None if name is None else row[name]
    return next((value for key, value in row.items() if simplify(key) == simplify(name)), None)


def cell_text(value: object) -> str:
    if isinstance(value, bytes):
        value = value.decode()
    if isinstance(value, str):
        value.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes
        return value.strip()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, Number):
        return str(value).removesuffix(".0")
    raise TypeError
