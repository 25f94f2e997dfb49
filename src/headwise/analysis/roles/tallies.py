"""Running sums over queries, for one attention module. Their size does not depend on the data."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from headwise.analysis.roles.detectors import Detector, Facts, gain
from headwise.functional import attention_stats, attention_weights
from headwise.nn.observers import Pass

STANDARD_ERRORS = 4  # with thousands of scores, fewer would label some heads by luck

_FEWEST_QUERIES = 8
_WEIGHTS_AT_ONCE = 2**22
_FARTHEST = 1024  # pairs that are farther apart count as this far
_HIDDEN = -1e4  # some models mask a key with a bias this low


class Finding(NamedTuple):
    """One role, with an entry for each head of a module."""

    role: str
    score: Tensor
    baseline: Tensor
    strength: Tensor  # above 0 where the head earns the label


class Mean:
    """A figure's mean over queries, and that of a head that attends evenly to every key it may see."""

    def __init__(self) -> None:
        self.count = self.sequences = 0
        self.sums = torch.zeros((), dtype=torch.float64)
        self.products = torch.zeros((), dtype=torch.float64)  # sums for the clustered standard error

    def add(self, totals: Tensor) -> None:
        """What `totals_of` gives, for whole sequences."""
        value, _, even, counts = totals
        self.sums = self.sums + totals[:3].sum(1)
        lead = value - even
        self.products = self.products + torch.stack([lead * lead, lead * counts, counts * counts]).sum(1)
        self.count += int(counts[:, 0].sum())
        self.sequences += int(counts[:, 0].count_nonzero())

    def result(self) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, its baseline, and the least gap between them that is statistically significant."""
        mean, squares, baseline = self.sums / self.count
        variance = (squares - mean.square()).clamp(min=0) / self.count
        if self.sequences > 1:  # a text's queries are correlated, so the standard error is clustered by text
            (leads, mixed, counts), lead = self.products / self.count**2, mean - baseline
            clustered = (leads - 2 * lead * mixed + lead.square() * counts) * self.sequences / (self.sequences - 1)
            variance = variance.maximum(clustered)
        error = variance.sqrt()
        return mean, baseline, STANDARD_ERRORS * error if self.count >= _FEWEST_QUERIES else error + torch.inf


def totals_of(value: Tensor, even: Tensor, counted: Tensor) -> Tensor:
    """[4, B, H]: the sums of `value`, its square, `even` and 1, all [B, H, Q], over the queries `counted`, [B, Q]."""
    parts = torch.stack([value, value.square(), even, torch.ones_like(value)])
    return parts.where(counted[:, None], 0).cpu().double().sum(-1)


class ByDistance:
    """A baseline: the weight on the targets if a head chose among all candidates (`rivals`) by distance alone."""

    def __init__(self) -> None:
        self.sums = torch.zeros((), dtype=torch.float64)

    def add(self, weights: Tensor, even: Tensor, targets: Tensor, rivals: Tensor) -> None:
        """`weights` and `even` are [H, pairs]; `targets` picks pairs, and `rivals` gives each one's distance."""
        parts = torch.stack([weights, even * targets, even]).cpu().double()
        bins = rivals.clamp(-_FARTHEST, _FARTHEST).cpu() + _FARTHEST
        self.sums = self.sums + parts.new_zeros(*parts.shape[:2], 2 * _FARTHEST + 1).index_add_(2, bins, parts)

    def total(self) -> Tensor:
        weight, on_targets, on_rivals = self.sums
        return (weight * on_targets / on_rivals.clamp(min=1e-300)).sum(-1)


