"""Head names, read without importing torch."""

import re
from typing import NamedTuple

_NAME = re.compile(r"(?:(.+)\.)?(\d+)\.(\d+)")


class Place(NamedTuple):
    """Where a head stands in the grid. The stack is "" when a model has only one."""

    stack: str
    layer: int
    head: int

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
