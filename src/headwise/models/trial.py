"""Trial passes on copies, which show that cutting units equals gating them where no adapter vouches for that."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headwise.models.adapters.transformers import models_in, trial_inputs
from headwise.models.cutting import cut
from headwise.models.edits import is_hooked, lasting_attribute
from headwise.models.heads import structure_of
from headwise.models.linear import features
from headwise.models.made_up import Call, made_up_call, main_output, sandbox
from headwise.models.own_code import names_used
from headwise.models.quantized import restore_floats
from headwise.models.stock_code import is_library_class
from headwise.models.structure import Site, UnitGroup
from headwise.support.substitution import substituted

Cuts = Mapping[Any, Sequence[int]]  # for some sublayers, the positions of the units that each keeps

_HALVES = (torch.float16, torch.bfloat16)
_ODD_ROWS = 0.02  # a last bit can send a token to another expert
# Code that uses none of these names takes an attention layer's output as a whole.
_INSIDES = {"head_outputs", "attention_weights", "q_proj", "k_proj", "v_proj", "out_proj", "in_proj_weight"}


class Mismatch(Exception):
    """Says what the cut copy did."""


def check_heads_can_go(model: nn.Module, cuts: Cuts, call: Call | None = None) -> None:
    """Raise unless the model would compute what it does with the other heads gated to zero."""
    _check_guessed_families(model, {site: kept for site, kept in cuts.items() if site.is_guess})
    try:
        _check_own_code(model, {site: kept for site, kept in cuts.items() if not site.family}, call)
    except Mismatch as mismatch:
        raise ValueError(
            f"cannot remove heads from {type(model).__name__}: in a trial pass, {mismatch}. Something in it counts on "
            "all of a layer's heads, such as a gate, a norm or a bias that spans them. Nothing was changed, and "
            "gate_heads can still switch them off"
        ) from mismatch.__cause__


def try_cuts(model: nn.Module, cuts: Cuts, call: Call) -> set[UnitGroup]:
    """Those of these sublayers that the call runs. Raises Mismatch unless cutting them all equals gating them."""
    try:
        gated = _outputs(model, cuts, call, gate=True)
    except Exception:
        return set()
    try:
        smaller = _outputs(model, cuts, call, gate=False)
    except Exception as error:
        raise Mismatch(f"the cut copy raised {type(error).__name__} ({str(error)[:200]})") from error
    for group, wanted in gated.items():
        if (group is None or isinstance(group, Site)) and not _is_close(smaller.get(group), wanted):
            where = "gave another output" if group is None else f"had other heads' outputs in {group.path or 'it'}"
            raise Mismatch(f"the cut copy {where} than the gated one")
    return {group for group in gated if group is not None}


def _check_guessed_families(model: nn.Module, cuts: Cuts) -> None:
    waiting, cause = dict(cuts), None
    for owner in models_in(model):
        if inside := _inside(owner, waiting):
            try:
                for site in try_cuts(owner, inside, Call((), trial_inputs(owner))):
                    del waiting[site]
            except Exception as error:
                cause = error
    if waiting:
        raise ValueError(
            f"cannot remove heads from {type(model).__name__}: {type(next(iter(waiting)).module).__name__} is not of a "
            "family that headwise knows, and a trial pass did not show that cutting its heads equals gating them. "
            "gate_heads can still switch them off"
        ) from cause


def _check_own_code(module: nn.Module, cuts: Cuts, call: Call | None = None) -> None:
    """Try the whole module. If no pass reaches some heads, its code must leave them to its parts, which are tried."""
    cuts = _inside(module, cuts)
    if not cuts or all(map(_is_stock, module.modules())):
        return
    if (call := call or made_up_call(module)) is not None:
        reached = try_cuts(module, cuts, call)
        cuts = {site: kept for site, kept in cuts.items() if site not in reached}
    # A bias for each head may be handed down through any number of modules.
    has_bias = not _is_stock(module) and any("score_bias" in names_used(part) for part in module.modules())
    if cuts and (has_bias or names_used(module) & _INSIDES or any(site.module is module for site in cuts)):
        raise ValueError(
            f"cannot remove heads from {next(iter(cuts)).path or 'the layer'} without a trial pass, as "
            f"{type(module).__name__} has code that may count on all of them. Give remove_heads the arguments of a "
            "call that runs this layer, as in inputs=(x, y)"
        )
    for child in module.children():
        _check_own_code(child, cuts)


def _inside(module: nn.Module, cuts: Cuts) -> Cuts:
    parts = set(module.modules())
    return {group: kept for group, kept in cuts.items() if group.module in parts}


def _outputs(model: nn.Module, cuts: Cuts, call: Call, *, gate: bool) -> dict[UnitGroup | None, Tensor]:
    """What the kept units of each sublayer give with the others gated or cut, and under None what the model gives."""
    twin = sandbox(model)
    restore_floats(twin.parameters())  # a cut would round them again
    if not models_in(twin) and any(weight.dtype in _HALVES for weight in twin.parameters()):
        twin, call = twin.float(), substituted(call, _widened)  # 16 bits are too coarse to show a small difference
    twins = dict(zip(model.modules(), twin.modules(), strict=True))
    copies = {group.output.module: group for group in structure_of(twin).groups}
    seen: dict[UnitGroup | None, Tensor] = {}

    def watch(group: UnitGroup, columns: list[int], _: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        seen[group] = args[0][..., columns]
        return torch.zeros_like(args[0]).index_copy(-1, args[0].new_tensor(columns, dtype=torch.int64), seen[group])

    for group, kept in cuts.items():
        projection = twins[group.output.module]
        if not gate:
            cut(copies[projection], kept)
        columns = features(kept if gate else range(len(kept)), group.size)
        projection.register_forward_pre_hook(partial(watch, group, columns))
    output = main_output(call.run(twin))
    return seen if output is None else seen | {None: output}


def _widened(value: object) -> object:
    return value.float() if isinstance(value, Tensor) and value.dtype in _HALVES else value


def _is_close(found: Tensor | None, wanted: Tensor) -> bool:
    if found is None or found.shape != wanted.shape:
        return False
    tolerance = max(1e-3, 16 * torch.finfo(wanted.dtype).eps)
    found, wanted = (each.float().nan_to_num(0, 0, 0) for each in (found, wanted))  # padding may hold anything
    sizes = wanted.norm(dim=-1)
    is_off = (found - wanted).norm(dim=-1) > tolerance * sizes.clamp(min=sizes.mean())
    return bool(is_off.sum() <= _ODD_ROWS * is_off.numel())


def _is_stock(module: nn.Module) -> bool:
    """Whether just a library's code runs when it is called."""
    forward = lasting_attribute(module, "forward")
    is_replaced = forward is not None and not hasattr(type(forward), "is_fast_path")
    return is_library_class(type(module)) and not is_replaced and not is_hooked([module])
