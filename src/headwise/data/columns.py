"""Which columns hold the text, its pair and the label."""

import re
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from headwise.data.chats import is_chat
from headwise.data.text import quote

NO_COLUMN = "none"
SURE_HEADER = 8  # the least `header_strength` of a row that is certainly a header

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
    ("query", "document"),
    ("query", "positive"),
    ("anchor", "positive"),
)
# Each kind has its sure names, then the names that count only where there is no sure one.
_TEXTS = (
    {"text", "sentence", "tokens", "words"},
    {"texts", "sentences", "content", "review", "comment", "tweet", "message", "body", "document", "article"}
    | {"dialogue", "input", "inputs", "inputtext", "sourcetext", "prompt", "question", "query", "passage", "utterance"},
)
_DOUBTFUL_TEXTS = {"source", "src"}  # these just as often name where a text came from
_OTHER_NAMES = {"id", "title", "headline", "description", "abstract", "opinion", "feedback", "post", "line", "phrase"}
_OTHER_NAMES |= {"remark", "remarks", "author"}
_LABELS = (
    {"label", "labels", "goldlabel", "nertags"},
    {"class", "target", "targets", "targettext", "tgt", "category", "sentiment", "tags", "intent", "isduplicate"}
    | {"quality", "labeltext", "labelname", "labelid", "summary", "highlights", "output"},
)
# Answers and scores. They count only beside a pair, and only for the models that can use them.
_GOLDS = (
    {"answers", "answer", "answertext"},
    {"score", "similarity", "similarityscore", "relatednessscore", "relevance"},
)
_KNOWN = _OTHER_NAMES.union(*_LABELS, *_GOLDS)
_SPELT_AS_NAME = re.compile(r"\w+_\w+|[a-z]+[A-Z]\w+")
_PROSE = 4  # words
NUMBER = re.compile(r"[\d\s.,:/+%$€£-]*")
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u9fff]")  # Thai, Japanese and Chinese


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
    return _has_sure_text(names) or (any(names & known for known in (*_TEXTS, _DOUBTFUL_TEXTS)) and are_names(cells))


def header_strength(cells: Sequence[str], rows: Sequence[Sequence[str]]) -> int:
    """How many signs there are that these cells name the rows under them, and are neither a title nor a row."""
    if not are_names(cells) or "".join(cells).count('"') % 2:  # an odd quote ends a cell of several lines
        return 0
    names, signs = _simple_names(cells), 0
    for cell, below in zip_longest(cells, list(zip_longest(*rows[:9], fillvalue=""))[: len(cells)], fillvalue=""):
        is_spelt = bool(_SPELT_AS_NAME.fullmatch(cell)) and not any(map(_SPELT_AS_NAME.fullmatch, below))
        signs += (simplify(cell) in _KNOWN or is_spelt) + bool(below and any((cell, *below)) and not _length(below))
    has_label = any(names & known for known in _LABELS)
    if len(names - {""}) > 1 and (_has_sure_text(names) or (has_label and is_header(cells, Columns()))):
        return SURE_HEADER + 4 * has_label + min(signs, 3)
    return 4 * bool(names & (_TEXTS[0] | _TEXTS[1])) + min(signs, 3)


def are_names(cells: Sequence[str]) -> bool:
    return not any(simplify(cell).isdecimal() or _is_prose(cell) or cell.endswith((".", "!", "?")) for cell in cells)


def lists_texts(fields: Mapping[str, Any], lists: Mapping[str, list[Any]]) -> bool:
    """Whether an object's `lists` hold many examples, and not one example's words, tags or answers."""
    are_words = all(isinstance(cell, str | int) and " " not in str(cell) for each in lists.values() for cell in each)
    is_tagged = are_words and _simple_names(list(lists)) & {"tokens", "words", "tags", "nertags"}
    others = {name: value for name, value in fields.items() if name not in lists}
    has_prose = any(map(_is_prose, others.values())) and not is_header(list(lists), Columns())
    return not (is_tagged or has_prose or is_header(list(others), Columns()))


