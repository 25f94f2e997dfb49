"""Pairs of prompts to trace, each with the answer that its clean prompt should give."""

from typing import NamedTuple

from headwise.data.columns import simplify
from headwise.data.examples import cell_text, read_examples, spread
from headwise.support.files import PathLike


class Prompts(NamedTuple):
    clean: str
    corrupt: str
    answer: str
    against: str | None = None
    where: str = ""  # the file and line, to begin a message with


def read_prompts(path: PathLike, limit: int, encoding: str | None = None) -> tuple[list[Prompts], list[str]]:
    """From a table or JSON Lines with those four columns, the last optional; and notes for the user."""
    try:
        examples = read_examples(path, "clean", "corrupt", "answer", encoding)
    except ValueError as error:
        if "--text" not in str(error) and "--pair" not in str(error) and "--label" not in str(error):
            raise
        problem = str(error).rpartition(": ")[0]
        raise ValueError(f"{problem}: every row needs clean, corrupt and answer, and may have against") from None
    found: list[Prompts] = []
    for line, row in examples.rows():
        cells = {simplify(name): value for name, value in row.items()}
        with examples.blaming(line):  # an answer's leading space counts
            texts = ((cells.get(name), name) for name in Prompts._fields[:4])
            clean, corrupt, answer, against = (t if isinstance(t, str) else cell_text(t, name) for t, name in texts)
            if not (clean and corrupt and answer):
                raise ValueError("clean, corrupt or answer is empty: fill it in, or remove the row")
            if found and bool(against) != bool(found[0].against):
                raise ValueError("some rows have against and others do not: give it in all, or in none")
        found.append(Prompts(clean, corrupt, answer, against or None, f"{examples.path}, {examples.unit} {line}: "))
    notes = [f"using {limit:,} of {len(found):,} pairs, spread through the file"] * (limit < len(found))
    return list(spread(found, len(found), limit)), [*examples.remarks, *notes]
