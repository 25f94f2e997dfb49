"""Find the residual stream in a pass: where each sublayer reads and joins it, and what reads it last."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headwise.models.following.findings import Readout, Wiring
from headwise.models.following.steps import Step


class Join(NamedTuple):
    total: Step  # the first sum that has the sublayer's output in it
    norm: Step | None
    scale: Tensor | None


class Stream:
    """`sublayers` has, for the first call of each output projection, the step that its sublayer reads."""

    def __init__(self, steps: Sequence[Step], paths: Mapping[Any, str], sublayers: Mapping[Step, Step | None]) -> None:
        self._steps, self._paths = steps, paths
        self._reads = {output: read and read.source for output, read in sublayers.items()}
        self._users: dict[Step, list[Step]] = defaultdict(list)
        for step in steps:
            for each in step.inputs:
                self._users[each].append(step)
        self._joins = {output: join for output in sublayers if (join := _join_of(self._users, output)) is not None}

    def is_residual(self, output: Step) -> bool:
        """Whether the sublayer's output is added to its input, or to what that was normalised from."""
        read = self._reads[output]
        return bool({read, _unnormalised(read)} & self._added_to(output))

    def wirings(self) -> dict[str, Wiring]:
        found = {output: self._wiring(output) for output in self._steps if output in self._reads}
        # The one norm after the last sublayer is the stack's own.
        if sum(each.norm_after is not None for each in found.values()) == 1 and (last := next(reversed(found))):
            found[last] = found[last]._replace(norm_after=None)
        return {self._paths[output.module]: wiring for output, wiring in found.items()}

    def readout(self, logits: Step | None, names: Mapping[int, str]) -> Readout | None:
        """`names` are those of the parameters, by their ids."""
        while logits is not None and (logits := logits.source).name == "log_softmax":
            logits = logits.inputs[0]
        if (product := self._only_term(logits)) is None or (weight := _matrix_of(product[0])) is None:
            return None
        last, scale = product[0].inputs[0], 1.0
        if (term := self._only_term(last)) is not None and term[0].name == "norm":
            last, scale = term
        norm = last if last.name == "norm" else None
        terms = self._terms(last.inputs[0] if norm else last)
        direct = (self._paths[output.module] for output, join in self._joins.items() if terms.get(join.total) == 1)
        return Readout(names[id(weight)], scale * product[1], self._path_of(norm), frozenset(direct))

    def time_first(self, batch_first: Collection[Step]) -> set[Step]:
        """The steps whose first two axes are the other way round from those of the `batch_first` ones before them."""
        swapped: dict[Step, bool] = {}
        for step in self._steps:
            known = [swapped[each] for each in step.inputs if each in swapped]
            if known or step in batch_first:
                swapped[step] = step not in batch_first and known[0] != step.swaps_axes
        return {step for step, is_swapped in swapped.items() if is_swapped}

    def in_layers(self) -> Sequence[Step]:
        """The steps from the first that a sublayer reads to the last that adds to the stream."""
        sums = {join.total for output, join in self._joins.items() if self.is_residual(output)}
        carried = set(sums)
        for step in self._steps:
            if (step.is_sum or step.passes_on or step.name == "norm") and carried.intersection(step.inputs):
                carried.add(step)
                sums.update([step] if step.is_sum else [])
        reads = set(self._reads.values())
        start = next((place for place, step in enumerate(self._steps) if step in reads), 0)
        stop = max((place for place, step in enumerate(self._steps) if step in sums), default=0)
        return self._steps[start + 1 : stop]

    def _wiring(self, output: Step) -> Wiring:
        if (join := self._joins.get(output)) is None:
            return Wiring()
        read, added = self._reads[output], self._added_to(output)
        before = read if read not in added and _unnormalised(read) in added else None
        users = self._users[join.total]
        after = users[0] if before is None and len(users) == 1 and users[0].name == "norm" else None
        return Wiring(True, self._path_of(before), self._path_of(join.norm), self._path_of(after), join.scale)

    def _added_to(self, output: Step) -> set[Step | None]:
        """Sublayers that run side by side may be added to each other first."""
        sums = [self._joins[output].total] if output in self._joins else []
        sums += [user for total in sums for user in self._users[total] if user.is_sum]
        return {term for total in sums for term in self._terms(total)}

    def _terms(self, last: Step) -> dict[Step, float]:
        """Each step that `last` is a weighted sum of, with its weight. That is NaN where it is a vector."""
        terms = {last: 1.0}
        for step in reversed(self._steps):
            if step in terms and _is_linear(step):
                factor = 1.0 if step.factor is None else torch.nan if isinstance(step.factor, Tensor) else step.factor
                for each in step.inputs if step.is_sum else step.inputs[:1]:
                    terms[each] = terms.get(each, 0.0) + terms[step] * factor
        return terms

    def _only_term(self, last: Step | None) -> tuple[Step, float] | None:
        ends = [] if last is None else [term for term in self._terms(last).items() if not _is_linear(term[0])]
        return ends[0] if len(ends) == 1 and ends[0][1] == ends[0][1] else None

    def _path_of(self, norm: Step | None) -> str | None:
        return None if norm is None else self._paths[norm.module]


def _is_linear(step: Step) -> bool:
    return step.is_sum or step.passes_on or step.factor is not None


def _unnormalised(step: Step | None) -> Step | None:
    return step.inputs[0].source if step is not None and step.name == "norm" else step


def _join_of(
    users: Mapping[Step, list[Step]], step: Step, norm: Step | None = None, scale: Tensor | None = None
) -> Join | None:
    for user in users[step]:
        found = None
        if user.is_sum:
            found = Join(user, norm, scale)
        elif user.passes_on and user.inputs[0] is step:
            found = _join_of(users, user, norm, scale)
        elif user.name == "norm" and norm is None and scale is None:
            found = _join_of(users, user, user)
        elif (factor := user.factor) is not None:
            found = _join_of(
                users, user, norm, torch.as_tensor(factor, dtype=torch.float64).cpu() * (1 if scale is None else scale)
            )
        if found is not None:
            return found
    return None


def _matrix_of(step: Step) -> Tensor | None:
    """The parameter [outputs, inputs] by which the step projects its one input, as a tied table may be."""
    if step.name not in ("linear", "matmul") or len(step.inputs) != 1 or len(step.args) < 2 or not step.weights:
        return None
    given, weight = step.args[1], step.weights[0]
    if not isinstance(given, Tensor) or given.ndim != 2:
        return None
    given = given if step.name == "linear" else given.T
    return weight if given is weight or torch.equal(given, weight.to(given.dtype)) else None
