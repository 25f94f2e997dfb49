"""The one reader of users' data files."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, pairwise
from numbers import Number
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from headwise.data.chats import Turn, turns_of
from headwise.data.columns import NO_COLUMN, Columns, choose_columns, gold_column, simplify
from headwise.data.conll import open_conll
from headwise.data.records import Rows, open_json, parquet_label_names, parquet_rows
from headwise.data.tables import looks_like_table, open_table
from headwise.data.text import TextFile, existing_file, mistake, quote
from headwise.data.workbooks import open_sheet
from headwise.support.files import PathLike

Item = TypeVar("Item")
Value = str | tuple[str, ...]

_SAMPLE_ROWS = 50
_SHOWN = 70  # characters of each part of the first example


class Example(NamedTuple):
    line: int  # or the `unit` that the file counts in: a row, an item or a question
    text: Value  # a tuple of words where the file has them already split
    pair: str | None = None
    label: Value | None = None  # as written: an id, a name, a target text, or one label a word
    gold: object = None  # unchecked, for the models that can use it: a question's answers, or a pair's score
    turns: tuple[Turn, ...] = ()  # of a chat, whose `text` is then all that was said


@dataclass
class Examples:
    """A checked file. Where its format allows, each iteration reads it again, so that it is never held in memory."""

    path: Path
    columns: Columns
    rows: Callable[[], Rows]
    unit: str = "line"
    plain: TextFile | None = None  # set where the file is running text, with no columns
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

    @contextmanager
    def blaming(self, line: int) -> Iterator[None]:
        """Put the file and line before any ValueError."""
        try:
            yield
        except ValueError as error:
            raise self.mistake(line, str(error)) from None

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
            notes.append(f"rows skipped because they have no text, or are totals: {self.skipped:,}")
        if limit is not None and limit < self.count:
            notes.append(f"using {limit:,} of {self.count:,} examples, spread through the file")
        return notes

    def _all(self) -> Iterator[Example]:
        for line, row in self.rows():
            with self.blaming(line):
                yield self._example(line, row)

    def _example(self, line: int, row: dict[str, Any]) -> Example:
        name, gold = str(self.columns.text), _value(row, self.gold_column)
        if row and name not in row and simplify(name) not in map(simplify, row):
            raise ValueError(f"there is no {quote(name)}: add it, or remove this row")
        turns = turns_of(_value(row, name))
        row = {**row, name: "\n".join(turn.content for turn in turns)} if turns else row
        text, pair, label = (_cell(_value(row, column), column) for column in self.columns)
        text = text if any(text) else ""  # a list of blank words is no text either
        if isinstance(pair, tuple):
            raise ValueError("the pair is a list: join its words into one text")
        if text and self.columns.pair is not None and not pair:
            raise ValueError(f"{quote(self.columns.pair)} is empty: fill it in, or pass --pair none")
        if "answer_start" in row and isinstance(gold, str):
            gold = {"text": gold, "answer_start": row["answer_start"]}
        return Example(line, text, pair or None, label or None, gold, turns)


def read_examples(
    path: PathLike,
    text: str | None = None,
    pair: str | None = None,
    label: str | None = None,
    encoding: str | None = None,
) -> Examples:
    """Open and check a text, CSV, TSV, JSON Lines, SQuAD, CoNLL or Parquet file, or a workbook.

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
        found = _chosen(Examples(path, asked, partial(parquet_rows, path), "row"))
        used = [name for name in dict.fromkeys([*found.columns, found.gold_column]) if name is not None]
        names = () if found.columns.label is None else parquet_label_names(path, found.columns.label)
        return replace(found, rows=partial(parquet_rows, path, [*used, "answer_start"]), label_names=names)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        file: TextFile = open_sheet(path, asked)
        found = _of_table(file, asked)
    else:
        found = _of_text(file := TextFile.open(path, encoding), asked)
    return replace(found, remarks=(*found.remarks, *file.notes()))


def _of_text(file: TextFile, asked: Columns) -> Examples:
    path, suffix = file.path, file.suffix
    if suffix == ".conllu":
        raise ValueError(f"{path} is a treebank: give it to `headwise roles` as --treebank")
    start = "".join("".join(islice(filter(str.strip, file.lines(longest=1000)), 3)).split())
    if suffix in (".jsonl", ".ndjson", ".json") or start.startswith(('{"', '[{"')):
        return _chosen(Examples(path, asked, *open_json(file)))
    if (conll := open_conll(file)) is not None:
        usual = Columns(asked.text or conll.word_column, asked.pair, asked.label or conll.names[-1])
        return _chosen(Examples(path, usual, conll.rows), conll.names)
    names_columns = any(name not in (None, NO_COLUMN) for name in asked)
    if suffix in (".csv", ".tsv", ".tab") or names_columns or looks_like_table(file, asked):
        return _of_table(file, asked)
    return Examples(path, Columns("text"), partial(_plain_rows, file), plain=file)


def _plain_rows(file: TextFile) -> Rows:
    return ((number, {"text": line}) for number, line in enumerate(file.lines(), 1) if line.strip())


def _of_table(file: TextFile, asked: Columns) -> Examples:
    table = open_table(file, asked)
    remarks = () if table.has_header or asked.text else ("no header was found, so the first row is an example",)
    found = Examples(file.path, asked, table.rows, remarks=remarks)
    return _chosen(found, table.names, table.first_line - table.has_header)


def _chosen(examples: Examples, header: Sequence[str] = (), line: int = 1) -> Examples:
    """With the columns that were asked for made complete. With no `header`, the rows name their own."""
    names, sample = list(header), [row for _, row in islice(examples.rows(), _SAMPLE_ROWS)]
    for row in () if header else sample:  # rows may spell a key in different letter cases
        known = {simplify(name) for name in names}
        names += [name for name in row if simplify(name) not in known]
    if not (names or sample):
        raise ValueError(f"{examples.path} is empty: give a file with at least one example")
    with examples.blaming(line):
        columns = choose_columns(names, examples.columns, sample)
    gold = columns.label or (None if examples.columns.label == NO_COLUMN else gold_column(names, columns))
    labels = (_value(row, columns.label) for row in sample)
    parts = (part for label in labels for part in (label if isinstance(label, list) else [label]))
    if columns.pair and any(isinstance(part, dict) for part in parts):  # answers, and no class
        columns = columns._replace(label=None)
    return replace(examples, columns=columns, gold_column=gold)


def _value(row: dict[str, Any], name: str | None) -> Any:
    if name is None or name in row:
        return None if name is None else row[name]
    return next((value for key, value in row.items() if simplify(key) == simplify(name)), None)


def _cell(value: object, name: str | None) -> Value:
    return tuple(cell_text(part, name) for part in value) if isinstance(value, list) else cell_text(value, name)


def cell_text(value: object, name: str | None) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, Number):
        return str(value).removesuffix(".0")
    with suppress(UnicodeError):  # JSON can spell half of a surrogate pair, which no tokenizer takes
        if isinstance(value, str | bytes):
            return (value.encode() if isinstance(value, str) else value).decode().strip()
    raise ValueError(f"{quote(name)} holds {quote(value)}, which is not text: mend it, or choose another column")