def gold_column(names: Sequence[str], chosen: Columns) -> str | None:
    """The column of a question's answers, or of a pair's score."""
    free = [name for name in names if name not in chosen and chosen.pair is not None]
    return next((name for known in _GOLDS for name in free if simplify(name) in known), None)


def choose_columns(names: Sequence[str], asked: Columns, sample: Sequence[Mapping[str, Any]]) -> Columns:
    """Complete what was `asked`, from the columns' names and the first rows. Raises rather than guess."""
    text, pair, label = (_named(names, wish, flag) for wish, flag in zip(asked, Columns._fields, strict=True))
    taken = [name for name in (text, pair, label) if name is not None]
    if len(set(taken)) < len(taken):
        raise ValueError("--text, --pair and --label must name different columns")
    free = [name for name in names if name not in taken]
    if text is None:
        values = {name: [row[name] for row in sample if row.get(name) not in (None, "")] for name in free}
        worded = [name for name in free if _length(values[name]) or not values[name]]
        worded = worded if any(values[name] for name in worded) else free
        simple = {simplify(name) for name in worded}
        both = next((both for both in _PAIRS if simple >= set(both)), None)
        if both is not None:
            text = _known(free, [{both[0]}], "text")
            pair = _known(free, [{both[1]}], "pair") if asked.pair is None else pair
        else:
            text = _known(worded, _TEXTS[:1], "text") or _by_contents(worded, values)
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
    matches = ([name for name in names if simplify(name) in known] for known in tiers)
    return next((_single(found, flag) for found in matches if found), None)


def _single(found: list[str], flag: str) -> str:
    if len(set(found)) < len(found):
        raise ValueError(f"several columns are named {quote(found[0])}: rename all but one")
    if len(found) > 1:
        spare = "" if flag == "text" else f", or pass --{flag} {NO_COLUMN}"
        raise ValueError(f"the {flag} could be in any of the columns {_listed(found)}: choose one with --{flag}{spare}")
    return found[0]


def _by_contents(names: Sequence[str], values: Mapping[str, list[object]]) -> str:
    """Pick the text column where no name settles it: a chat, else a likely name, else the one column of prose."""
    if chats := [name for name in names if any(map(is_chat, values[name]))]:
        return _single(chats, "text")
    lengths = {name: _length(values[name]) for name in names}
    prose = [name for name in names if lengths[name] >= _PROSE]
    rivals = {name: length for name, length in lengths.items() if not any(simplify(name) in each for each in _LABELS)}

    def is_outdone(name: str) -> bool:
        return max(rivals.values()) > lengths[name]

    def is_category(name: str) -> bool:
        return lengths[name] < 2 or 2 * len(set(map(str, values[name]))) <= len(values[name])

    likely = [name for name in names if simplify(name) in _TEXTS[1] and not (is_category(name) and is_outdone(name))]
    sources = [name for name in names if simplify(name) in _DOUBTFUL_TEXTS and not is_outdone(name)]
    only = [name for name in names if lengths[name] and len(values) == 1]
    found = likely or [name for name in prose if name in rivals] or sources or prose or only
    if not found:
        raise ValueError(f"cannot tell which column holds the text: give --text one of {_listed(list(values))}")
    return _single(list(found), "text")


def _length(values: Sequence[object]) -> float:
    """The words in a typical value. A number has none."""
    return sorted(map(_words, values))[(len(values) - 1) // 2] if values else 0


def _words(value: object) -> int:
    if isinstance(value, list | dict):
        return int(not all(isinstance(part, int | float) for part in value))
    if not isinstance(value, str | bytes) or NUMBER.fullmatch(str(value)):
        return 0
    return len(value[:1000].split()) + len(_UNSPACED.findall(str(value[:1000]))) // 2


def _is_prose(value: object) -> bool:
    return _words(value) >= _PROSE


def _listed(names: Sequence[str]) -> str:
    return ", ".join(quote(name) for name in names[:20]) + (" ..." if len(names) > 20 else "")
