"""Follow one pass of a module, and keep only the feed-forward sublayers that a trial pass shows can be cut."""

import re
from collections import Counter, defaultdict
from contextlib import suppress

from torch import nn

from headwise.models.copies import frozen_copy
from headwise.models.following.findings import FINDINGS, Findings, Pair, is_within
from headwise.models.following.pairs import find_pairs, steps_before
from headwise.models.following.steps import Recorder, Step
from headwise.models.following.stream import Stream
from headwise.models.heads import structure_of
from headwise.models.made_up import Call, main_output, sandbox
from headwise.models.structure import FeedForward
from headwise.models.trial import Mismatch, try_cuts


def follow(model: nn.Module, call: Call) -> Findings:
    """The model is only read."""
    twin, recorder = sandbox(model), Recorder()
    structure = structure_of(twin)
    with recorder.watching(twin):
        output = main_output(call.run(twin))
    steps, logits = recorder.steps, recorder.step_of(output)
    paths: dict[nn.Module | None, str] = {module: path for path, module in twin.named_modules()}
    names = {id(weight): name for name, weight in twin.named_parameters()}
    holders = Counter(id(weight) for module in twin.modules() for weight in module.parameters(recurse=False))
    taken = {
        module for module in twin.modules() if any(holders[id(each)] > 1 for each in module.parameters(recurse=False))
    }
    taken.update(part for site in structure.sites for part in site.module.modules())
    pairs = find_pairs(steps, paths, taken)

    first_calls = {step.module: step for step in reversed(steps) if step.name == "linear"}
    sites = {
        first_calls[site.output.module]: recorder.read_by.get(site.inputs["q"].module)
        for site in structure.sites
        if site.output.module in first_calls
    }
    outputs = {first_calls[twin.get_submodule(pair.output)]: pair for pair in pairs}
    stream = Stream(steps, paths, sites | {output: _read_by(output) for output in outputs})
    # Such a pair before the layers or after them, as in a classifier's head, stays whole.
    blocks = [block.path for block in structure.blocks]
    pairs = [
        pair
        for output, pair in outputs.items()
        if stream.is_residual(output) or any(is_within(pair.output, block) for block in blocks)
    ]
    swapped = stream.time_first(sites)
    return Findings(
        pairs=pairs,
        wirings=stream.wirings(),
        norms={paths[step.norm.module]: step.norm for step in steps if step.norm},
        readout=stream.readout(logits, names),
        time_first=frozenset(
            "" if step is logits else paths[step.module] for step in swapped if step is logits or step.norm
        ),
        in_layers=frozenset(
            names[id(each)] for step in stream.in_layers() for each in step.weights if id(each) in names
        ),
    )


def noted(model: nn.Module, findings: Findings) -> nn.Module:
    """A frozen copy that `structure_of` describes by these findings."""
    twin = frozen_copy(model, fast_paths=True)
    vars(twin)[FINDINGS] = findings
    return twin


def cuttable(model: nn.Module, findings: Findings, call: Call) -> Findings:
    """Without the feed-forward sublayers that cannot lose some of their units, or all of them."""
    twin = noted(model, findings)
    groups = {group.output.module: group for group in structure_of(twin).feed_forwards}
    kinds: dict[str, dict[FeedForward, Pair]] = defaultdict(dict)
    for pair in findings.pairs:
        if (group := groups.get(twin.get_submodule(pair.output))) is not None:
            kinds[re.sub(r"\d+", "", pair.output) + type(group.module).__name__][group] = pair
    passed: set[str] = set()
    for kind in kinds.values():
        with suppress(Mismatch):
            # Units from both halves, and no even pattern, which a split of the width could fit by chance.
            some = try_cuts(
                twin, {group: [at for at in range(group.count) if at % 7 in (1, 2, 5)] for group in kind}, call
            )
            try_cuts(twin, {group: [] for group in kind}, call)
            passed.update(pair.output for group, pair in kind.items() if group in some)
    return findings._replace(pairs=[pair for pair in findings.pairs if pair.output in passed])


def _read_by(output: Step) -> Step | None:
    ups, _ = steps_before(output) or ([], [])
    return ups[0].inputs[0] if ups[0].inputs else None
