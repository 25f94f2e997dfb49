"""Read or scale what each head hands to the output projection."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from headwise.models.heads import attention_sites, list_heads
from headwise.models.names import choose_heads
from headwise.models.structure import Site
from headwise.models.torch_layers import is_torchs


@contextmanager
def gate_heads(model: nn.Module, gates: Mapping[Any, float | Tensor]) -> Iterator[None]:
    """Within the block, multiply the output of each head (a Head or a name) by its gate. Zero switches a head off.

    A gate is a number, or a tensor with one element, which may need a gradient.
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

    with ExitStack() as stack:
        for site in attention_sites(model):
            if any(head in gates for head in site.heads):
                stack.enter_context(intercepting(site, partial(scale, site)))
        yield


@contextmanager
def gating(gates: Mapping[Site, Tensor]) -> Iterator[None]:
    """Scale each site's heads by its gates: [heads], or [B, heads] for one an example. Gradients reach the gates."""
    with ExitStack() as stack:
        for site, gate in gates.items():
            stack.enter_context(intercepting(site, partial(_scale, gate)))
        yield


@contextmanager
def intercepting(site: Site, visit: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
    """Show `visit` the heads' outputs [B, ..., Q, heads, head_size]. What it returns, unless None, replaces them."""
    with ExitStack() as stack:
        if is_torchs(site.module):
            stack.enter_context(_calling_out_proj(site.module))
        # First, because a sharded projection has a hook that joins the rank's own heads with the others'.
        stack.enter_context(
            site.output.module.register_forward_pre_hook(partial(_intercept, site, visit), prepend=True)
        )
        yield


def is_intercepted(site: Site) -> bool:
    return any(getattr(hook, "func", None) is _intercept for hook in site.output.module._forward_pre_hooks.values())


def _intercept(
    site: Site, visit: Callable[[Tensor], Tensor | None], _: nn.Module, args: tuple[Tensor, ...]
) -> tuple[Tensor, ...] | None:
    outputs = args[0].unflatten(-1, (len(site.heads), site.head_size))
    changed = visit(outputs if outputs.ndim > 3 else outputs[None])
    return None if changed is None else (changed.reshape(args[0].shape), *args[1:])


def _scale(gate: Tensor, outputs: Tensor) -> Tensor:
    if gate.ndim == 2:
        gate = gate.reshape(len(gate), *[1] * (outputs.ndim - 3), -1)
    return outputs * gate.to(outputs)[..., None]


@contextmanager
def _calling_out_proj(module: nn.MultiheadAttention) -> Iterator[None]:
    """torch's layer reads the weights of `out_proj` and never calls it: lend it an identity, and project afterwards."""
    if type(module).forward is not nn.MultiheadAttention.forward:
        raise ValueError(
            f"cannot reach the heads of {type(module).__name__}, which has a forward of its own: "
            "derive it from headwise.compat.MultiheadAttention"
        )
    lent: list[Any] = []

    def lend(*_: Any) -> None:
        weight = module.out_proj.weight
        identity: Any = nn.Identity()
        identity.weight = torch.eye(module.embed_dim, dtype=weight.dtype, device=weight.device)
        identity.bias = None if module.out_proj.bias is None else torch.zeros_like(module.out_proj.bias)
        lent.append(module.out_proj)
        module.out_proj = identity

    def project(_: nn.Module, args: Any, result: tuple[Tensor, Tensor | None] | None) -> Any:
        if lent:
            module.out_proj = lent.pop()
        if result is None:  # the call raised
            return None
        merged, weights = result
        if merged.is_nested:
            padded = module.out_proj(merged.to_padded_tensor(0.0))
            rows = [row[: len(real)] for row, real in zip(padded, merged.unbind(), strict=True)]
            return torch.nested.as_nested_tensor(rows), weights
        if merged.ndim == 3 and not module.batch_first:
            return module.out_proj(merged.transpose(0, 1)).transpose(0, 1), weights
        return module.out_proj(merged), weights

    with module.register_forward_pre_hook(lend), module.register_forward_hook(project, prepend=True, always_call=True):
        try:
            yield
        finally:
            if lent:  # an interrupt skips even the hooks that are always called
                module.out_proj = lent[0]
