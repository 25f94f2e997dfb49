"""What `prune_cache` did, and what it cost."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from headwise.compression.report import Change, cells, count_row, plain
from headwise.models.names import Head
from headwise.running.figures import Figure
from headwise.support.terminal import aligned, printable


class Recall(NamedTuple):
    """Of the facts that were stated between so many tokens before they were asked for."""

    nearest: int
    farthest: int
    facts: int
    figure: Figure  # in percent of them. Its examples are the texts


@dataclass(frozen=True, kw_only=True, repr=False)
class CacheReport:
    """Before is always the model with its whole cache."""

    kv_heads: Change[int]  # with a whole cache
    short_heads: list[Head]  # the query heads of the others
    first: int
    window: int
    scores: dict[Head, float]  # how much each head's key-value head needs its whole cache
    cache_bytes: dict[int, Change[int]]  # by the tokens of one text, as a fused decoder holds them while it generates
    perplexity: Figure | None  # None, like the next, if nothing was judged
    recall: Recall | None
    recall_by_distance: list[Recall]
    judged_on: str
    notes: list[str]

    @property
    def figures(self) -> tuple[Figure, ...]:
        return tuple(filter(None, (self.perplexity, self.recall and self.recall.figure)))

    def to_dict(self) -> dict[str, Any]:
        """Plain values, for JSON."""
        return {field.name: plain(getattr(self, field.name)) for field in fields(self)}

    def __repr__(self) -> str:
        return f"<CacheReport: {self.kv_heads.after} of {self.kv_heads.before} key-value heads keep their whole cache>"

    def __str__(self) -> str:
        rows = [("", "before", "after", ""), count_row("key-value heads with a whole cache", self.kv_heads)]
        for length, size in self.cache_bytes.items():
            ratio = f"{size.before / size.after:.2f} times less" if size.after < size.before else ""
            rows.append((f"MB of cache at {length:,} tokens", *cells(size, 1e-6), ratio))
        judged = [] if self.perplexity is None else [("perplexity", self.perplexity, "")]
        for recall in filter(None, [self.recall, *self.recall_by_distance]):
            name = "recall, %" if recall is self.recall else f"  from {recall.nearest:,} to {recall.farthest:,} back"
            judged.append((name, recall.figure, f"{recall.facts:,} facts in "))
        for name, figure, counted in judged:
            change = f"{figure.change}, on {counted}{figure.examples:,} texts"
            rows.append((name, *cells(Change(figure.before, figure.after)), change))
        lines = [f"The other heads hold their first {self.first} and last {self.window:,} tokens."] * bool(
            self.short_heads
        )
        lines += [f"Judged on {self.judged_on}."] * bool(self.judged_on) + self.notes
        return "\n".join([aligned(rows, ["left", "right", "right", "left"]), *map(printable, lines)])
