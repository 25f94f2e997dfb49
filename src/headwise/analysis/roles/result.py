"""What `find_roles` returns."""

from dataclasses import asdict, dataclass, field
from typing import Any

from headwise.analysis.roles.detectors import DESCRIPTIONS


@dataclass(repr=False)
class Roles:
    """Figures by head name, then by role. A role that was not measured for a head is absent."""

    heads: dict[str, dict[str, float]]
    baselines: dict[str, dict[str, float]]  # what chance would score
    labels: dict[str, list[str]]  # the roles in which a head clearly beats chance, the most telling first
    relations: dict[str, dict[str, float]] = field(default_factory=dict)  # count, best fixed offset and its baseline
    texts: int = 0  # or batches
    truncated: int = 0
    notes: list[str] = field(default_factory=list)  # what was cut or left out

    def top(self, role: str, count: int = 5) -> list[tuple[str, float]]:
        """The heads that score highest in a role, with their scores."""
        scores = [(head, figures[role]) for head, figures in self.heads.items() if role in figures]
        if not scores:
            measured = dict.fromkeys(name for figures in self.heads.values() for name in figures)
            raise ValueError(f"{role!r} was not measured: choose from {', '.join(measured)}")
        return sorted(scores, key=lambda pair: -pair[1])[:count]

    def describe(self, head: object) -> str:
        """A plain statement of what a head does."""
        name = str(head)
        if isinstance(head, float) or name not in self.heads:
            raise ValueError(f"there is no head {head!r}: give a name in quotes, such as {next(iter(self.heads))!r}")
        clauses = []
        for label in self.labels[name]:
            role = figure_of(label)
            clauses.append(f"{meaning(label)}: {self.heads[name][role]:.2f} against {self.baselines[name][role]:.2f}")
        return f"{name} " + ("; ".join(clauses) or "has no clear role")

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        return f"<Roles of {len(self.heads)} heads, {sum(map(bool, self.labels.values()))} labelled>"


def figure_of(label: str) -> str:
    """The figure that earns a label."""
    return "distance" if label in ("local", "distant") else label


def meaning(label: str) -> str:
    direction, _, relation = label.partition(":")
    if direction == "dep":
        return f"attends from a {relation} dependent to its governor"
    if direction == "gov":
        return f"attends from a governor to its {relation} dependent"
    return DESCRIPTIONS[label]
