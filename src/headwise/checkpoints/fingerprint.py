"""A few of a module's outputs for made-up input. They tell it from another that takes the same weights."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from headwise.models.adapters.transformers import family_of
from headwise.models.made_up import made_up_call, main_output, sandbox

_VALUES = 32


def fingerprint(model: nn.Module) -> dict[str, list[float]]:
    """By path, for the model; or if no made-up input fits that, for its largest parts that some input does."""
    found, waiting = {}, [("", model)]
    for path, module in waiting:
        if (values := _steady_sample(module)) is not None:
            found[path] = [float(f"{value:.6g}") for value in values.tolist()]
        else:
            # How transformers divides its models into parts may change with any release.
            parts = ((name, part) for name, part in module.named_children() if family_of(part) == "other")
            waiting += ((f"{path}.{name}".lstrip("."), part) for name, part in parts if part._modules)
    return found


def differing_part(model: nn.Module, saved: Mapping[str, Sequence[float]]) -> str | None:
    """The path of the first that gives other outputs. One that takes other arguments by now cannot be compared."""
    parts = dict(model.named_modules())
    narrowest = max(torch.finfo(each.dtype).eps for each in model.parameters() if each.is_floating_point())
    tolerance = max(1e-3 if all(each.is_cpu for each in model.parameters()) else 1e-2, 16 * narrowest)
    for path, values in saved.items():
        wanted = torch.tensor(values, dtype=torch.float64, device="cpu")
        found = _sample(parts[path]) if path in parts else None
        if found is not None and not (
            found.shape == wanted.shape and (found - wanted).norm() <= tolerance * wanted.norm()
        ):
            return path
    return None


def _sample(module: nn.Module) -> Tensor | None:
    call = made_up_call(module)
    output = None if call is None else main_output(call.run(sandbox(module)))
    if output is None or not output.numel():
        return None
    return output.flatten().cpu().double()[torch.arange(_VALUES, device="cpu") * (output.numel() - 1) // (_VALUES - 1)]


def _steady_sample(module: nn.Module) -> Tensor | None:
    """None also for a module that draws random numbers, or whose output is not finite."""
    with torch.random.fork_rng(devices=[]):
        first = _sample(module)
        torch.rand((), device="cpu")
        second = None if first is None else _sample(module)
    return first if first is not None and second is not None and (first - second == 0).all() else None
