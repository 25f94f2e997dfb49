"""How fast a model is beside the stock one, and what each head and unit costs in time."""

import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from torch import nn

from headwise.compression import costs
from headwise.compression.plans import unit_weights, weights_of
from headwise.compression.serving import Engine
from headwise.models.copies import frozen_copy
from headwise.models.heads import structure_of
from headwise.models.patching import unpatch
from headwise.models.removal import keep_units
from headwise.running.inputs import Batch
from headwise.running.ranks import Ranks
from headwise.running.runner import Runner

Key = TypeVar("Key")

_SLOW_SECONDS = 0.5  # for a round. Calls this long vary little, so they get few rounds.
_PRICE_STEP = 1.25  # prices are rounded to powers of this, so that the clock's noise seldom changes the choice


class Clock:
    """Times copies of a model on one batch. Only the first process runs them."""

    def __init__(self, model: nn.Module, runner: Runner, batch: Batch, engine: Engine, ranks: Ranks) -> None:
        self.model, self.runner, self.engine, self.ranks = model, runner, engine, ranks
        self.batch = runner.prepare(batch)
        stock = frozen_copy(model)
        with suppress(ValueError):  # torch's layers cannot do without headwise once they have lost heads
            unpatch(stock)
        self.whole = self.accelerated(model)
        models = {"stock": stock, "whole": self.whole}
        if engine.precision == "int8":
            replace(engine, precision="float32").start(models.setdefault("float32", frozen_copy(model)))
        times = self._seconds(models)
        self.stock, self.whole_seconds = times["stock"], times["whole"]
        self.float32 = times.get("float32", times["whole"])

    def accelerated(self, model: nn.Module) -> nn.Module:
        twin = frozen_copy(model)
        replace(self.engine, batches=self.engine.batches[:1]).start(twin)
        return twin

    def speedup(self, served: nn.Module) -> float:
        """Over stock. It is timed beside the whole accelerated model, which a busy spell slows as much."""
        times = self._seconds({"whole": self.whole, "this": served})
        return self.stock / self.whole_seconds * times["whole"] / times["this"]

    def prices(self) -> list[float]:
        """For each sublayer, the time of one unit. A stack's last block is priced apart: a classifier skips most of it.

        Each kind of sublayer is timed in a model that has no others, where it does not drown in their noise.
        """
        structure = structure_of(self.model)
        groups = structure.groups
        last = {group for stack in structure.stacks for group in stack.blocks[-1].sublayers}
        kinds = [(type(group).__name__, group.stack, group in last) for group in groups]
        weights: dict[tuple[str, str, bool], int] = defaultdict(int)
        for kind, group in zip(kinds, groups, strict=True):
            weights[kind] += weights_of(group)
        models = {}
        for wanted in (None, *filter(weights.get, weights)):
            twin = frozen_copy(self.model)
            others = zip(kinds, structure_of(twin).groups, strict=True)
            keep_units(twin, [(group, []) for kind, group in others if kind != wanted])
            models[wanted] = self.accelerated(twin)
        times = self._seconds(models)
        spent = {kind: max(times.get(kind, 0) - times[None], 1e-12) for kind in weights}
        usual = sum(spent.values()) / sum(weights.values())
        prices = []
        for kind, group in zip(kinds, groups, strict=True):
            rate = min(max(spent[kind] / max(weights[kind], 1) / usual, 0.05 if group in last else 0.3), 4)
            prices.append(_PRICE_STEP ** round(math.log(rate, _PRICE_STEP)) * unit_weights(group))
        return prices

    def _seconds(self, models: Mapping[Key, nn.Module]) -> dict[Key, float]:
        times: dict[str, float] = {}
        if self.ranks.is_first:
            calls = {repr(key): self.runner.bound(model, self.batch) for key, model in models.items()}
            times = costs.best_times(calls, rounds=2, device=self.runner.device)
            if sum(times.values()) < _SLOW_SECONDS:
                more = costs.best_times(calls, rounds=7, device=self.runner.device)
                times = {name: min(times[name], more[name]) for name in times}
        return dict(zip(models, self.ranks.agree(times).values(), strict=True))
