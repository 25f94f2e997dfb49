"""Find feed-forward sublayers among the steps of a pass: projections with only an activation between them."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from headwise.models.following.findings import Pair
from headwise.models.following.steps import Step

_HALVING = {"chunk", "split", "tensor_split"}


class Activation(nn.Module):
    """One operation of a pass, to be run again."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        self.function: Any = step.function
        self.args, self.kwargs = step.args[1:], step.kwargs

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, *self.args, **self.kwargs)

    def __repr__(self) -> str:
        return self.function.__name__


def find_pairs(steps: Sequence[Step], paths: Mapping[Any, str], taken: Collection[nn.Module] = ()) -> list[Pair]:
    """A projection is in one pair at most, and every call of it must be. Those that are `taken` are in none.

    The steps between them only keep the width. Whether they treat each unit apart is for a trial pass to show.
    """
    calls: dict[Any, list[Step]] = defaultdict(list)
    for step in steps:
        if step.is_projection and step.module not in taken:
            calls[step.module].append(step)
    pairs: list[Pair] = []
    free = {paths[module]: len(own) for module, own in calls.items()}
    for own in reversed(calls.values()):  # of three in a row, the last two, whose output joins the stream
        first, *others = (_pair_ending_at(step, paths) for step in own)
        if first is None or not all(other and other.inputs == first.inputs for other in others):
            continue
        if all(free.get(path) == len(own) for path in (*first.inputs, first.output)):
            free |= dict.fromkeys((*first.inputs, first.output), 0)
            pairs.append(first)
    return pairs[::-1]


def steps_before(output: Step) -> tuple[list[Step], list[Step]] | None:
    """The projections that feed this one, and the steps in between. None if anything else feeds it."""
    if not output.inputs:
        return None
    width, found = output.inputs[0].shape[-1:], list(output.inputs)
    for step in found:
        if not step.is_projection:
            if step.shape[-1:] != width or not step.inputs or any(weight.numel() > 1 for weight in step.weights):
                return None
            found += (each for each in step.inputs if each not in found)
    return [step for step in found if step.is_projection], [step for step in found if not step.is_projection]


def _pair_ending_at(output: Step, paths: Mapping[Any, str]) -> Pair | None:
    ups, between = steps_before(output) or ([], [])
    sources = {up.inputs[0].source if up.inputs else None for up in ups}
    names = [paths[up.module] for up in ups]
    if len(sources) != 1 or all(step.passes_on for step in between) or paths[output.module] in names:
        return None
    last, units = output.inputs[0].source, output.inputs[0].shape[-1]
    if [up.shape[-1] for up in ups] == [units]:
        return Pair({names[0]: "up"}, paths[output.module], _activation(last))
    if sorted(up.shape[-1] for up in ups) not in ([units, units], [2 * units]) or len(set(names)) < len(names):
        return None
    factors = [each.source for each in last.inputs] if last.name == "mul" and len(last.inputs) == 2 else []
    up = next((each for each in factors if _is_projected(each)), None)
    activation = None if up is None else _activation(factors[factors[0] is up], other_than=up)
    if len(ups) == 1:
        inputs = {names[0]: "up gate" if up is not None and up.part == 0 else "gate up"}
    else:
        inputs = dict(zip(names, ("up", "gate") if up is ups[0] else ("gate", "up"), strict=True))
    return Pair(inputs, paths[output.module], activation)


def _is_projected(step: Step) -> bool:
    """Whether it is what a projection gave, or half of that."""
    return step.is_projection or (step.name in _HALVING and step.inputs[0].is_projection)


def _activation(step: Step, other_than: Step | None = None) -> Activation | None:
    is_one_operation = len(step.inputs) == 1 and step.reads_first_argument and not step.weights
    is_apart = is_one_operation and _is_projected(read := step.inputs[0].source) and read is not other_than
    return Activation(step) if is_apart else None
