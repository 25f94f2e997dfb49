"""Run inputs through a model, and tally each attention module as it is called."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headwise.analysis.recording import watching, without_task_head
from headwise.analysis.roles.detectors import DESCRIPTIONS, POSITIONAL, RESTING, Detector, Marks
from headwise.analysis.roles.probes import Row
from headwise.analysis.roles.result import Roles
from headwise.analysis.roles.syntax import Relations, SyntaxTally
from headwise.analysis.roles.tallies import Tally, key_positions, widened
from headwise.data.batches import decoder_start
from headwise.models.heads import attention_sites
from headwise.models.names import Head, stack_kind
from headwise.models.structure import Site
from headwise.nn.observers import Pass

_TOKENS_AT_ONCE = 512
_MOST_WAITING = 1 << 15  # tokens held back until others of their length arrive


class Survey:
    """No map outlives the call of its module."""

    def __init__(self, model: nn.Module, heads: Sequence[Head]) -> None:
        self.model, self.heads = model, heads
        self.sites = [site for site in attention_sites(model) if not set(heads).isdisjoint(site.heads)]
        self.relations = Relations()
        self.tallies = {site.path: Tally() for site in self.sites}
        self.syntax = {site.path: SyntaxTally(self.relations) for site in self.sites}
        self.device = next(model.parameters()).device
        self._latest_position: Tensor | None = None

    def run_batch(self, batch: Mapping[str, Any]) -> None:
        """Positional roles, on the model's own keyword arguments."""
        inputs = {name: value.to(self.device) if isinstance(value, Tensor) else value for name, value in batch.items()}
        self._run(partial(self.model, **inputs), POSITIONAL, {}, {})

    def run_rows(self, rows: Iterable[Row], detectors: Sequence[Detector] = ()) -> None:
        """With no detectors, the rows are treebank sentences."""
        config = getattr(self.model, "config", None)
        for group in _of_equal_length(rows):
            marks = {name: torch.tensor([row[name] for row in group], device=self.device) for name in group[0]}
            inputs: Marks = {name: marks.pop(name) for name in ("input_ids", "token_type_ids") if name in marks}
            decoder_marks = marks
            if not hasattr(config, "model_type"):
                self._run(partial(self.model, inputs["input_ids"]), detectors, marks, marks)
                continue
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
            if getattr(config, "is_encoder_decoder", False):
                # The decoder reads the same text, one step behind its start token.
                inputs["decoder_input_ids"] = _after(decoder_start(self.model), inputs["input_ids"])
                decoder_marks = {name: _after(-1, mark) for name, mark in marks.items()}
            self._run(partial(self.model, **inputs), detectors, marks, decoder_marks)

    def roles(self) -> Roles:
        names = [head.name for head in self.heads]
        roles = Roles({name: {} for name in names}, {name: {} for name in names}, {name: [] for name in names})
        order = {role: place for place, role in enumerate(DESCRIPTIONS)}
        roles.relations = self.relations.summary()
        for site in self.sites:
            findings = [*self.tallies[site.path].findings(), *self.syntax[site.path].findings()]
            findings.sort(key=lambda finding: order.get(finding.role, len(order)))
            for index, head in enumerate(site.heads):
                if head.name not in roles.heads:
                    continue
                if not all(finding.score[index].isfinite() for finding in findings):
                    raise ValueError(f"head {head} has weights that are not numbers: check the inputs, or use float32")
                roles.heads[head.name] = {finding.role: float(finding.score[index]) for finding in findings}
                roles.baselines[head.name] = {finding.role: float(finding.baseline[index]) for finding in findings}
                ranked = sorted((part.role in RESTING, -float(part.strength[index]), part.role) for part in findings)
                earned = [role for _, weakness, role in ranked if weakness < 0]
                # Any other role says more than the distance that comes with it.
                roles.labels[head.name] = earned or self.tallies[site.path].reach(index)
        return roles

    def _run(self, forward: Callable[[], Any], detectors: Sequence[Detector], marks: Marks, decoder: Marks) -> None:
        self._latest_position = None

        def see(site: Site, seen: Pass) -> None:
            side = stack_kind(site.stack)
            queries, keys = decoder if side in ("decoder", "cross") else marks, decoder if side == "decoder" else marks
            aligned = side != "cross" and seen.q.shape[-2] == seen.k.shape[-2]
            if seen.q.numel() and seen.k.numel():
                self._add(site, widened(seen), detectors, queries, keys, aligned)

        with watching(self.model, see), without_task_head(self.model):
            forward()

    def _add(
        self, site: Site, seen: Pass, detectors: Sequence[Detector], queries: Marks, keys: Marks, aligned: bool
    ) -> None:
        key_position = key_positions(seen)
        query_position = torch.arange(seen.q.shape[-2], device=key_position.device).expand(len(key_position), -1)
        if aligned:
            query_position = self._latest_position = key_position
        elif self._latest_position is not None and self._latest_position.shape == query_position.shape:
            # Only the self attention just before it knows which of cross attention's queries are padding.
            query_position = self._latest_position.to(key_position.device)
        if site.path not in self.tallies:
            return
        ends = ((queries, query_position), (keys, key_position))
        if any(mark.shape != position.shape for marks, position in ends for mark in marks.values()):
            if any(mark.shape == key_position.shape[::-1] != key_position.shape for mark in keys.values()):
                raise ValueError(
                    f"{type(self.model).__name__} takes its input as [length, batch], not [batch, length]: "
                    "wrap it in a module that transposes the ids, or give batches of its keyword arguments"
                )
            # This module's positions are not the tokens, as when a model pools them or adds its own.
            detectors = [detector for detector in detectors if detector in POSITIONAL]
            queries = keys = {}
        elif not detectors and aligned:
            self.syntax[site.path].add(seen, {name: mark.to(seen.q.device) for name, mark in keys.items()})
        if POSITIONAL[0] in detectors:
            self.tallies[site.path].add_spread(seen, query_position >= 0, aligned)
        if usable := [detector for detector in detectors if aligned or detector.crosses]:
            self.tallies[site.path].add(seen, usable, _placed(queries, query_position), _placed(keys, key_position))


def _placed(marks: Marks, position: Tensor) -> Marks:
    return {"position": position, **{name: mark.to(position.device) for name, mark in marks.items()}}


def _after(first: int, rest: Tensor) -> Tensor:
    return nn.functional.pad(rest[:, :-1], (1, 0), value=first)


def _of_equal_length(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Batches that need no padding, so that any model can take them."""
    waiting: dict[tuple[int, int], list[Row]] = defaultdict(list)
    held = 0
    for row in rows:
        length = len(row["input_ids"])
        if not length:
            continue
        kind = (length, len(row))
        waiting[kind].append(row)
        held += length
        if length * (len(waiting[kind]) + 1) > _TOKENS_AT_ONCE or held > _MOST_WAITING:
            held -= length * len(waiting[kind])
            yield waiting.pop(kind)
    yield from waiting.values()