class Tally:
    """One attention module's sums for every role."""

    def __init__(self) -> None:
        self.detectors: dict[str, Detector] = {}
        self.means: dict[str, Mean] = defaultdict(Mean)
        self.matched: dict[str, ByDistance] = defaultdict(ByDistance)

    def add_spread(self, seen: Pass, real_queries: Tensor, aligned: bool) -> None:
        ours, even = (attention_stats(part.q, part.k, part.mask, **part.options) for part in (seen, uniform(seen)))
        for name in ("entropy", "distance") if aligned else ("entropy",):
            value, baseline = (getattr(stats, name).reshape(-1, *seen.q.shape[-3:-1]) for stats in (ours, even))
            self.means[name].add(totals_of(value, baseline, real_queries))

    def add(self, seen: Pass, detectors: Sequence[Detector], queries: Facts, keys: Facts) -> None:
        """`queries` and `keys` hold integers [B, length] about each token. The position of padding is -1."""
        even_pass = uniform(seen)
        k = {name: fact[:, None] for name, fact in keys.items()}
        step = max(1, _WEIGHTS_AT_ONCE // max(1, keys["position"].numel() * seen.q.shape[-3]))
        totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), dtype=torch.float64))
        for start in range(0, seen.q.shape[-2], step):
            rows = slice(start, start + step)
            weights, even = weights_of(seen, rows), weights_of(even_pass, rows)
            q = {name: fact[:, rows, None] for name, fact in queries.items()}
            real = (q["position"] >= 0) & (k["position"] >= 0)
            for detector in detectors:
                self.detectors[detector.name] = detector
                targets = detector.targets(q, k) & real
                counted = targets.any(-1)
                on_targets = (torch.einsum("bhqk,bqk->bhq", part, targets.to(part.dtype)) for part in (weights, even))
                totals[detector.name] = totals[detector.name] + totals_of(next(on_targets), next(on_targets), counted)
                if detector.rivals is not None:
                    rivals = detector.rivals(q, k) & real & counted[..., None]
                    distances = (k["position"] - q["position"])[rivals]
                    ours, theirs = (part.transpose(0, 1)[:, rivals] for part in (weights, even))
                    self.matched[detector.name].add(ours, theirs, targets[rivals], distances)
        for name, total in totals.items():
            self.means[name].add(total)

    def findings(self) -> Iterator[Finding]:
        for name, detector in self.detectors.items():
            if self.means[name].count:
                score, baseline, noise = self.means[name].result()
                if name in self.matched:
                    baseline = self.matched[name].total() / self.means[name].count
                lead = gain(score, baseline)
                clear = (lead >= detector.margin) & (score >= detector.ratio * baseline) & (score - baseline > noise)
                yield Finding(name, score, baseline, lead * clear)
        for name in ("entropy", "distance"):
            if self.means[name].count:
                score, baseline, _ = self.means[name].result()
                yield Finding(name, score, baseline, torch.zeros_like(score))

    def reach(self, head: int) -> list[str]:
        """The label, if any, that a head's mean distance earns."""
        if not self.means["distance"].count:
            return []
        distance, baseline, noise = (float(part[head]) for part in self.means["distance"].result())
        if abs(distance - baseline) <= noise:
            return []
        return ["local"] if distance < baseline / 2 else ["distant"] if distance > baseline * 1.25 else []


def widened(seen: Pass) -> Pass:
    """The pass in float32 at least, since weights that are rounded to half precision would tie."""
    if seen.q.dtype in (torch.float32, torch.float64):
        return seen
    options = {
        name: value.float() if isinstance(value, Tensor) and value.is_floating_point() else value
        for name, value in seen.options.items()
    }
    return seen._replace(q=seen.q.float(), k=seen.k.float(), options=options)


def uniform(seen: Pass) -> Pass:
    """The same pass by heads that give equal weight to every key that they may see."""
    options = {"offset": seen.options.get("offset")}
    if (bias := seen.options.get("score_bias")) is not None:
        options["score_bias"] = torch.zeros_like(bias).masked_fill(bias <= _HIDDEN, -torch.inf)
    q, k = (part.new_zeros(*part.shape[:-1], 1) for part in (seen.q, seen.k))
    return seen._replace(q=q, k=k, options=options)


def weights_of(seen: Pass, rows: slice | None = None) -> Tensor:
    """[B, H, Q, K], whatever the leading axes were."""
    weights = attention_weights(seen.q, seen.k, seen.mask, rows=rows, **seen.options)
    return weights.reshape(-1, *weights.shape[-3:])


def key_positions(seen: Pass) -> Tensor:
    """[B, K], counted from each sample's first real key. A key that no query may see is padding, and gets -1."""
    even = uniform(seen)
    totals = attention_stats(even.q, even.k, even.mask, **even.options).key_totals
    real = totals.reshape(-1, *totals.shape[-2:]).sum(1) > 0
    return torch.where(real, (real.cumsum(-1) > 0).cumsum(-1) - 1, -1)
