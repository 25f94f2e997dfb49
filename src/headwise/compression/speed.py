"""How fast a subnetwork runs beside the stock model, and what each head and unit costs in time."""

import math
from collections import defaultdict
from collections.abc import Mapping
from statistics import median
from typing import NamedTuple, TypeVar

from torch import nn

from headwise.compression.deployment import Deployment
from headwise.compression.projection import Removal
from headwise.compression.subnetworks import Subnetwork, unit_weights, weights_of
from headwise.running.inputs import Batch
from headwise.running.ranks import Ranks
from headwise.running.runner import Runner
from headwise.support.timing import best_times

Key = TypeVar("Key")

_ROUNDS = 3
_PRICE_STEP = 1.25  # prices are rounded to powers of this, so that the clock's noise seldom changes the choice


class Speedup(NamedTuple):
    """From three timings. A busy spell can hide a gain or feign one, so only the middle one is trusted."""

    lowest: float
    median: float
    highest: float


class Timer:
    """Times copies of a model on one batch. Only the first process runs them."""

    def __init__(self, original: Runner, batch: Batch, deployment: Deployment, ranks: Ranks) -> None:
        self.original, self.deployment, self.ranks = original, deployment, ranks
        self.batch = original.prepare(batch)
        baselines = deployment.baselines()
        self.seconds = dict(zip(baselines, map(median, self._timings(baselines)), strict=True))
        name, self._whole = baselines.popitem()
        self._whole_speedup = self.seconds["stock"] / self.seconds[name]
        self._known: dict[tuple[Subnetwork, frozenset], Speedup] = {}

    def speedup(self, subnetwork: Subnetwork) -> Speedup:
        """Over stock. It is timed beside the whole model in the same precision, which a busy spell slows as much."""
        spared = frozenset(self.deployment.spared.items())
        if subnetwork.is_whole and not spared:
            return Speedup(*[self._whole_speedup] * 3)
        if (subnetwork, spared) not in self._known:
            timings = self._timings({"before": self._whole, "after": self.deployment.copy(subnetwork)})
            ratios = (self._whole_speedup * before / after for before, after in zip(*timings, strict=True))
            self._known[subnetwork, spared] = Speedup(*sorted(ratios))
        return self._known[subnetwork, spared]

    def prices(self) -> list[float]:
        """For each sublayer, the time of one unit. A stack's last block is priced apart: a classifier skips most of it.

        Each kind of sublayer is timed in a model that has no others, so that their noise does not hide it.
        """
        structure = self.original.structure
        groups = structure.groups
        last = {group for stack in structure.stacks for group in stack.blocks[-1].sublayers}
        kinds = [(type(group).__name__, group.stack, group in last) for group in groups]
        weights: dict[tuple[str, str, bool], int] = defaultdict(int)
        for kind, group in zip(kinds, groups, strict=True):
            weights[kind] += weights_of(group)
        emptying = [(at, Removal(list(range(group.count)), 0.0)) for at, group in enumerate(groups)]
        models = {
            wanted: self.deployment.copy(Subnetwork([step for step in emptying if kinds[step[0]] != wanted]))
            for wanted in (None, *filter(weights.get, weights))
        }
        times = dict(zip(models, map(min, self._timings(models)), strict=True))
        spent = {kind: max(times.get(kind, 0) - times[None], 1e-12) for kind in weights}
        usual = sum(spent.values()) / sum(weights.values())
        prices = []
        for kind, group in zip(kinds, groups, strict=True):
            rate = min(max(spent[kind] / max(weights[kind], 1) / usual, 0.05 if group in last else 0.3), 4)
            prices.append(_PRICE_STEP ** round(math.log(rate, _PRICE_STEP)) * unit_weights(group))
        return prices

    def _timings(self, models: Mapping[Key, nn.Module]) -> list[list[float]]:
        """For each model, the seconds that a pass took in each of three timings."""
        calls = {str(key): self.original.bound(model, self.batch) for key, model in models.items()}
        count = 3 if self.ranks.is_first else 0
        timings = self.ranks.agree(
            [best_times(calls, rounds=_ROUNDS, device=self.original.device) for _ in range(count)]
        )
        return [[timing[name] for timing in timings] for name in calls]
