"""Which columns hold the text, its pair and the label."""

import re
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

from headwise.data.chats import is_chat
from headwise.data.languages import language_columns
from headwise.data.media import medium_named
from headwise.data.text import quote

if TYPE_CHECKING:
    from headwise.models.tasks import Medium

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
_TRANSCRIPTS = (
    {"transcript", "transcription"},
    {"text", "sentence"},
    {"normalizedtext", "rawtext", "rawtranscription", "transcripts", "utterance", "reference", "target", "targettext"},
)
_KNOWN = _OTHER_NAMES.union(*_LABELS, *_GOLDS, _TRANSCRIPTS[0])
_SPELT_AS_NAME = re.compile(r"\w+_\w+|[a-z]+[A-Z]\w+")
_PROSE = 4  # words
NUMBER = re.compile(r"[\d\s.,:/+%$€£-]*")
UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u9fff]")  # Thai, Japanese and Chinese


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
    is_likely = any(names & known for known in (*_TEXTS, _DOUBTFUL_TEXTS)) or bool(language_columns(cells))
    return _has_sure_text(names) or (is_likely and are_names(cells))


def header_strength(cells: Sequence[str], rows: Sequence[Sequence[str]]) -> int:
    """How many signs there are that these cells name the rows under them, and are neither a title nor a row."""
    if not are_names(cells) or "".join(cells).count('"') % 2:  # an odd quote ends a cell of several lines
        return 0
    names, signs = _simple_names(cells), 0
    for cell, below in zip_longest(cells, list(zip_longest(*rows[:9], fillvalue=""))[: len(cells)], fillvalue=""):
        is_spelt = bool(_SPELT_AS_NAME.fullmatch(cell)) and not any(map(_SPELT_AS_NAME.fullmatch, below))
        signs += (simplify(cell) in _KNOWN or is_spelt) + bool(below and any((cell, *below)) and not _length(below))
        signs += bool(below) and all(map(medium_named, below))
    has_label = any(names & known for known in _LABELS)
    if len(names - {""}) > 1 and (_has_sure_text(names) or (has_label and is_header(cells, Columns()))):
        return SURE_HEADER + 4 * has_label + min(signs, 3)
    return 4 * bool(names & (_TEXTS[0] | _TEXTS[1])) + min(signs, 3)


def are_names(cells: Sequence[str]) -> bool:
    return not any(
        simplify(cell).isdecimal() or _is_prose(cell) or cell.endswith((".", "!", "?")) or medium_named(cell)
        for cell in cells
    )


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


def is_parallel(languages: Sequence[str], names: Sequence[str], sample: Sequence[Mapping[str, Any]]) -> bool:
    """Whether these columns hold the table's text. "HR" and "IT" may head others."""
    others = [name for name in names if name not in languages]
    lengths = {name: _length([row.get(name) for row in sample]) for name in names}
    return (
        not _has_sure_text(_simple_names(others)) and max([*languages, *others], key=lengths.__getitem__) in languages
    )


def file_columns(names: Sequence[str], sample: Sequence[Mapping[str, Any]], medium: "Medium | None") -> list[str]:
    """Those that mostly hold files of this medium, or of any."""

    def is_file(value: object) -> bool:
        found = medium_named(value.get("path") if isinstance(value, dict) else value)
        is_nameless = found is None and isinstance(value, dict) and isinstance(value.get("bytes"), bytes)
        return is_nameless or (found is not None and medium in (None, found))

    values = {name: [row[name] for row in sample if row.get(name) not in (None, "")] for name in names}
    found = [name for name in names if 2 * sum(map(is_file, values[name])) > len(values[name])]
    # Beside the files themselves, a data set often keeps the paths that they once had.
    return [name for name in found if isinstance(values[name][0], dict)] or found


def choose_file_columns(
    names: Sequence[str], asked: Columns, sample: Sequence[Mapping[str, Any]], medium: "Medium", *, transcripts: bool
) -> Columns:
    """The files as the text, and their transcripts or their classes as the label."""
    found = file_columns(names, sample, medium)
    if not (asked.text or found):
        raise ValueError(
            f"this model takes {medium}, and no column holds the paths of such files: give a table of paths or a "
            f"folder, or give --file one of {_listed(names)}"
        )
    file = _named(names, asked.text, "file") or _single(found, "file")
    if asked.label is not None and (label := _named(names, asked.label, "label")) != file:
        return Columns(file, None, label)
    free = [name for name in names if name not in (file, *found)]
    label = _known(free, _TRANSCRIPTS if transcripts else _LABELS, "label")
    worded = [name for name in free if _length([row.get(name) for row in sample]) > transcripts]
    if label is None and (transcripts or names[0] == "1"):  # with no header, the contents must tell
        label = _single(rest, "label") if (rest := free if names == ["1", "2"] else worded) else None
    return Columns(file, None, label)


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
        spare = "" if flag in ("text", "file") else f", or pass --{flag} {NO_COLUMN}"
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
    return len(value[:1000].split()) + len(UNSPACED.findall(str(value[:1000]))) // 2


def _is_prose(value: object) -> bool:
    return _words(value) >= _PROSE


def _listed(names: Sequence[str]) -> str:
    return ", ".join(quote(name) for name in names[:20]) + (" ..." if len(names) > 20 else "")
