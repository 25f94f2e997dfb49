"""CoNLL columns: a word and its tags on each line, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, islice

from headwise.data.records import Rows
from headwise.data.text import TextFile, mistake, quote, without_fences

_SUFFIXES = (".conll", ".conll03", ".iob", ".iob2", ".bio")
_TAG = re.compile(r"O|[BIESLU](?:-\S+)?", re.IGNORECASE)
_PREAMBLE = re.compile(r"#\s|(?:word|token)s?\s.*(?:tag|label|ner)s?$", re.IGNORECASE)  # a comment or a header
_LOOK_AHEAD = 200
_MOST_COLUMNS = 32  # so that looking at a file of long lines takes little memory
_LONGEST_SENTENCE = 10_000  # words


@dataclass(frozen=True)
class Conll:
    file: TextFile
    names: tuple[str, ...]  # numbers, from 1
    word_column: str

    def rows(self) -> Rows:
        """A row a sentence, with a list in each column."""
        for is_filled, lines in groupby(_lines(self.file), lambda line: bool(line[1])):
            if not is_filled:
                continue
            words = list(islice(lines, _LONGEST_SENTENCE + 1))
            if len(words) > _LONGEST_SENTENCE:
                problem = f"this sentence has over {_LONGEST_SENTENCE:,} words: put a blank line after each sentence"
                raise mistake(self.file.path, words[0][0], problem)
            for number, cells in words:
                if len(cells) != len(self.names):
                    problem = f"{quote(' '.join(cells))} has {len(cells)} columns, and other words {len(self.names)}"
                    raise mistake(self.file.path, number, f"{problem}: mend the line or remove it")
            columns = zip(*(cells for _, cells in words), strict=True)
            yield words[0][0], dict(zip(self.names, map(list, columns), strict=True))


def open_conll(file: TextFile) -> Conll | None:
    """None unless its suffix says that it is one, or nearly all of its first lines end in an entity tag."""
    start = [(number, cells[:_MOST_COLUMNS]) for number, cells in islice(_lines(file), _LOOK_AHEAD)]
    rows = [cells for _, cells in start if cells]
    if not rows:
        return None
    width = Counter(map(len, rows)).most_common(1)[0][0]
    words = (cells for cells in rows if len(cells) == width > 1 and cells[0].count(" ") < 2)  # and not sentences
    tags = [cells[-1] for cells in words if _TAG.fullmatch(cells[-1])]
    is_tagged = len(tags) >= 0.75 * len(rows) and ("O" in tags or any("-" in tag for tag in tags))
    if not is_tagged and (file.suffix not in _SUFFIXES or width < 2):
        return None
    is_numbered = width > 2 and all(cells[0].isdecimal() for cells in rows)
    conll = Conll(file, tuple(str(place + 1) for place in range(width)), "2" if is_numbered else "1")
    lengths = [len(row["1"]) for _, row in islice(conll.rows(), _LOOK_AHEAD)]
    if len(lengths) > 3 and max(lengths) == 1:
        raise mistake(file.path, start[0][0], "a blank line follows every word: leave them only after sentences")
    return conll


def _lines(file: TextFile) -> Iterator[tuple[int, list[str]]]:
    """Each line's cells, with none for a break. Comments and a header are left out."""
    is_inside = False
    for number, line in enumerate(without_fences(file.lines()), 1):
        line = line.strip(" \t\n")
        cells = [cell for part in line.split("\t" if "\t" in line else " ") if (cell := part.strip())]
        if cells[:1] == ["-DOCSTART-"]:
            cells = []
        elif not is_inside and _PREAMBLE.match(line) and not _TAG.fullmatch(cells[-1]):
            continue
        is_inside = bool(cells)
        yield number, cells
