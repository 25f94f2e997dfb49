"""Files whose rows name their own fields: JSON Lines, JSON and Parquet."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from headwise.data.text import TextFile, mistake, quote, without_fences
from headwise.support.extras import require

Rows = Iterator[tuple[int, dict[str, Any]]]


def json_rows(file: TextFile) -> Rows:
    """Objects one to a line, or spread over lines, or in one array; a bare string is a text. Read one at a time."""
    decoder = json.JSONDecoder(object_pairs_hook=_unique_keys)
    pieces = without_fences(file.lines(longest=1 << 16))
    pending, place, line, started, in_array = "", 0, 1, False, False
    while True:
        while place < len(pending) and (pending[place] in " \t\n,]" or (pending[place] == "[" and not started)):
            line += pending[place] == "\n"
            if pending[place] in "[]":
                started, in_array = True, pending[place] == "["
            place += 1
        try:
            value, end = decoder.raw_decode(pending, place)
        except json.JSONDecodeError as error:
            # No token spans lines, so more text can help only if the error is on the unfinished last line.
            more = "" if "\n" in pending[error.pos :] else _at_least(pieces, len(pending) - place)
            if more:
                pending, place = pending[place:] + more, 0
                continue
            if place < len(pending):
                problem = f"this is not JSON ({error.msg}): write one whole object a line"
            elif in_array:
                problem = "the file ends before its array does: write it again, or add the ]"
            else:
                return
            raise mistake(file.path, line, problem) from None
        except (ValueError, RecursionError) as error:
            raise mistake(file.path, line, f"{error}: mend this object or remove it") from None
        if not isinstance(value, dict | str):
            raise mistake(file.path, line, f'{quote(value)} is not an example: write it as {{"text": "..."}}')
        yield line, value if isinstance(value, dict) else {"text": value}
        line += pending.count("\n", place, end)
        place, started = end, True


def with_questions(path: Path, rows: Rows) -> Rows:
    """SQuAD's one object, of articles and their paragraphs, as a row a question. Other rows pass as they are."""
    number = 0
    for line, row in rows:
        if not is_squad(row):
            yield line, row
            continue
        try:
            for article in row.get("data", [row]):
                for paragraph in article.get("paragraphs", [article]):
                    for each in paragraph.get("qas", [paragraph]):
                        found = {"question": each["question"], "context": paragraph["context"]}
                        yield (number := number + 1), found | {"answers": each.get("answers")}
        except (KeyError, TypeError, AttributeError):
            problem = 'in SQuAD\'s format each paragraph has a "context" and "qas", and each of those a "question"'
            raise mistake(path, number + 1, f"{problem}: mend this one", "question") from None


def is_squad(row: dict[str, Any]) -> bool:
    """A whole file of it, or one article."""
    articles = row.get("data", [row] if "paragraphs" in row else None)
    first = articles[0] if isinstance(articles, list) and articles else None
    if not isinstance(first, dict):
        return False
    paragraphs = first["paragraphs"] if isinstance(first.get("paragraphs"), list) else []
    return any(isinstance(each, dict) and "qas" in each for each in paragraphs) or {"question", "context"} <= set(first)


def _at_least(pieces: Iterator[str], size: int) -> str:
    """Doubling what is pending keeps the time linear for an object that spans many lines."""
    taken = []
    for piece in pieces:
        taken.append(piece)
        size -= len(piece)
        if size < 0:
            break
    return "".join(taken)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields and fields[key] != value:
            raise ValueError(f"the key {quote(key)} has two values")
        fields[key] = value
    return fields


def parquet_rows(path: Path, columns: Sequence[str] | None = None) -> Rows:
    with _parquet(path) as file:
        number = 0
        for batch in file.iter_batches(batch_size=256, columns=columns, use_threads=False):
            for values in zip(*map(_python_values, batch.columns), strict=True):
                number += 1
                try:
                    row = _unique_keys(list(zip(batch.schema.names, values, strict=True)))
                except ValueError as error:
                    raise mistake(path, number, f"{error}: rename one of the columns", "row") from None
                yield number, row


def _python_values(column: Any) -> list[Any]:
    """What Python cannot hold, such as nanoseconds, stands as its type: it is a mistake only if the column is used."""
    try:
        return column.to_pylist()
    except UnicodeError:
        raise
    except (ValueError, OverflowError):
        return [column.type] * len(column)


def parquet_label_names(path: Path, column: str) -> tuple[str, ...]:
    """The names that the `datasets` library stores for a column of label ids, if any."""
    with _parquet(path) as file:
        stored = (file.schema_arrow.metadata or {}).get(b"huggingface", b"{}")
    try:
        feature = json.loads(stored)["info"]["features"][column]
        return tuple(str(name) for name in feature.get("feature", feature)["names"])
    except (ValueError, LookupError, TypeError, AttributeError):
        return ()


@contextmanager
def _parquet(path: Path) -> Iterator[Any]:
    arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except (arrow.ArrowException, OSError, UnicodeError) as error:
        raise ValueError(f"{path} is damaged or is not Parquet ({quote(str(error))}): write it again") from None
