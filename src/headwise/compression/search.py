"""Find the subnetwork that meets a target. All the work is on copies of the user's model."""

import math
from dataclasses import dataclass
from functools import cached_property

from torch import nn

from headwise.acceleration.storage import quantized_weights
from headwise.compression.calibration import Split, spread
from headwise.compression.deployment import Deployment
from headwise.compression.distillation import distilled
from headwise.compression.inspection import listed
from headwise.compression.options import Options
from headwise.compression.pruner import Pruner
from headwise.compression.sensitivity import most_harmed
from headwise.compression.speed import Timer
from headwise.compression.subnetworks import Subnetwork, portable_subnetworks, uneven_subnetworks, unit_weights
from headwise.models.following.findings import findings_of, unrecognised_weights
from headwise.running.judge import Judge, Verdict
from headwise.running.predictions import Predictor
from headwise.support.progress import Progress

_FIRST_COST = 0.55
_LAST_ROUND = 0.2  # the share of the heads down to which they are ranked in rounds, if the target does not say
# A budget's search ends once a subnetwork that holds and one that fails are this near in cost.
_CLOSE_COST, _CLOSE_HEADS = 0.08, 0.02
_CLOSE_SPEED = 1.02
_STEADY = 1.05  # the most that timings of one speed-up may differ without a warning
_MOST_TRIALS = 8
_WIDER = {"int4": "int8", "int8": "float32"}
_MORE_SPARED = 1.5  # how much each trial enlarges the number of matrices that a budget keeps wider
_CURVE_COSTS = (0.7, 0.45, 0.2)


@dataclass(frozen=True)
class Candidate:
    subnetwork: Subnetwork
    model: nn.Module  # in that shape, and not accelerated
    verdict: Verdict  # on the held-out examples, as it would be served
    repaired: bool = False
    distilled: bool = False


