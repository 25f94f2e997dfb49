"""Find the plan that meets a target. All the work is on copies, so the user's model is whole until the end."""

import math
from dataclasses import dataclass
from functools import cached_property

from torch import nn

from headwise.compression.calibration import Division
from headwise.compression.distillation import distilled
from headwise.compression.plans import Plan, portable_plans, reshape, uneven_plans, unit_weights
from headwise.compression.serving import Engine, most_harmed
from headwise.compression.shrinking import Study
from headwise.compression.speed import Clock
from headwise.models.copies import frozen_copy
from headwise.models.heads import structure_of
from headwise.running.judge import Judge, Verdict
from headwise.running.predictions import Predictor
from headwise.running.ranks import Ranks
from headwise.support.progress import Progress

_FIRST_COST = 0.55
_CLOSE_COST = 0.08  # a budget's search ends once a plan that holds and one that fails are this near
_CLOSE_SPEED = 1.04
_MOST_TRIALS = 6
_CURVE_COSTS = (0.7, 0.45, 0.2)


@dataclass
class Trial:
    plan: Plan
    verdict: Verdict  # on the held-out examples
    speedup: float


@dataclass
class Result:
    trial: Trial
    model: nn.Module  # repaired, and not accelerated
    served: Predictor


class Search:
    def __init__(
        self,
        original: Predictor,
        data: Division,
        engine: Engine,
        clock: Clock,
        judge: Judge,
        ranks: Ranks,
        progress: Progress,
        *,
        portable: bool,
        by_time: bool,
    ) -> None:
        self.original, self.data, self.engine, self.clock, self.judge = original, data, engine, clock, judge
        self.ranks, self.progress, self.portable, self.by_time = ranks, progress, portable, by_time
        self.trials: list[Trial] = []
        self.notes: list[str] = []
        nothing = Plan(dropped=frozenset() if portable else None)
        self.whole = self._tried(nothing, original.model, clock.stock / clock.whole_seconds)

    @cached_property
    def study(self) -> Study:
        return Study(self.original, self.data.fitted, self.ranks, self.progress, evenly=self.portable)

    @cached_property
    def plans(self) -> list[Plan]:
        structure = structure_of(self.original.model)
        prices = self.clock.prices() if self.by_time else list(map(unit_weights, structure.groups))
        plans = (portable_plans if self.portable else uneven_plans)(structure, self.study.orders, prices)
        return [self.whole.trial.plan, *plans]

    def to_share(self, keep: float) -> Result:
        if keep == 1:
            return self.whole
        plan = next((plan for plan in self.plans if plan.weights <= keep), None)
        if plan is None:
            least = math.ceil(1000 * min(plan.weights for plan in self.plans)) / 1000
            why = "the stock config can state no smaller model" if self.portable else "one head must stay"
            raise ValueError(f"keeping {keep:g} of the weights is out of reach: the nearest is {least:g}, as {why}")
        return self._made(plan)

    def to_budget(self, budget: float) -> Result:
        """Each trial's drop, beside the harm that was foreseen for it, suggests the next."""
        if self.whole.trial.verdict.drop > budget and self.engine.precision == "int8":
            self._leave_int8(budget)
        best, low, cost = self.whole, 0.0, _FIRST_COST
        for _ in range(_MOST_TRIALS):
            between = [plan for plan in self.plans if low < plan.cost < best.trial.plan.cost]
            if not between or best.trial.plan.cost - low < _CLOSE_COST:
                break
            result = self._made(_nearest(between, cost))
            plan, drop = result.trial.plan, _charged_drop(result.trial.verdict)
            best, low = (result, low) if drop <= budget else (best, plan.cost)
            allowed = plan.harm * (budget / drop) ** 1.5 if drop > 0 else math.inf
            cost = min((plan.cost for plan in self.plans if plan.harm <= allowed), default=1.0)
            span = best.trial.plan.cost - low
            cost = min(max(cost, low + 0.35 * span), low + 0.8 * span)
        if best is self.whole:
            self.notes.append(f"Nothing that was tried could safely go within a drop of {budget:g}.")
        return best

    def to_speed(self, ratio: float) -> Result:
        """Speed does not depend on the repair, so only the plan that is chosen gets one."""
        slow = self.whole.trial.plan, self.whole.trial.speedup
        if slow[1] >= ratio:
            return self.whole
        fast = self.plans[-1], self._speedup(self.plans[-1])
        if fast[1] < ratio:
            raise ValueError(
                f"a speed-up of {ratio:g} is out of reach: the nearest is {math.floor(100 * fast[1]) / 100:.2f}, with "
                f"{fast[0].weights:.1%} of the layers' weights left, and {slow[1]:.2f} needs no removal. Ask for less"
            )
        for _ in range(_MOST_TRIALS):
            between = [plan for plan in self.plans if fast[0].cost < plan.cost < slow[0].cost]
            if not between or fast[1] < _CLOSE_SPEED * ratio:
                break
            share = (1 / (ratio * _CLOSE_SPEED**0.5) - 1 / fast[1]) / (1 / slow[1] - 1 / fast[1])
            cost = fast[0].cost + share * (slow[0].cost - fast[0].cost)  # time falls about evenly with cost
            plan = _nearest(between, cost)
            timed = plan, self._speedup(plan)
            slow, fast = (slow, timed) if timed[1] >= ratio else (timed, fast)
        return self._made(*fast)

    def distil(self, result: Result, steps: int, budget: float) -> Result:
        """The trained model if it does better on the held-out examples, and else the one given."""
        plan, before = result.trial.plan, result.trial.verdict
        if result is self.whole:
            self.notes.append("Nothing was removed, so there was nothing to distil.")
            return result
        pieces = self.data.pieces
        model = distilled(result.model, self.original, plan.dropped or (), pieces, steps, self.ranks, self.progress)
        trained = self._tried(plan, model, result.trial.speedup)
        after = trained.trial.verdict
        # A measure that counts answers moves by chance, so within one standard error the smooth harm decides.
        is_better = after.drop < before.drop or (after.drop <= before.likely_drop and after.harm < before.harm)
        if is_better and _charged_drop(after) <= budget:
            self.trials.remove(result.trial)
            return trained
        self.trials.remove(trained.trial)
        self.notes.append("Distillation did not help on held-out examples, so it was left out.")
        return result

    def fill_curve(self) -> None:
        """Try a few other sizes, unless the target needed no study of the model."""
        for cost in _CURVE_COSTS if "plans" in vars(self) else ():
            plan = _nearest(self.plans, cost)
            if all(abs(trial.plan.cost - plan.cost) > 0.15 for trial in self.trials):
                self._made(plan)

    def _leave_int8(self, budget: float) -> None:
        """Keep ever more of the weights that int8 harms most in float32, until the budget holds."""
        whole, engine = self.whole, self.engine
        sets, count = self.ranks.agree(most_harmed(whole.served, engine.batches)), 1
        verdict = whole.trial.verdict
        while verdict.drop > budget and count < 2 * len(sets):
            engine.in_float32 = [weight for weights in sets[:count] for weight in weights]
            engine.exempt(whole.served.model)
            verdict, count = self.judge(whole.served), 2 * count
            self.progress.say(f"with {len(engine.in_float32)} matrices in float32: {verdict.quality:.2f}")
        self.trials.append(trial := Trial(whole.trial.plan, verdict, self.clock.speedup(whole.served.model)))
        self.whole = Result(trial, whole.model, whole.served)
        self.notes.append(
            f"int8 alone dropped {whole.trial.verdict.drop:.3g}, so {len(engine.in_float32)} matrices stay in float32."
        )

    def _speedup(self, plan: Plan) -> float:
        model = frozen_copy(self.original.model)
        reshape(model, plan)
        speedup = self.clock.speedup(self.clock.accelerated(model))
        self.progress.say(f"{plan.weights:.0%} of the weights run at {speedup:.2f} times the speed")
        return speedup

    def _made(self, plan: Plan, speedup: float | None = None) -> Result:
        return self._tried(plan, self.study.shrunk(plan), speedup)

    def _tried(self, plan: Plan, model: nn.Module, speedup: float | None) -> Result:
        served = self.engine.serving(model)
        self.trials.append(trial := Trial(plan, self.judge(served), speedup or self.clock.speedup(served.model)))
        self.progress.say(
            f"{plan.weights:.0%} of the weights: held-out {self.judge.measure} {trial.verdict.quality:.2f}, "
            f"{trial.speedup:.2f} times the speed"
        )
        return Result(trial, model, served)


def _charged_drop(verdict: Verdict) -> float:
    """Repair aims at the original model, so a gain over it is chance and must not pay for the standard error."""
    return verdict.likely_drop - min(verdict.drop, 0.0)


def _nearest(plans: list[Plan], cost: float) -> Plan:
    return min(plans, key=lambda plan: abs(plan.cost - cost))
