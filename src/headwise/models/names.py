"""Heads and their names. This imports no framework, as the viewer shows plain arrays without one."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import total_ordering

_NAME = re.compile(r"(?:(.+)\.)?([0-9]+)\.([0-9]+)")


@total_ordering
@dataclass(frozen=True, eq=False, repr=False)
class Head:
    """One attention head. It equals its name, so either serves as a key. Pruning never renumbers it."""

    stack: str  # "" in a model with one stack
    layer: int
    index: int

    @property
    def name(self) -> str:
        return f"{self.stack}.{self.layer}.{self.index}" if self.stack else f"{self.layer}.{self.index}"

    def __str__(self) -> str:
        return self.name

    def __format__(self, spec: str) -> str:
        return format(self.name, spec)

    def __repr__(self) -> str:
        return f"<Head {self.name}>"

    def __eq__(self, other: object) -> bool:
        return self.name == str(other) if isinstance(other, Head | str) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.name)

    def __lt__(self, other: "Head") -> bool:
        return (self.stack, self.layer, self.index) < (other.stack, other.layer, other.index)


HeadLike = Head | str
Heads = HeadLike | Iterable[HeadLike]


def parse_head(head: object) -> Head:
    """A Head, or the one with a name such as "5.3" or "cross.5.3"."""
    if isinstance(head, Head):
        return head
    if not isinstance(head, str):
        hint = " (as a number, 7.10 would be 7.1)" if isinstance(head, float) else ""
        raise TypeError(f'a head is a Head or a name in quotes, such as "7.10", got {head!r}{hint}')
    match = _NAME.fullmatch(head.strip())
    if match is None:
        raise ValueError(f'there is no head {head!r}: a name is "layer.head", such as "5.3" or "cross.5.3"')
    return Head(match[1] or "", int(match[2]), int(match[3]))


def choose_heads(present: Sequence[Head], heads: Heads | None) -> list[Head]:
    """Those of `present` that `heads` names, in the order given and without repeats. None means all.

    A * stands for anything: "5.*" is layer 5.
    """
    if heads is None:
        return list(present)
    known = set(present)
    chosen: list[Head] = []
    for wish in [heads] if isinstance(heads, str) or not isinstance(heads, Iterable) else heads:
        if isinstance(wish, str) and "*" in wish:
            found = [head for head in present if fnmatchcase(head.name, wish.strip())]
        else:
            found = list({parse_head(wish)} & known)
        if not found:
            raise ValueError(f"there is no head {str(wish)!r}: {_describe(present)}")
        chosen += found
    return list(dict.fromkeys(chosen))


def split_names(text: str) -> list[str]:
    """The names in a flag such as "4.11, 5.*", checked for their form."""
    if not (names := text.replace(",", " ").split()):
        raise ValueError('--heads is empty: name some, as in "4.11,5.*", or leave it out for all')
    return [name if "*" in name else parse_head(name).name for name in names]


def stack_kind(stack: str) -> str:
    """The end of a stack's name, which is "encoder", "decoder" or "cross" where those apply."""
    return stack.rpartition(".")[2]


def is_vision_stack(stack: str) -> bool:
    """Of a model that has towers for both text and images."""
    return any(word in stack for word in ("vision", "visual", "image"))


def _describe(heads: Sequence[Head]) -> str:
    if not heads:
        return "every head has been removed"
    stacks = [[head for head in heads if head.stack == stack] for stack in dict.fromkeys(h.stack for h in heads)]
    spans = ", ".join(f"{min(stack)} to {max(stack)}" for stack in stacks)
    return f"the {len(heads)} heads here run from {spans}, less any that were removed or left out"