class Search:
    def __init__(
        self,
        original: Predictor,
        data: Split,
        options: Options,
        deployment: Deployment,
        timer: Timer,
        judge: Judge,
        progress: Progress,
    ) -> None:
        self.original, self.data, self.options, self.deployment = original, data, options, deployment
        self.timer, self.judge, self.ranks, self.progress = timer, judge, judge.ranks, progress
        self.groups = original.structure.sites if options.heads_only else original.structure.groups
        self.heads = sum(site.count for site in original.sites)
        self.whole = Subnetwork(dropped=frozenset() if options.portable else None)
        self.curve: dict[Subnetwork, float] = {}  # the held-out quality of each that was tried
        self.notes: list[str] = []
        self.unrecognised = unrecognised_weights(original.structure, findings_of(original.model))

    def run(self) -> Candidate:
        options, failed = self.options, None
        best = self._judged(self.whole, self.original.model)
        if options.max_drop is not None:
            best, failed = self._within_budget(best, options.max_drop)
        else:
            found = self._of_speed(options.speedup) if options.speedup else self._of_size(options.keep or 1)
            best = best if found.is_whole else self._pruned(found)
        if options.distill:
            best = self._after_distilling(best, failed)
        if options.max_drop is not None and best.subnetwork.is_whole:
            self._note_no_removal(options.max_drop, best, failed)
        if options.repair and not best.subnetwork.is_whole and not (best.repaired or best.distilled):
            self.notes.append("The repair did not help on validation examples, so it was left out.")
        self.curve[best.subnetwork] = best.verdict.quality
        # A target that needed no ranking does not pay for one just to draw the plot.
        for cost in _CURVE_COSTS if options.curves and "subnetworks" in vars(self) else ():
            subnetwork = _nearest(self.subnetworks, cost)
            if all(abs(tried.cost - subnetwork.cost) > 0.15 for tried in self.curve):
                self._pruned(subnetwork)
        return best

    def served(self, subnetwork: Subnetwork, model: nn.Module) -> Predictor:
        return Predictor(self.deployment.copy(subnetwork, model), self.original.output, served=True)

    @cached_property
    def pruner(self) -> Pruner:
        repairs, evenly = self.options.repair, self.options.portable
        return Pruner(self.original, self.groups, self.data, self.ranks, self.progress, repairs=repairs, evenly=evenly)

    @cached_property
    def subnetworks(self) -> list[Subnetwork]:
        """From the whole model down. A unit's price is 1 for heads alone, its weights under `keep`, or its time."""
        options = self.options
        if options.heads_only:
            prices = [1.0] * len(self.groups)
        else:
            prices = self.timer.prices() if options.keep is None else list(map(unit_weights, self.groups))
        if options.portable:
            return [self.whole, *portable_subnetworks(self.original.structure, self.pruner.orders, prices)]
        fewest = 0 if options.heads_only and options.keep else 1
        # Ranking a feed-forward layer's thousands of units takes too long to be done more than once.
        steps = self.pruner.steps(prices, down_to=(options.keep or _LAST_ROUND) if options.heads_only else 1)
        fixed = sum(self.unrecognised.values())
        return [self.whole, *uneven_subnetworks(self.groups, steps, prices, fewest_heads=fewest, fixed=fixed)]

    def _of_size(self, keep: float) -> Subnetwork:
        if keep == 1:
            return self.whole
        if self.options.heads_only:
            return self.subnetworks[self.heads - math.floor(keep * self.heads + 0.5)]
        found = next((each for each in self.subnetworks if each.weights <= keep), None)
        if found is None:
            least = math.ceil(1000 * min(each.weights for each in self.subnetworks)) / 1000
            why = "the stock config can state no smaller model" if self.options.portable else "one head must stay"
            why += f", and so must {listed(self.unrecognised)}, which were not recognised" if self.unrecognised else ""
            raise ValueError(f"keeping {keep:g} of the weights is out of reach: the nearest is {least:g}, as {why}")
        return found

    def _of_speed(self, ratio: float) -> Subnetwork:
        """Speed does not depend on the repair, so only the subnetwork that is chosen gets one."""
        slow, speed = self.whole, self._speedup
        if speed(slow) >= ratio:
            return slow
        fast = self.subnetworks[-1]
        if speed(fast) < ratio:
            raise ValueError(
                f"a speed-up of {ratio:g} is out of reach: the nearest is {math.floor(100 * speed(fast)) / 100:.2f}, "
                f"with {self._size(fast)} left, and {speed(slow):.2f} needs no removal. Ask for less"
            )
        for _ in range(_MOST_TRIALS):
            between = [each for each in self.subnetworks if fast.cost < each.cost < slow.cost]
            if not between or speed(fast) < _CLOSE_SPEED * ratio:
                break
            share = (1 / (ratio * _CLOSE_SPEED**0.5) - 1 / speed(fast)) / (1 / speed(slow) - 1 / speed(fast))
            tried = _nearest(between, fast.cost + share * (slow.cost - fast.cost))  # time is about linear in cost
            self.progress.say(f"{self._size(tried)} run at {speed(tried):.2f} times the speed")
            slow, fast = (slow, tried) if speed(tried) >= ratio else (tried, fast)
        lowest, _, highest = self.timer.speedup(fast)
        if highest > _STEADY * lowest:
            self.notes.append(
                f"Timings of the speed-up ran from {lowest:.2f} to {highest:.2f}, so it is uncertain: try again on a "
                "quieter machine."
            )
        return fast

    def _within_budget(self, best: Candidate, budget: float) -> tuple[Candidate, Candidate | None]:
        """The smallest candidate that held, and the largest below it that failed.

        Each trial's drop, beside the harm that was estimated for it, suggests the next.
        """
        precision = self.options.precision
        while best.verdict.drop > budget and precision in _WIDER:
            best, precision = self._partly_wider(best, budget, precision), _WIDER[precision]
        failed, low, cost = None, 0.0, _FIRST_COST
        close = _CLOSE_HEADS if self.options.heads_only else _CLOSE_COST
        for _ in range(_MOST_TRIALS):
            between = [each for each in self.subnetworks if low < each.cost < best.subnetwork.cost]
            if not between or best.subnetwork.cost - low < close:
                break
            tried = self._pruned(_nearest(between, cost))
            if (drop := _charged_drop(tried.verdict)) <= budget:
                best = tried
            else:
                failed, low = tried, tried.subnetwork.cost
            allowed = tried.subnetwork.harm * (budget / drop) ** 1.5 if drop > 0 else math.inf
            cost = min((each.cost for each in self.subnetworks if each.harm <= allowed), default=1.0)
            span = best.subnetwork.cost - low
            cost = min(max(cost, low + 0.35 * span), low + 0.8 * span)
        return best, failed

    def _partly_wider(self, whole: Candidate, budget: float, precision: str) -> Candidate:
        """Widen ever more of the weights that `precision` harms most, until the budget holds or none is left."""
        deployment, wider, best, count = self.deployment, _WIDER[precision], whole, 0
        rounded = quantized_weights(deployment.copy(self.whole)).items()
        integers = {name: each for name, each in rounded if each.precision == precision}
        sets = self.ranks.agree(most_harmed(self.original, integers, spread(deployment.batches)))
        while best.verdict.drop > budget and count < len(sets):
            count = max(1, math.ceil(_MORE_SPARED * count))
            deployment.spared |= {name: wider for names in sets[:count] for name in names}
            self.progress.say(f"keeping {len(deployment.spared_in(wider))} matrices in {wider}")
            best = self._judged(self.whole, whole.model)
        self.notes.append(
            f"{precision} alone dropped {whole.verdict.drop:.3g}, so {len(deployment.spared_in(wider))} matrices stay "
            f"in {wider}."
        )
        return best

    def _after_distilling(self, best: Candidate, failed: Candidate | None) -> Candidate:
        """Training may bring the candidate that `failed` within the budget. If not, it may improve the `best`."""
        budget = math.inf if self.options.max_drop is None else self.options.max_drop
        if failed is not None and _charged_drop((trained := self._distilled(failed)).verdict) <= budget:
            return trained
        if best.subnetwork.is_whole:
            self.notes.append("Nothing was removed, so the model is not distilled.")
            return best
        before, after = best.verdict, (trained := self._distilled(best)).verdict
        # A measure that counts answers moves by chance, so within one standard error the smooth harm decides.
        is_better = after.drop < before.drop or (after.drop <= before.likely_drop and after.harm < before.harm)
        if is_better and _charged_drop(after) <= budget:
            return trained
        self.notes.append("Distillation did not help on held-out examples, so it was left out.")
        return best

    def _note_no_removal(self, budget: float, whole: Candidate, failed: Candidate | None) -> None:
        note = f"Nothing can safely be removed within a drop of {budget:g}."
        if (spent := _charged_drop(whole.verdict)) > budget / 2:
            note += f" Rounding alone takes {spent:.2g} of it, with one standard error."
        if failed is not None:
            note += (
                f" The nearest that was tried, with {self._size(failed.subnetwork)}, takes held-out "
                f"{self.judge.measure} from {self.judge.before:.2f} to {failed.verdict.quality:.2f}."
            )
        self.notes.append(note)

    def _pruned(self, subnetwork: Subnetwork) -> Candidate:
        model, repaired = self.pruner.pruned(subnetwork)
        return self._judged(subnetwork, model, repaired=repaired)

    def _distilled(self, start: Candidate) -> Candidate:
        dropped, steps = start.subnetwork.dropped or (), self.options.distill
        model = distilled(start.model, self.original, dropped, self.data.pieces, steps, self.ranks, self.progress)
        return self._judged(start.subnetwork, model, distilled=True)

    def _judged(self, subnetwork: Subnetwork, model: nn.Module, **how: bool) -> Candidate:
        verdict = self.judge(self.served(subnetwork, model))
        self.curve[subnetwork] = verdict.quality
        self.progress.say(f"{self._size(subnetwork)}: held-out {self.judge.measure} {verdict.quality:.2f}")
        return Candidate(subnetwork, model, verdict, **how)

    def _speedup(self, subnetwork: Subnetwork) -> float:
        return self.timer.speedup(subnetwork).median

    def _size(self, subnetwork: Subnetwork) -> str:
        if self.options.heads_only:
            return f"{self.heads - len(subnetwork.steps)} of {self.heads} heads"
        return f"{subnetwork.weights:.1%} of the layers' weights"


def _charged_drop(verdict: Verdict) -> float:
    """The drop with one standard error added. Repair imitates the original, so a gain is chance and counts as none."""
    return verdict.likely_drop - min(verdict.drop, 0.0)


def _nearest(subnetworks: list[Subnetwork], cost: float) -> Subnetwork:
    return min(subnetworks, key=lambda each: abs(each.cost - cost))
