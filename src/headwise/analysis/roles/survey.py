"""Run inputs through a model, and tally each attention module as it is called."""

from collections.abc import Iterable, Sequence
from itertools import islice

import torch
from torch import Tensor, nn

from headwise.analysis.recording import watching, without_task_head
from headwise.analysis.roles.detectors import DESCRIPTIONS, POSITIONAL, RESTING, Detector, Facts
from headwise.analysis.roles.probes import Row
from headwise.analysis.roles.result import Roles
from headwise.analysis.roles.syntax import Relations, SyntaxTally
from headwise.analysis.roles.tallies import Tally, key_positions, widened
from headwise.data.batching import Batch, batched, piece_of
from headwise.models.adapters.tokens import decoder_start
from headwise.models.names import Head, stack_kind
from headwise.models.structure import Site
from headwise.nn.observers import Pass
from headwise.running.runner import Runner

_ARGUMENTS = ("input_ids", "token_type_ids", "attention_mask")
_TOKENS_AT_ONCE = 512
_ROWS_AT_ONCE = 256  # rows to gather, so that those of one length can share a batch


class Survey:
    """Tallies the chosen heads during each pass, so that no attention map has to be kept."""

    def __init__(self, runner: Runner, heads: Sequence[Head]) -> None:
        self.runner, self.heads = runner, heads
        self.sites = runner.sites_of(heads)
        self.relations = Relations()
        self.tallies = {site.path: Tally() for site in self.sites}
        self.syntax = {site.path: SyntaxTally(self.relations) for site in self.sites}
        self._latest_position: Tensor | None = None

    def run_batch(self, batch: Batch) -> None:
        """Positional roles, on the model's own arguments."""
        self._run(self.runner.prepare(batch), POSITIONAL, {}, {})

    def run_rows(self, rows: Iterable[Row], detectors: Sequence[Detector] = ()) -> None:
        """With no detectors, the rows are treebank sentences. Rows are never padded, so any model takes them."""
        pieces = (piece_of(row, pads=False) for row in rows if row["input_ids"])
        while some := list(islice(pieces, _ROWS_AT_ONCE)):
            for facts in batched(some, tokens=_TOKENS_AT_ONCE):
                inputs = {name: facts.pop(name) for name in _ARGUMENTS if name in facts}
                decoder_facts = facts
                if self.runner.has_decoder:  # which reads the same text, one step behind its start token
                    inputs["decoder_input_ids"] = _after(decoder_start(self.runner.model), inputs["input_ids"])
                    decoder_facts = {name: _after(-1, fact) for name, fact in facts.items()}
                self._run(self.runner.placed(self.runner.of_text(inputs)), detectors, facts, decoder_facts)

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
                # "local" and "distant" are given only to heads with no more specific role.
                roles.labels[head.name] = earned or self.tallies[site.path].reach(index)
        return roles

    def _run(self, batch: Batch, detectors: Sequence[Detector], facts: Facts, decoder: Facts) -> None:
        self._latest_position = None

        def see(site: Site, seen: Pass) -> None:
            side = stack_kind(site.stack)
            queries, keys = decoder if side in ("decoder", "cross") else facts, decoder if side == "decoder" else facts
            aligned = side != "cross" and seen.q.shape[-2] == seen.k.shape[-2]
            if seen.q.numel() and seen.k.numel():
                self._add(site, widened(seen), detectors, queries, keys, aligned)

        model, sites = self.runner.model, self.runner.sites
        with watching(model, sites, see), without_task_head(model, sites):
            self.runner.run(batch, with_labels=True)

    def _add(
        self, site: Site, seen: Pass, detectors: Sequence[Detector], queries: Facts, keys: Facts, aligned: bool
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
        queries, keys = self._after_prompt(queries, query_position), self._after_prompt(keys, key_position)
        ends = ((queries, query_position), (keys, key_position))
        if any(fact.shape != position.shape for facts, position in ends for fact in facts.values()):
            if any(fact.shape == key_position.shape[::-1] != key_position.shape for fact in keys.values()):
                raise ValueError(
                    f"{type(self.runner.model).__name__} takes its input as [length, batch], not [batch, length]: "
                    "wrap it in a module that transposes the ids, or give batches of its keyword arguments"
                )
            # This module's positions are not the tokens, as when a model pools them or adds its own.
            detectors = [detector for detector in detectors if detector in POSITIONAL]
            queries = keys = {}
        elif not detectors and aligned:
            self.syntax[site.path].add(seen, {name: fact.to(seen.q.device) for name, fact in keys.items()})
        if POSITIONAL[0] in detectors:
            self.tallies[site.path].add_spread(seen, query_position >= 0, aligned)
        if usable := [detector for detector in detectors if aligned or detector.crosses]:
            self.tallies[site.path].add(seen, usable, _placed(queries, query_position), _placed(keys, key_position))

    def _after_prompt(self, facts: Facts, position: Tensor) -> Facts:
        """Pad the facts with -1 for the tokens of a learnt prompt, as in prompt tuning."""
        extra = self.runner.prompt_length
        return {
            name: nn.functional.pad(fact, (extra, 0), value=-1) if fact.shape[1] + extra == position.shape[1] else fact
            for name, fact in facts.items()
        }


def _placed(facts: Facts, position: Tensor) -> Facts:
    return {"position": position, **{name: fact.to(position.device) for name, fact in facts.items()}}


def _after(first: int, rest: Tensor) -> Tensor:
    return nn.functional.pad(rest[:, :-1], (1, 0), value=first)
