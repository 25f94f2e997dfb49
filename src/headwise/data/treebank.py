"""Dependency treebanks in the CoNLL-U format."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from headwise.data.text import TextFile, existing_file, mistake, quote
from headwise.support.files import PathLike

_COLUMNS = 10
_NUMBER = re.compile(r"[0-9]{1,9}")
_NOT_A_WORD = re.compile(r"[0-9]+[-.][0-9]+")  # a multiword token such as 3-4, or an empty node such as 8.1
_RELATION = re.compile(r"[^\W_][\w:.+/@-]*")


class Word(NamedTuple):
    line: int
    form: str
    governor: int  # its place in the sentence, from 0; -1 for the root, or where none is given
    relation: str


Sentence = tuple[Word, ...]


@dataclass
class Treebank:
    """A checked file. Each iteration reads it again, so it is never held in memory."""

    file: TextFile
    count: int = 0

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Sentence]:
        words: list[Word] = []
        for line, text in enumerate(map(str.strip, self.file.lines()), 1):
            cells = [cell.strip() for cell in text.split("\t")] if "\t" in text else text.split()
            if not text or text.startswith("#") or _NOT_A_WORD.fullmatch(cells[0]):
                continue
            if len(cells) != _COLUMNS:
                raise self._mistake(line, f"CoNLL-U has {_COLUMNS} columns between tabs, and this has {len(cells)}")
            # The numbers mark sentences more surely than blank lines, which editors add and drop.
            if cells[0] == "1" and words:
                yield self._checked(words)
                words = []
            if cells[0] != str(len(words) + 1):
                raise self._mistake(line, f"expected word {len(words) + 1} of the sentence; got {quote(cells[0])}")
            words.append(self._word(line, cells[1], cells[6], cells[7]))
        if words:
            yield self._checked(words)

    def _word(self, line: int, form: str, head: str, relation: str) -> Word:
        if not form:
            raise self._mistake(line, "the word (column 2) is empty")
        if head == "_":
            return Word(line, form, -1, "_")
        if not _NUMBER.fullmatch(head):
            raise self._mistake(line, f"the head (column 7) must be a word's number, or 0; got {quote(head)}")
        if int(head) and not _RELATION.fullmatch(relation):
            raise self._mistake(line, f"the relation (column 8) must be a name such as det; got {quote(relation)}")
        return Word(line, form, int(head) - 1, relation.lower())

    def _checked(self, words: list[Word]) -> Sentence:
        for place, word in enumerate(words):
            if word.governor >= len(words) or word.governor == place:
                problem = f"the head is {word.governor + 1}, which is not another of the sentence's {len(words)} words"
                raise self._mistake(word.line, problem)
        return tuple(words)

    def _mistake(self, line: int, problem: str) -> ValueError:
        return mistake(self.file.path, line, f"{problem}: mend the line, or remove its sentence")


def read_treebank(path: PathLike, encoding: str | None = None) -> Treebank:
    """Open and check a treebank. Words are syntactic ("don't" is "do" and "n't"); empty nodes are left out."""
    treebank = Treebank(TextFile.open(existing_file(path), encoding))
    parsed = False
    for sentence in treebank:
        treebank.count += 1
        parsed = parsed or any(word.governor >= 0 for word in sentence)
    if not parsed:
        raise ValueError(f"{treebank.file.path} has no dependencies: give a CoNLL-U file whose words have heads")
    return treebank
