"""Read, scale or replace what each head hands to the output projection."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from numbers import Real

import torch
from torch import Tensor, nn

from headwise.models.cursor import Cursor, is_generating, notice_generation
from headwise.models.edits import Edit
from headwise.models.heads import structure_of
from headwise.models.names import Head, HeadLike
from headwise.models.patching import patch_with
from headwise.models.requests import by_head, gates_by_head, misfit_gate, told
from headwise.models.structure import Site, Structure
from headwise.models.torch_layers import keep_padded_length, leave_fused_kernel, lend_forward

Replacement = float | Tensor | Callable[[Tensor], Tensor]
Change = Callable[[Tensor, int], Tensor]  # of one head's output [B, ..., Q, Dv] and the place of its first query


@contextmanager
def gate_heads(model: nn.Module, gates: Mapping[HeadLike, float | Tensor], *, local: bool = False) -> Iterator[None]:
    """Within the block, multiply the output of each head (a Head or a name) by its gate. Zero switches a head off.

    A gate is a number, or a tensor, which may need a gradient: one element, [B] for a gate a sample, or [B, Q] for one
    a position. In generation, Q counts from the start of the sequence, and later positions are not gated. With `local`,
    only the calling thread's passes are gated.
    """
    structure = structure_of(model)
    chosen = gates_by_head(structure.heads, gates, Tensor)
    shapes = [(*gate.shape, 1, 1, 1)[:3] for gate in chosen.values() if isinstance(gate, Tensor)]
    with Edit(local=local) as edit:
        _change_heads(edit, structure, {head: partial(_gated, head, gate) for head, gate in chosen.items()}, shapes)
        yield


@contextmanager
def replace_heads(model: nn.Module, values: Mapping[HeadLike, Replacement], *, local: bool = False) -> Iterator[None]:
    """Within the block, each head (a Head or a name) hands on its value in place of its own output.

    A value is a number or a tensor that broadcasts to [B, Q, Dv], or a function from the head's output to one. In
    generation, a tensor's Q counts from the start of the sequence, and later positions keep their own outputs. With
    `local`, only the calling thread's passes are changed.
    """
    if not isinstance(values, Mapping):
        raise TypeError(f'values must map heads to tensors, as in {{"5.3": mean}}, got {type(values).__name__}')
    structure = structure_of(model)
    chosen = by_head(structure.heads, values)
    for head, value in chosen.items():
        if not (isinstance(value, Real | Tensor) or callable(value)):
            raise TypeError(f"the value of head {head} must be a tensor, a number or a function; got {told(value)}")
    shapes = [(1, 1, 1, *value.shape)[-3:] for value in chosen.values() if isinstance(value, Tensor)]
    changes = {head: partial(_replaced, head, value) for head, value in chosen.items()}
    with Edit(local=local) as edit:
        _change_heads(edit, structure, changes, shapes)
        yield


def intercept(edit: Edit, site: Site, visit: Callable[[Tensor], Tensor | None]) -> None:
    """Show `visit` the heads' outputs [B, ..., Q, heads, head_size]. What it returns, unless None, replaces them."""

    def hook(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        outputs = args[0].unflatten(-1, (len(site.heads), site.head_size))
        changed = visit(outputs if outputs.ndim > 3 else outputs[None])
        return None if changed is None else (changed.reshape(args[0].shape), *args[1:])

    lend_forward(edit, site.module)
    # This must run before a sharded projection's own hook, which joins this rank's heads with the others'.
    edit.before(site.output.module, hook, prepend=True)


def _change_heads(
    edit: Edit, structure: Structure, changes: Mapping[Head, Change], shapes: list[tuple[int, ...]]
) -> None:
    """`shapes` are those of the tensors that the changes hold, as [B, Q, Dv]."""
    model, sites = structure.model, structure.sites

    def change(site: Site, cursor: Cursor | None, outputs: Tensor) -> Tensor:
        start = cursor.take() if cursor else 0
        pairs = zip(site.heads, outputs.unbind(-2), strict=True)
        return torch.stack([changes[head](own, start) if head in changes else own for head, own in pairs], -2)

    if by_position := any(shape[1] > 1 for shape in shapes):
        patch_with(edit, model)
        keep_padded_length(edit, model)
    if by_position or any(shape[0] > 1 for shape in shapes):
        notice_generation(edit, model)
    leave_fused_kernel(edit, model)
    for site in sites:
        if any(head in changes for head in site.heads):
            intercept(edit, site, partial(change, site, Cursor(site, sites).follow(edit) if by_position else None))


def _gated(head: Head, gate: float | Tensor, output: Tensor, start: int) -> Tensor:
    factor = torch.as_tensor(gate, dtype=output.dtype, device=output.device)
    if factor.numel() == 1:
        return output * factor.reshape(())
    factor = factor.reshape(len(factor), *[1] * (output.ndim - 3), -1, 1)
    if (fitted := _fitted(factor, output, start, beyond=torch.ones_like(output))) is None:
        raise misfit_gate(head, gate, len(output), output.shape[-2])
    return output * fitted


def _replaced(head: Head, value: Replacement, output: Tensor, start: int) -> Tensor:
    given = value(output.clone()) if callable(value) else value  # a function may write into its argument
    if not isinstance(given, Real | Tensor):
        raise TypeError(f"the function for head {head} must return a tensor; got {told(given)}")
    tensor = torch.as_tensor(given, dtype=output.dtype, device=output.device)
    fitted = _broadcast(tensor, output) if callable(value) else _fitted(tensor, output, start, beyond=output)
    if fitted is None:
        raise ValueError(
            f"the value of head {head} must broadcast to its output, [B, Q, Dv] = {list(output.shape)}; "
            f"got {told(given)}"
        )
    return fitted


def _fitted(values: Tensor, output: Tensor, start: int, beyond: Tensor) -> Tensor | None:
    """The part of `values` that falls on this pass, with `beyond` past their end. None if they cannot fit."""
    if is_generating.get() and values.ndim == output.ndim and 1 < len(values) < len(output):
        values = values.repeat_interleave(len(output) // len(values), 0)  # as for beams and several returned sequences
    if values.ndim < 2 or values.shape[-2] == 1 or not (start or is_generating.get()):
        return _broadcast(values, output)
    values = values[..., start : start + output.shape[-2], :]
    covered = _broadcast(values, output[..., : values.shape[-2], :])
    return None if covered is None else torch.cat([covered, beyond[..., values.shape[-2] :, :]], -2)


def _broadcast(values: Tensor, output: Tensor) -> Tensor | None:
    pairs = zip(reversed(values.shape), reversed(output.shape), strict=False)
    fits = values.ndim <= output.ndim and all(given in (1, needed) for given, needed in pairs)
    return values.expand_as(output) if fits else None
