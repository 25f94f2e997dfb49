"""Which columns hold the text, its pair and the label."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from headwise.data.text import quote

NO_COLUMN = "none"

# Names as `simplify` leaves them.
_PAIRS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("sentencea", "sentenceb"),
    ("text", "textpair"),
    ("text", "pair"),
    ("1string", "2string"),
    ("question", "sentence"),
    ("question", "passage"),
    ("question", "context"),
    ("query", "passage"),
)
# Each kind has its sure names, then the names that count only where there is no sure one.
_TEXTS = (
    {"text", "sentence", "tokens", "words"},
    {"texts", "sentences", "content", "review", "comment", "tweet", "message", "body", "document", "article"}
    | {"dialogue", "input", "inputs", "inputtext", "sourcetext", "prompt", "question", "query", "passage", "utterance"},
    {"source", "src"},
)
_LABELS = (
    {"label", "labels", "goldlabel", "nertags"},
    {"class", "target", "targets", "targettext", "tgt", "category", "sentiment", "tags", "intent", "isduplicate"}
    | {"quality", "labeltext", "labelname", "labelid", "summary", "highlights", "output"},
)


class Columns(NamedTuple):
    text: str | None = None
    pair: str | None = None
    label: str | None = None


def simplify(name: object) -> str:
    """A name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", str(name).casefold())


def is_header(cells: Sequence[str], asked: Columns) -> bool:
    """Whether a row has the name of a text column. A word such as "question" counts only among other names."""
    names = _simple_names(cells)
    if asked.text is not None:
        return asked.text in cells or simplify(asked.text) in names - {""}
    return _has_sure_text(names) or (any(names & known for known in _TEXTS) and are_names(cells))


def header_strength(cells: Sequence[str]) -> int:
    """From 0 to 3, to tell a header from a title or a row that happens to hold the name of a text column."""
    names = _simple_names(cells)
    if len(names - {""}) < 2 or not are_names(cells):
        return 0
    return 2 * any(names & known for known in _LABELS) + _has_sure_text(names)


def are_names(cells: Sequence[str]) -> bool:
    return not any(simplify(cell).isdecimal() or _is_prose(cell) or cell.endswith((".", "!", "?")) for cell in cells)


def choose_columns(names: Sequence[str], asked: Columns, sample: Sequence[Mapping[str, Any]]) -> Columns:
    """Complete what was `asked`, from the columns' names or else from the first rows. Raises rather than guess."""
    text, pair, label = (_named(names, wish, flag) for wish, flag in zip(asked, Columns._fields, strict=True))
    taken = [name for name in (text, pair, label) if name is not None]
    if len(set(taken)) < len(taken):
        raise ValueError("--text, --pair and --label must name different columns")
    free = [name for name in names if name not in taken]
    if text is None:
        simple = {simplify(name) for name in free}
        both = next((both for both in _PAIRS if simple >= set(both)), None)
        if both is not None:
            text = _known(free, [{both[0]}], "text")
            pair = _known(free, [{both[1]}], "pair") if asked.pair is None else pair
        else:
            text = _known(free, _TEXTS, "text") or _only_prose(free, sample)
    if asked.label is None:
        label = _known([name for name in free if name not in (text, pair)], _LABELS, "label")
    return Columns(text, pair, label)


def _simple_names(cells: Sequence[str]) -> set[str]:
    return {simplify(cell) for cell in cells if len(cell) < 100}


def _has_sure_text(names: set[str]) -> bool:
    return bool(names & _TEXTS[0]) or any(names >= set(pair) for pair in _PAIRS)


def _named(names: Sequence[str], wish: str | None, flag: str) -> str | None:
    if wish is None or (wish == NO_COLUMN and flag != "text"):
        return None
    found = [name for name in names if name == wish]
    found = found or [name for name in names if simplify(name) == simplify(wish) != ""]
    if not found:
        raise ValueError(f"there is no column {quote(wish)}: give --{flag} one of {_listed(names)}")
    return _single(found, flag)


def _known(names: Sequence[str], tiers: Sequence[set[str]], flag: str) -> str | None:
    for known in tiers:
        if found := [name for name in names if simplify(name) in known]:
            return _single(found, flag)
    return None


def _single(found: list[str], flag: str) -> str:
    if len(set(found)) < len(found):
        raise ValueError(f"several columns are named {quote(found[0])}: rename all but one")
    if len(found) > 1:
        spare = "" if flag == "text" else f", or pass --{flag} {NO_COLUMN}"
        raise ValueError(f"the {flag} could be in any of the columns {_listed(found)}: choose one with --{flag}{spare}")
    return found[0]


def _only_prose(names: Sequence[str], sample: Sequence[Mapping[str, Any]]) -> str:
    prose = [name for name in names if 2 * sum(_is_prose(row.get(name)) for row in sample) > len(sample)]
    if len(prose) != 1:
        raise ValueError(f"cannot tell which column holds the text: give --text one of {_listed(names)}")
    return _single([name for name in names if name == prose[0]], "text")


def _is_prose(value: object) -> bool:
    return isinstance(value, str) and len(value.split(maxsplit=4)) >= 4


def _listed(names: Sequence[str]) -> str:
    return ", ".join(quote(name) for name in names[:20]) + (" ..." if len(names) > 20 else "")
