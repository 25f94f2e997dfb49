"""The one reader of users' data files."""

import math
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from numbers import Number
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from headwise.data.columns import NO_COLUMN, Columns, choose_columns, simplify
from headwise.data.records import Rows, json_rows, parquet_label_names, parquet_rows
from headwise.data.tables import looks_like_table, open_table
from headwise.data.text import TextFile, existing_file, mistake, quote
from headwise.support.files import PathLike

Item = TypeVar("Item")
Value = str | tuple[str, ...]

_SAMPLE_ROWS = 50


class Example(NamedTuple):
    line: int  # the row, in Parquet
    text: Value  # a tuple of words where the file has them already split
    pair: str | None = None
    label: Value | None = None  # as written: an id, a name, a target text, or one label a word


@dataclass
class Examples:
    """A checked file. Each iteration reads it again, so it is never held in memory."""

    path: Path
    columns: Columns
    rows: Callable[[], Rows]
    plain: TextFile | None = None  # set where the file is running text, with no columns
    unit: str = "line"
    label_names: tuple[str, ...] = ()  # what the file itself calls its label ids
    count: int = 0
    skipped: int = 0  # rows that have no text
    has_labels: bool = False

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Example]:
        return (example for example in self._all() if example.text)

    def mistake(self, line: int, problem: str) -> ValueError:
        return mistake(self.path, line, problem, self.unit)

    def notes(self, limit: int | None, with_label: bool = False) -> list[str]:
        """For the user: how the file was read, and what is left out."""
        used = self.columns if with_label and self.has_labels else self.columns._replace(label=None)
        flags = " ".join(f"--{flag} {quote(name)}" for flag, name in used._asdict().items() if name is not None)
        notes = [] if self.plain else [f"read {self.path.name} with {flags}"]
        if self.skipped:
            notes.append(f"rows skipped because they have no text: {self.skipped:,}")
        if limit is not None and limit < self.count:
            notes.append(f"using {limit:,} of {self.count:,} examples, spread through the file")
        return notes

    def _all(self) -> Iterator[Example]:
        for line, row in self.rows():
            text, pair, label = (self._cell(line, row, name) for name in self.columns)
            text = text if any(text) else ""  # a list of blank words is no text either
            if isinstance(pair, tuple):
                raise self.mistake(line, "the pair is a list: join its words into one text")
            if text and self.columns.pair is not None and not pair:
                raise self.mistake(line, f"{quote(self.columns.pair)} is empty: fill it in, or pass --pair none")
            yield Example(line, text, pair or None, None if label in ("", ()) else label)

    def _cell(self, line: int, row: dict[str, Any], name: str | None) -> Value:
        if name is None:
            return ""
        key = name if name in row else next((key for key in row if simplify(key) == simplify(name)), None)
        if key is None and name == self.columns.text and row:
            raise self.mistake(line, f"there is no {quote(name)}: add it, or remove this row")
        value = None if key is None else row[key]
        try:
            return tuple(map(_as_text, value)) if isinstance(value, list) else _as_text(value)
        except (TypeError, UnicodeError):
            problem = f"{quote(name)} holds {quote(value)}, which is not text: mend it, or choose another column"
            raise self.mistake(line, problem) from None


def read_examples(
    path: PathLike, text: str | None = None, pair: str | None = None, label: str | None = None
) -> Examples:
    """Open and check a text, CSV, TSV, JSON Lines or Parquet file.

    `text`, `pair` and `label` name columns, or number them from 1 in a table with no header. Those not given are found
    by their usual names; "none" leaves out a pair or a label.
    """
    examples = _open(existing_file(path), Columns(text, pair, label))
    for example in examples._all():
        examples.count += bool(example.text)
        examples.skipped += not example.text
        examples.has_labels |= example.label not in (None, "-1")  # test sets have -1 in every row
    if not examples.count:
        where = "" if examples.plain else f" in its column {quote(examples.columns.text)}"
        raise ValueError(f"{examples.path} has no text{where}: give a file with at least one example")
    if examples.count == 1 and _is_column((only := next(iter(examples))).text):
        problem = f"{quote(examples.columns.text)} lists many texts, where an example has one"
        raise examples.mistake(only.line, f'{problem}: write a row for each, as in {{"text": "..."}}')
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


def _open(path: Path, asked: Columns) -> Examples:
    suffix = path.suffix.lower()
    with path.open("rb") as raw:
        start = raw.read(5)
    if suffix in (".parquet", ".pq") or start == b"PAR1\x15":
        columns = _record_columns(path, parquet_rows(path), asked, "row")
        rows = partial(parquet_rows, path, [name for name in columns if name is not None])
        names = () if columns.label is None else parquet_label_names(path, columns.label)
        return Examples(path, columns, rows, unit="row", label_names=names)

    if suffix == ".conllu":
        raise ValueError(f"{path} is a treebank: give it to `headwise roles` as --treebank")
    file = TextFile.open(path)
    first = next((line.strip() for line in file.lines(longest=1000) if line.strip()), "")
    if suffix in (".jsonl", ".ndjson", ".json") or "".join(first.split()).startswith(('{"', '[{"')):
        return Examples(path, _record_columns(path, json_rows(file), asked), partial(json_rows, file))
    names_columns = any(name not in (None, NO_COLUMN) for name in asked)
    if suffix in (".csv", ".tsv", ".tab") or names_columns or looks_like_table(file):
        table = open_table(file, asked)
        sample = [row for _, row in islice(table.rows(), _SAMPLE_ROWS)]
        where = f"{path}, line {table.first_line - table.has_header}"
        return Examples(path, _choose(where, table.names, asked, sample), table.rows)
    return Examples(path, Columns("text"), partial(_plain_rows, file), plain=file)


def _is_column(text: Value) -> bool:
    """A list of sentences, as in JSON that has a list for each column, and not one sentence's words."""
    return isinstance(text, tuple) and 2 * sum(" " in part for part in text) > len(text)


def _plain_rows(file: TextFile) -> Rows:
    return ((number, {"text": line}) for number, line in enumerate(file.lines(), 1) if line.strip())


def _record_columns(path: Path, rows: Rows, asked: Columns, unit: str = "line") -> Columns:
    sample = list(islice(rows, _SAMPLE_ROWS))
    if not sample:
        raise ValueError(f"{path} is empty: give a file with at least one example")
    names: list[str] = []
    for _, row in sample:  # rows may spell a key in different letter cases
        known = {simplify(name) for name in names}
        names += [name for name in row if simplify(name) not in known]
    return _choose(f"{path}, {unit} {sample[0][0]}", names, asked, [row for _, row in sample])


def _choose(where: str, names: Iterable[str], asked: Columns, sample: list[dict[str, Any]]) -> Columns:
    try:
        return choose_columns(list(names), asked, sample)
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None


def _as_text(value: object) -> str:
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
