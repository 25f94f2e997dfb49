"""Find the modules that compute just down(activation(up(x))), perhaps gated, for every input and with no batch to run.

One pass shows what a module does for all inputs only if its code cannot branch, and reads nothing that changes unseen.
"""

import dis
import inspect
from contextlib import suppress
from types import CodeType, ModuleType

import torch
from torch import nn

from headwise.models.copies import frozen_copy
from headwise.models.following.findings import Findings, Pair, common_path
from headwise.models.following.pairs import find_pairs
from headwise.models.following.steps import Recorder, Step
from headwise.models.linear import Linear
from headwise.models.stock_code import dotted_names, is_library_function

_ACTIVATIONS = {"gelu", "relu", "silu", "tanh"}
# The steps of a pass, apart from its activation.
_PLAIN = ["input", "linear", "linear"]
_GATED = ["input", "linear", "linear", "linear", "mul"]
_FUSED = ["half", "half", "input", "linear", "linear", "mul"]
_EFFECTS = ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE", "DELETE", "IMPORT", "MAKE_", "COPY_FREE")


def lone_feed_forwards(model: nn.Module) -> Findings:
    pairs = []
    for path, module in model.named_modules():
        if path and (pair := lone_pair(module)) is not None:
            inputs = {f"{path}.{name}": roles for name, roles in pair.inputs.items()}
            pairs.append(pair._replace(inputs=inputs, output=f"{path}.{pair.output}"))
    return Findings(pairs)


def lone_pair(module: nn.Module) -> Pair | None:
    """With paths from this module, which must be the innermost that holds the projections."""
    linears = {path: Linear(part) for path, part in module.named_modules() if isinstance(part, nn.Linear)}
    if len(linears) not in (2, 3) or common_path(list(linears)) or not all(each.is_plain for each in linears.values()):
        return None
    twin = frozen_copy(module)
    if not all(map(_is_straight, twin.modules())):
        return None
    for part in twin.modules():
        part._forward_hooks.clear()
        part._forward_pre_hooks.clear()
        for name, weight in part.named_parameters(recurse=False):  # none is read, so none is expanded
            part._parameters[name] = nn.Parameter(weight.new_zeros(()).expand(weight.shape), False)
    for width in dict.fromkeys(each.in_features for each in linears.values()):
        with suppress(RuntimeError, TypeError, ValueError, IndexError, AttributeError):
            return _followed(twin, next(twin.parameters()).new_zeros(0, 1, width))
    return None


def _followed(module: nn.Module, x: torch.Tensor) -> Pair | None:
    recorder = Recorder()
    with torch.inference_mode(False), torch.no_grad(), recorder.watching(module):
        last = recorder.step_of(module(x.clone()))
    paths = {part: path for path, part in module.named_modules()}
    pairs, names = find_pairs(recorder.steps, paths), list(map(_name_of, recorder.steps))
    if not pairs or last is None or not last.is_projection or paths[last.module] != pairs[0].output:
        return None
    roles = " ".join(pairs[0].inputs.values())
    wanted = _PLAIN if roles == "up" else _GATED if len(pairs[0].inputs) == 2 else _FUSED
    is_all = len(names) == len(wanted) + 1 and sorted(name for name in names if name not in _ACTIVATIONS) == wanted
    return pairs[0]._replace(alone=True) if is_all and pairs[0].activation is not None else None


def _name_of(step: Step) -> str:
    is_half = step.name in ("chunk", "split") and -1 in (*step.args[2:], step.kwargs.get("dim"))
    return "half" if is_half else step.name


def _is_straight(module: nn.Module) -> bool:
    kind = type(module)
    if "forward" in vars(module) or kind.__call__ is not nn.Module.__call__:
        return False
    if kind.__module__.startswith("torch.nn.modules."):
        return kind is nn.Sequential or not module._modules
    if not inspect.isfunction(forward := kind.forward) or not _is_straight_code(forward.__code__):
        return False
    for first, *attributes in dotted_names(forward.__code__):
        if first != "self":
            value = forward.__globals__.get(first)
            is_fixed = value.__name__.split(".")[0] == "torch" if isinstance(value, ModuleType) else _is_torchs(value)
        else:
            value = (vars(module) | module._modules).get(attributes[0]) if len(attributes) == 1 else None
            is_fixed = isinstance(value, nn.Module | int | float | str) or _is_torchs(value)
        if not is_fixed:
            return False
    return True


def _is_torchs(function: object) -> bool:
    return is_library_function(function) and str(function.__module__).startswith("torch")


def _is_straight_code(code: CodeType) -> bool:
    steps = list(dis.get_instructions(code))
    has_branch = bool(code.co_exceptiontable) or any(step.opcode in dis.hasjrel for step in steps)
    return (
        code.co_varnames[:1] == ("self",) and not has_branch and not any(s.opname.startswith(_EFFECTS) for s in steps)
    )
