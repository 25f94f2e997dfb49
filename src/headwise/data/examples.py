"""The one reader of users' data files."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice, pairwise
from numbers import Number
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from headwise.data.chats import Turn, turns_of
from headwise.data.columns import (
    NO_COLUMN,
    Columns,
    choose_columns,
    choose_file_columns,
    file_columns,
    gold_column,
    is_header,
    is_parallel,
    simplify,
)
from headwise.data.conll import open_conll
from headwise.data.folders import list_folder, locate, table_in
from headwise.data.languages import FIELD, language_columns, nested_languages
from headwise.data.media import File, medium_named
from headwise.data.records import Rows, open_json, parquet_label_names, parquet_rows
from headwise.data.tables import looks_like_table, open_table
from headwise.data.text import TextFile, existing_file, mistake, quote
from headwise.data.workbooks import open_sheet
from headwise.support.files import PathLike

if TYPE_CHECKING:
    from headwise.models.tasks import Medium

Item = TypeVar("Item")
Value = str | tuple[str, ...]

_SAMPLE_ROWS = 50
_SHOWN = 70  # characters of each part of the first example


class Example(NamedTuple):
    line: int  # or the `unit` that the file counts in: a row, an item or a question
    text: Value  # a tuple of words where the file has them already split; for sound and images, a path
    pair: str | None = None
    label: Value | None = None  # as written: an id, a name, a target text, or one label a word
    gold: object = None  # unchecked, for the models that can use it: a question's answers, or a pair's score
    turns: tuple[Turn, ...] = ()  # of a chat, whose `text` is then all that was said
    contents: bytes | None = None  # of a sound or an image that the table holds itself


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
    medium: "Medium | None" = "text"  # None where it lists files, and is not read until a model says what it takes
    languages: tuple[str, ...] = ()  # the columns that hold one text in several languages
    asked: Columns = Columns()  # noqa: RUF009
    again: Callable[..., "Examples"] = field(
        init=False, repr=False, compare=False
    )  # takes the arguments of `read_examples` that are to change

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Example]:
        return (example for example in self._all() if example.text)

    def file_of(self, example: Example) -> File:
        folder = self.path if self.unit == "file" else self.path.parent
        with self.blaming(example.line):
            return locate(folder, joined(example.text)) if example.contents is None else example.contents

    def files(self) -> Iterator[Path]:
        """The sounds or images that it lists."""
        found = map(self.file_of, () if self.medium == "text" else self)
        return (file for file in found if isinstance(file, Path))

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
        named = zip(("text" if self.medium == "text" else "file", "pair", "label"), used, strict=True)
        flags = " ".join(f"--{flag} {quote(name)}" for flag, name in named if name is not None)
        notes = [] if self.plain or self.unit == "file" else [f"read {self.path.name} with {flags}"]
        first = self.first
        parts = (first.text, first.pair, used.label and (first.gold if with_gold else first.label))
        shown = " | ".join(quote(joined(p) if isinstance(p, tuple) else p, _SHOWN) for p in parts if p is not None)
        notes += [f"the first example, at {self.unit} {first.line}: {shown}", *self.remarks]
        if self.skipped:
            what = "text" if self.medium == "text" else "file"
            notes.append(f"rows skipped because they have no {what}, or are totals: {self.skipped:,}")
        if limit is not None and limit < self.count:
            notes.append(f"using {limit:,} of {self.count:,} examples, spread through the file")
        return notes

    def _all(self) -> Iterator[Example]:
        for line, row in self.rows():
            with self.blaming(line):
                yield self._example(line, row)

    def _example(self, line: int, row: dict[str, Any]) -> Example:
        row = row | nested_languages(row) if self.languages else row
        name, gold, contents = str(self.columns.text), _value(row, self.gold_column), None
        if self.medium != "text" and isinstance(stored := _value(row, name), dict):  # as `datasets` stores a file
            contents = stored["bytes"] if isinstance(stored.get("bytes"), bytes) else None
            row = {**row, name: stored.get("path") or (contents and "(stored)")}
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
        return Example(line, text, pair or None, label or None, gold, turns, contents)


def read_examples(
    path: PathLike,
    text: str | None = None,
    pair: str | None = None,
    label: str | None = None,
    encoding: str | None = None,
    file: str | None = None,
    *,
    medium: "Medium | None" = "text",
    transcripts: bool = False,
) -> Examples:
    """Open and check a text, CSV, TSV, JSON Lines, SQuAD, CoNLL or Parquet file, or a workbook; or a folder of files.

    `text`, `pair` and `label` name columns, or number them from 1 in a table with no header. Those not given are found
    by their names and contents; "none" leaves out a pair or a label. For another `medium` than text, `file` is the
    column of paths, and their labels are classes, or else `transcripts`. With None, the medium is not yet known.
    """
    if file is not None and medium == "text":
        raise ValueError("--file names a column of sound or images, and this model reads text: leave it out")
    if medium not in (None, "text") and pair not in (None, NO_COLUMN):
        raise ValueError(f"--pair is for texts, and this model takes {medium}: leave it out")
    asked = Columns(text, pair, label)
    choose = _Chooser(asked, file, medium, transcripts)
    if medium != "text" and (folder := Path(path).expanduser()).is_dir():
        examples = _open(table, choose, encoding) if (table := table_in(folder)) else _of_folder(folder, choose)
    else:
        examples = _open(existing_file(path), choose, encoding)
    examples.asked = asked
    examples.again = partial(read_examples, path, **asked._asdict(), encoding=encoding, file=file)
    if examples.medium is None:
        return examples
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


@dataclass(frozen=True)
class _Chooser:
    """Completes the columns that were asked for."""

    flags: Columns
    file: str | None
    medium: "Medium | None"
    transcripts: bool

    @property
    def asked(self) -> Columns:
        """With the column that the model reads as the text, where the flags name it."""
        return self.flags if self.file is None else self._of_files

    @property
    def _of_files(self) -> Columns:
        text, _, label = self.flags
        return Columns(
            self.file or (None if self.transcripts else text), None, label or (text if self.transcripts else None)
        )

    def __call__(self, examples: Examples, header: Sequence[str] = (), line: int = 1) -> Examples:
        """With no `header`, the rows name their own."""
        rows = [row for _, row in islice(examples.rows(), _SAMPLE_ROWS)]
        names, sample = list(header), [row | nested_languages(row) for row in rows]
        for row in () if header else sample:  # rows may spell a key in different letter cases
            known = {simplify(name) for name in names}
            names += [name for name in row if simplify(name) not in known]
        if not (sample or is_header(names, self.asked)):
            raise ValueError(f"{examples.path} is empty: give a file with at least one example")
        if self.medium is None and (self.file or file_columns(names, sample, None)):
            return replace(examples, medium=None)
        with examples.blaming(line):
            if self.medium is None or self.medium == "text":
                nested = tuple(dict.fromkeys(name for row in rows for name in nested_languages(row)))
                return _with_text_columns(examples, names, sample, nested)
            columns = choose_file_columns(names, self._of_files, sample, self.medium, transcripts=self.transcripts)
        return replace(examples, columns=columns, medium=self.medium)


def _of_folder(folder: Path, choose: _Chooser) -> Examples:
    if choose.medium is None:
        return Examples(folder, Columns(), partial(iter, ()), medium=None)
    if choose.file or choose.flags.text or choose.flags.label not in (None, NO_COLUMN):
        raise ValueError(f"{folder} is a folder, and has no columns to name: only --label none applies")
    listing = list_folder(folder, choose.medium)
    columns = Columns("path", None, None if choose.transcripts or choose.flags.label else "label")
    return Examples(folder, columns, listing.rows, "file", remarks=listing.remarks, medium=choose.medium)


def _open(path: Path, choose: _Chooser, encoding: str | None) -> Examples:
    asked = choose.asked
    if medium := medium_named(path.name):
        raise ValueError(f"{path} is one file of {medium}: give its folder, or a table of paths")
    with path.open("rb") as raw:
        start = raw.read(5)
    if path.suffix.lower() in (".parquet", ".pq") or start == b"PAR1\x15":
        found = choose(Examples(path, asked, partial(parquet_rows, path), "row"))
        used = [name for name in dict.fromkeys([*found.columns, found.gold_column, FIELD]) if name is not None]
        names = () if found.columns.label is None else parquet_label_names(path, found.columns.label)
        return replace(found, rows=partial(parquet_rows, path, [*used, "answer_start"]), label_names=names)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        file: TextFile = open_sheet(path, asked)
        found = _of_table(file, choose)
    else:
        found = _of_text(file := TextFile.open(path, encoding), choose)
    return replace(found, remarks=(*found.remarks, *file.notes()))


def _of_text(file: TextFile, choose: _Chooser) -> Examples:
    path, suffix, asked = file.path, file.suffix, choose.asked
    if suffix == ".conllu":
        raise ValueError(f"{path} is a treebank: give it to `headwise roles` as --treebank")
    start = "".join("".join(islice(filter(str.strip, file.lines(longest=1000)), 3)).split())
    if suffix in (".jsonl", ".ndjson", ".json") or start.startswith(('{"', '[{"')):
        return choose(Examples(path, asked, *open_json(file)))
    if (conll := open_conll(file)) is not None:
        usual = Columns(asked.text or conll.word_column, asked.pair, asked.label or conll.names[-1])
        return choose(Examples(path, usual, conll.rows), conll.names)
    names_columns = any(name not in (None, NO_COLUMN) for name in asked)
    if suffix in (".csv", ".tsv", ".tab") or names_columns or looks_like_table(file, asked):
        return _of_table(file, choose)
    lines = Examples(path, Columns("text"), partial(_plain_rows, file), plain=file)
    return lines if choose.medium == "text" else choose(lines, ["text"])


def _plain_rows(file: TextFile) -> Rows:
    return ((number, {"text": line}) for number, line in enumerate(file.lines(), 1) if line.strip())


def _of_table(file: TextFile, choose: _Chooser) -> Examples:
    table = open_table(file, asked := choose.asked)
    remarks = () if table.has_header or asked.text else ("no header was found, so the first row is an example",)
    found = Examples(file.path, asked, table.rows, remarks=remarks)
    return choose(found, table.names, table.first_line - table.has_header)


def _with_text_columns(
    examples: Examples, names: Sequence[str], sample: Sequence[dict[str, Any]], nested: tuple[str, ...]
) -> Examples:
    asked, languages = examples.columns, nested or language_columns(names)
    if languages and asked.text is None and (nested or is_parallel(languages, names, sample)):
        asked = asked._replace(text=next((name for name in languages if simplify(name) != simplify(asked.label)), None))
    columns = choose_columns(names, asked, sample)
    if columns.text in languages:
        examples = replace(examples, languages=languages)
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
