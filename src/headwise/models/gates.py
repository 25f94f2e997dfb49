"""Read or scale what each head hands to the output projection."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from numbers import Real

import torch
from torch import Tensor, nn

from headwise.models.edits import Edit
from headwise.models.heads import attention_sites, list_heads
from headwise.models.names import HeadLike, choose_heads
from headwise.models.structure import Site
from headwise.models.torch_layers import lend_forward


@contextmanager
def gate_heads(model: nn.Module, gates: Mapping[HeadLike, float | Tensor], *, local: bool = False) -> Iterator[None]:
    """Within the block, multiply the output of each head (a Head or a name) by its gate. Zero switches a head off.

    A gate is a number, or a tensor with one element, which may need a gradient. With `local`, only the calling
    thread's passes are gated.
    """
    if not isinstance(gates, Mapping):
        raise TypeError(f'gates must map heads to numbers, as in {{"5.3": 0.0}}, got {type(gates).__name__}')
    present = list_heads(model)
    gates = {head: gate for name, gate in gates.items() for head in choose_heads(present, [name])}
    for head, gate in gates.items():
        if not (isinstance(gate, Real) or (isinstance(gate, Tensor) and gate.numel() == 1)):
            raise TypeError(f"the gate of head {head} must be one number, got {gate!r}")
        if isinstance(gate, Real) and not math.isfinite(gate):
            raise ValueError(f"the gate of head {head} must be finite, got {gate}")

    def scale(site: Site, outputs: Tensor) -> Tensor:
        # Stacked anew on each pass, so that a gate can be trained inside one block.
        row = [torch.as_tensor(gates.get(head, 1.0), dtype=outputs.dtype, device=outputs.device) for head in site.heads]
        return _scale(torch.stack([gate.reshape(()) for gate in row]), outputs)

    with Edit(local=local) as edit:
        for site in attention_sites(model):
            if any(head in gates for head in site.heads):
                intercept(edit, site, partial(scale, site))
        yield


@contextmanager
def gating(gates: Mapping[Site, Tensor]) -> Iterator[None]:
    """Scale each site's heads by its gates: [heads], or [B, heads] for one an example. Gradients reach the gates."""
    with Edit() as edit:
        for site, gate in gates.items():
            intercept(edit, site, partial(_scale, gate))
        yield


@contextmanager
def intercepting(site: Site, visit: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
    with Edit() as edit:
        intercept(edit, site, visit)
        yield


def intercept(edit: Edit, site: Site, visit: Callable[[Tensor], Tensor | None]) -> None:
    """Show `visit` the heads' outputs [B, ..., Q, heads, head_size]. What it returns, unless None, replaces them."""

    def hook(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        outputs = args[0].unflatten(-1, (len(site.heads), site.head_size))
        changed = visit(outputs if outputs.ndim > 3 else outputs[None])
        return None if changed is None else (changed.reshape(args[0].shape), *args[1:])

    lend_forward(edit, site.module)
    # First, because a sharded projection has a hook that joins the rank's own heads with the others'.
    edit.before(site.output.module, hook, prepend=True)


def _scale(gate: Tensor, outputs: Tensor) -> Tensor:
    if gate.ndim == 2:
        gate = gate.reshape(len(gate), *[1] * (outputs.ndim - 3), -1)
    return outputs * gate.to(outputs)[..., None]
