"""Head names, read without importing torch."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

_NAME = re.compile(r"(?:(.+)\.)?(\d+)\.(\d+)")


class Place(NamedTuple):
    """Where a head stands in the grid. The stack is "" when a model has only one."""

    stack: str
    layer: int
    head: int

    @property
    def kind(self) -> str:
        """The end of the stack's name, which is "encoder", "decoder" or "cross" where those apply."""
        return self.stack.rpartition(".")[2]

    def __str__(self) -> str:
        return f"{self.stack}.{self.layer}.{self.head}" if self.stack else f"{self.layer}.{self.head}"


def place_of(head: object) -> Place:
    """The place of a `Head`, or of a name such as "5.3" or "cross.5.3"."""
    name = getattr(head, "name", head)
    if not isinstance(name, str):
        raise TypeError(f'a head is a Head or a name in quotes, such as "7.10", not {type(head).__name__} {head!r}')
    match = _NAME.fullmatch(name.strip())
    if match is None:
        raise ValueError(f'a head\'s name is "layer.head", such as "5.3" or "cross.5.3", not {name!r}')
    return Place(match[1] or "", int(match[2]), int(match[3]))


def choose_heads(places: Sequence[Place], heads: Any) -> list[Place]:
    """Those of `places` that `heads` names, in the order asked for. A * stands for anything: "5.*" is layer 5."""
    if heads is None:
        return list(places)
    one = isinstance(heads, str) or hasattr(heads, "name") or not isinstance(heads, Iterable)
    chosen: list[Place] = []
    for head in [heads] if one else heads:
        pattern = head.strip() if isinstance(head, str) and "*" in head else str(place_of(head))
        found = [place for place in places if fnmatchcase(str(place), pattern)]
        if not found:
            raise ValueError(f"there is no head {pattern}: the heads here run from {places[0]} to {places[-1]}")
        chosen += found
    if not chosen:
        raise ValueError("heads is empty: name at least one head, or leave it out to see all")
    return list(dict.fromkeys(chosen))


def split_names(text: str) -> list[str]:
    """The names in "4.11, 5.*", checked for their form."""
    return [name if "*" in name else str(place_of(name)) for name in text.replace(",", " ").split()]
