"""Keep heads' maps, or scale their outputs, while an MLX module runs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import mlx.core as mx
from mlx import nn

from headwise.mlx.functional import attention_scores, attention_weights
from headwise.mlx.heads import Site, heads_of, sites_of
from headwise.mlx.taps import Pass, tapping
from headwise.models.names import Head, HeadLike, Heads, choose_heads
from headwise.models.requests import What, check_what, gates_by_head, misfit_gate


class Maps(dict[Head, mx.array]):
    """Each recorded head that has run, and its weights, scores or outputs. A name serves as a key too."""

    _removed: Sequence[Head] = ()  # the viewer marks these

    def __missing__(self, head: HeadLike) -> mx.array:
        raise KeyError(f"head {head!r} has no map: it is not being recorded, or has not run inside the `record` block")

    def __repr__(self) -> str:
        return f"<maps of {len(self)} heads>"


@contextmanager
def record(
    model: nn.Module, heads: Heads | None = None, *, what: What = "weights", local: bool = False
) -> Iterator[Maps]:
    """Keep the weights of `heads` (all by default) from the last pass that `model` makes within the block.

    `maps[head]` is [B, Q, K], before dropout. With `what="scores"` it is what the softmax was given, and with "outputs"
    what the head hands to the output projection, [B, Q, Dv]. With `local`, only the calling thread's passes are kept.
    """
    check_what(what)
    sites, maps = sites_of(model), Maps()
    order = choose_heads(heads_of(sites), heads)
    wanted = set(order)
    maps._removed = [head for site in sites for head in site.removed] if heads is None else []

    def keep(site: Site, seen: Pass, outputs: mx.array) -> mx.array:
        columns = [column for column, head in enumerate(site.heads) if head in wanted]
        if what == "outputs":
            values = mx.take(outputs, mx.array(columns), -3)
        else:
            compute = attention_scores if what == "scores" else attention_weights
            values = compute(seen.q, seen.k, seen.mask, heads=columns, **seen.options)
        values = mx.stop_gradient(values if values.ndim > 3 else values[None])
        found = maps | {site.heads[column]: values[..., at, :, :] for at, column in enumerate(columns)}
        maps.clear()
        maps.update({head: found[head] for head in order if head in found})
        return outputs

    with tapping(((site.layer, partial(keep, site)) for site in sites if wanted.intersection(site.heads)), local=local):
        yield maps


@contextmanager
def gate_heads(model: nn.Module, gates: Mapping[HeadLike, float | mx.array], *, local: bool = False) -> Iterator[None]:
    """Within the block, multiply the output of each head (a Head or a name) by its gate. Zero switches a head off.

    A gate is a number, or an array, which may be differentiated: one element, [B] for a gate a sample, or [B, Q] for
    one a position. With `local`, only the calling thread's passes are gated.
    """
    sites = sites_of(model)
    chosen = gates_by_head(heads_of(sites), gates, mx.array)

    def gate(site: Site, _: Pass, outputs: mx.array) -> mx.array:
        shape = outputs.shape[0], outputs.shape[-2]
        factors = mx.stack([_spread(head, chosen.get(head, 1), shape, outputs.dtype) for head in site.heads], 1)
        return outputs * factors.reshape(shape[0], *[1] * (outputs.ndim - 4), len(site.heads), shape[1], 1)

    visits = ((site.layer, partial(gate, site)) for site in sites if chosen.keys() & site.heads)
    with tapping(visits, local=local, reaches_twins=True):
        yield


def _spread(head: Head, gate: float | mx.array, shape: tuple[int, int], dtype: mx.Dtype) -> mx.array:
    factor = gate.astype(dtype) if isinstance(gate, mx.array) else mx.array(float(gate), dtype)
    factor = factor.reshape(1, 1) if factor.size == 1 else factor[:, None] if factor.ndim == 1 else factor
    if any(given not in (1, needed) for given, needed in zip(factor.shape, shape, strict=True)):
        raise misfit_gate(head, gate, *shape)
    return mx.broadcast_to(factor, shape)
