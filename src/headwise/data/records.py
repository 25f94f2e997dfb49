"""Files whose rows name their own fields: JSON Lines, JSON and Parquet."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

from headwise.data.chats import is_chat
from headwise.data.columns import lists_texts
from headwise.data.text import LONGEST_HELD, TextFile, mistake, quote, without_fences
from headwise.support.extras import require

Rows = Iterator[tuple[int, dict[str, Any]]]

_VALUE = re.compile(r"[^\s,]")


def open_json(file: TextFile) -> tuple[Callable[[], Rows], str]:
    """Its rows, and what a row is called. JSON Lines is read as a stream, and any other JSON whole."""
    path, unit = file.path, "item"
    with suppress(ValueError, StopIteration):  # the first line may be only the start of a value
        unit = "item" if isinstance(next(_lines(file))[1], list) else "line"
    values = partial(_lines, file) if unit == "line" else partial(enumerate, _items(file), 1)
    match [value for _, value in islice(values(), 2)]:
        case [value, *_] if _is_squad(value):
            return lambda: _questions(path, (value for _, value in values())), "question"
        case [dict(fields)] if rows := _rows_of_columns(path, fields):
            values, unit = partial(enumerate, rows, 1), "item"
    return lambda: ((number, _as_row(value, path, number, unit)) for number, value in values()), unit


def _lines(file: TextFile) -> Iterator[tuple[int, Any]]:
    lines = enumerate(without_fences(file.lines()), 1)
    return ((line, value) for line, text in lines for value in _decoded(file.path, text, line))


def _items(file: TextFile) -> list[Any]:
    text = io.StringIO()
    for piece in without_fences(file.lines(1 << 16)):
        if text.write(piece) and text.tell() > LONGEST_HELD:
            raise ValueError(f"{file.path} is past JSON's limit of {LONGEST_HELD:,} characters: write JSON Lines")
    values = _decoded(file.path, re.sub(r",\s*]\s*$", "]", text.getvalue()), 1)  # a comma may end the rows
    return [item for value in values for item in (value if isinstance(value, list) else [value])]


def _decoded(path: Path, text: str, line: int) -> list[Any]:
    """There may be several values, as `jq` prints them."""
    decoder, values, place = json.JSONDecoder(object_pairs_hook=_unique_keys), [], 0
    try:
        while found := _VALUE.search(text, place):
            value, place = decoder.raw_decode(text, place := found.start())
            values.append(value)
    except json.JSONDecodeError as error:
        # A trailing comma is noticed only at the bracket after it, and a cut only at the end.
        before = text[: error.pos].rstrip() if text[error.pos : error.pos + 1] in "]}" else text[: error.pos]
        raise mistake(path, line + before.count("\n"), f"this is not JSON ({error.msg}): mend it") from None
    except (ValueError, RecursionError) as error:
        raise mistake(path, line + text.count("\n", 0, place), f"{error}: mend the JSON that starts here") from None
    return values


def _as_row(value: Any, path: Path, number: int, unit: str) -> dict[str, Any]:
    if not isinstance(value, dict | str):
        raise mistake(path, number, f'{quote(value)} is not an example: write it as {{"text": "..."}}', unit)
    return value if isinstance(value, dict) else {"text": value}


def _rows_of_columns(path: Path, fields: dict[str, Any]) -> list[Any]:
    """A file's only object may hold a list for each column. There are no rows if it is one example."""
    columns = {name: each for name, each in fields.items() if isinstance(each, list) and not is_chat(each)}
    if not lists_texts(fields, columns):
        return []
    if len(set(map(len, columns.values()))) > 1:
        raise ValueError(f"{path} has lists of different lengths: give every column a value for each example")
    rows = zip(*columns.values(), strict=True)  # one list of objects, as in {"data": [...]}, holds the rows themselves
    return [row[0] if list(map(type, row)) == [dict] else dict(zip(columns, row, strict=True)) for row in rows]


def _questions(path: Path, parts: Iterable[Any]) -> Rows:
    """SQuAD's articles and their paragraphs, as a row a question."""
    number = 0
    try:
        for article in (article for part in parts for article in part.get("data", [part])):
            for paragraph in article.get("paragraphs", [article]):
                for each in paragraph.get("qas", [paragraph]):
                    found = {"question": each["question"], "context": paragraph["context"]}
                    yield (number := number + 1), found | {"answers": each.get("answers")}
    except (KeyError, TypeError, AttributeError):
        problem = 'in SQuAD\'s format each paragraph has a "context" and "qas", and each of those a "question"'
        raise mistake(path, number + 1, f"{problem}: mend this one", "question") from None


def _is_squad(value: Any) -> bool:
    """A whole file of it, or one article."""
    match value:
        case {"data": [{"question": _, "context": _}, *_]}:
            return True
        case {"data": [{"paragraphs": [*paragraphs]}, *_]} | {"paragraphs": [*paragraphs]}:
            return any(isinstance(each, dict) and "qas" in each for each in paragraphs)
    return False


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields and fields[key] != value:
            raise ValueError(f"the key {quote(key)} has two values")
        fields[key] = value
    return fields


def parquet_rows(path: Path, columns: Sequence[str] | None = None) -> Rows:
    with _parquet(path) as file:
        numbers = count(1)
        for batch in file.iter_batches(batch_size=256, columns=columns, use_threads=False):
            for values in zip(*map(_python_values, batch.columns), strict=True):
                yield next(numbers), _unique_keys(list(zip(batch.schema.names, values, strict=True)))


def _python_values(column: Any) -> list[Any]:
    """Values that Python cannot hold, such as nanoseconds, become their type, and fail only if they are used."""
    try:
        return column.to_pylist()
    except (ValueError, OverflowError):
        return [column.type] * len(column)


def parquet_label_names(path: Path, column: str) -> tuple[str, ...]:
    """The names that the `datasets` library stores for a column of label ids, if any."""
    with _parquet(path) as file:
        stored = (file.schema_arrow.metadata or {}).get(b"huggingface", b"{}")
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        feature = json.loads(stored)["info"]["features"][column]
        return tuple(str(name) for name in feature.get("feature", feature)["names"])
    return ()


@contextmanager
def _parquet(path: Path) -> Iterator[Any]:
    arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except (arrow.ArrowException, OSError, ValueError) as error:
        raise ValueError(f"{path} is damaged or is not Parquet ({quote(str(error))}): write it again") from None
