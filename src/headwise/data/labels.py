"""Labels as a file spells them, to a model's class ids."""

import re
from collections.abc import Mapping, Sequence

from headwise.data.columns import simplify
from headwise.data.text import quote


class LabelIds:
    """Matches ids and names. A name wins, so that classes called "1" to "5" are not taken for ids."""

    def __init__(self, label2id: Mapping[str, int], file_names: Sequence[str] = ()) -> None:
        self.exact = {str(name): int(number) for name, number in label2id.items()}
        self.loose: dict[str, set[int]] = {}
        for name, number in self.exact.items():
            # Punctuation is kept: "-1" and "1", or "B+" and "B-", are different classes.
            self.loose.setdefault(_loosen(name), set()).add(number)
        # A file that names its own ids may number the same classes in another order than the model.
        matched = [self._by_name(name) for name in file_names]
        self.file_ids = matched if None not in matched else []

    def __call__(self, label: str) -> int:
        whole = re.fullmatch(r"\+?(\d{1,9})(?:[.,]0*)?", label)
        number = int(whole[1]) if whole else {"false": 0, "true": 1}.get(simplify(label))
        if whole and number is not None and number < len(self.file_ids):
            found = self.file_ids[number]
        else:
            found = self._by_name(str(number) if whole else label)
        numerals = any(name.isdecimal() for name in self.exact)
        if found is None and number in self.exact.values() and (not numerals if whole else len(self.exact) == 2):
            found = number
        if found is None:
            classes = sorted(self.exact.items(), key=lambda item: item[1])
            listed = ", ".join(name if numerals else f"{number} or {name}" for name, number in classes[:12])
            more = " ..." if len(classes) > 12 else ""
            raise ValueError(f"the model has no class {quote(label)}: use {listed}{more}; or pass --label none")
        return found

    def _by_name(self, name: str) -> int | None:
        similar = self.loose.get(_loosen(name), set())
        return self.exact.get(name, next(iter(similar)) if len(similar) == 1 else None)


def _loosen(name: str) -> str:
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", name.strip().casefold())
