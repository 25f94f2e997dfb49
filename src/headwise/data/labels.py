"""Labels as a file spells them, to a model's class ids or to scores."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence

from headwise.data.text import quote


class LabelIds:
    """Matches ids and names. A name wins, so that classes called "1" to "5" are not taken for ids."""

    def __init__(self, label2id: Mapping[str, int], file_names: Sequence[str] = ()) -> None:
        self.exact = {str(name): int(number) for name, number in label2id.items()}
        self.has_numerals = any(_whole_number(name) is not None for name in self.exact)
        self.loose: dict[str, set[int]] = {}
        self.synonyms: dict[str, set[int]] = {}
        for name, number in self.exact.items():
            # Punctuation is kept: "-1" and "1", or "B+" and "B-", are different classes.
            self.loose.setdefault(_loosen(name), set()).add(number)
        for name, number in self.exact.items():  # ImageNet's names list synonyms, as in "tabby, tabby cat"
            for synonym in name.split(", "):
                self.synonyms.setdefault(_loosen(synonym), set()).add(number)
        # A file that names its own ids may number the same classes in another order than the model.
        matched = [self._by_name(name) for name in file_names]
        self.file_ids = matched if None not in matched else []

    def __call__(self, label: str) -> int:
        number = _whole_number(label)
        if number is None:
            found = self._by_name(label)
            if found is None and len(self.exact) == 2:
                found = {"false": 0, "true": 1}.get(_loosen(label))
        elif 0 <= number < len(self.file_ids):
            found = self.file_ids[number]
        elif self.has_numerals:
            found = self.exact.get(label, self.exact.get(str(number)))
        else:
            found = number if number in self.exact.values() else None
        if found is None:
            classes = sorted(self.exact.items(), key=lambda item: item[1])
            listed = ", ".join(name if self.has_numerals else f"{number} or {name}" for name, number in classes[:12])
            more = " ..." if len(classes) > 12 else ""
            raise ValueError(f"the model has no class {quote(label)}: use {listed}{more}; or pass --label none")
        return found

    def _by_name(self, name: str) -> int | None:
        similar = self.loose.get(_loosen(name)) or self.synonyms.get(_loosen(name), set())
        return self.exact.get(name, next(iter(similar)) if len(similar) == 1 else None)


def score_of(value: object) -> float | None:
    """A finite number, with a decimal point or comma; or true or false. None for anything else."""
    text = unicodedata.normalize("NFKC", str(value)).strip().casefold().replace("\u2212", "-").replace(",", ".")
    try:
        score = float({"true": "1", "false": "0"}.get(text, text))
    except ValueError:
        return None
    return score if math.isfinite(score) else None


def _whole_number(label: str) -> int | None:
    """As spreadsheets write them too: 1.0, 1,00 or 1E+00. But 1,000 and 1.000 may be a thousand."""
    if not re.fullmatch(r"[+-]?\d{1,9}([.,](0{0,2}|0{4,20}))?([eE][+-]?\d{1,2})?", label):
        return None
    number = float(label.replace(",", "."))
    return int(number) if number.is_integer() else None


def _loosen(name: str) -> str:
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", unicodedata.normalize("NFKC", name).strip().casefold())
