"""Activation patching: how much of the clean run's answer each head carries."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from headwise.acceleration.matrices import drop_rounding
from headwise.analysis.causes.positions import Positions, check_lined_up, chosen_places, real_queries
from headwise.analysis.causes.reuse import ActivationCache
from headwise.data.batching import Batch
from headwise.models.edits import Edit
from headwise.models.gates import intercept
from headwise.models.heads import check_unsharded
from headwise.models.names import Head, Heads, choose_heads
from headwise.models.structure import Site
from headwise.nn.cache import KVCache
from headwise.running.inputs import AnyBatch, checked_batches
from headwise.running.runner import DECODER_INPUTS, Runner, measuring
from headwise.support.progress import Progress

Method = Literal["patch", "gradient"]
Metric = Callable[[Any], Tensor]  # of the model's output
Visit = Callable[[Site, int, Tensor], Tensor | None]  # a site, how often it has run in this pass, and its outputs


class Trace(NamedTuple):
    effects: dict[Head, float]
    clean: float  # the mean metric
    corrupt: float


def trace_heads(
    model: nn.Module,
    clean: AnyBatch,
    corrupt: AnyBatch,
    metric: Metric,
    *,
    method: Method = "patch",
    positions: Positions | None = None,
    heads: Heads | None = None,
    progress: bool = False,
) -> dict[Head, float]:
    """Each head's effect: the mean rise in `metric` when the corrupt run takes that head's output from the clean run.

    Args:
        clean, corrupt: batches that line up token for token. A batch is the model's keyword arguments; or for a module
            of your own, a tensor.
        metric: given the model's output, it returns a number for each sample, [B].
        method: "patch" is exact, and makes a pass for each head. "gradient" is its first-order estimate, for all heads
            from one backward pass.
        positions: patch only these. Numbers or a slice count each sample's real tokens, so -1 is its last; [B, n]
            numbers give each sample its own. Booleans [B, Q] mark places in the padded batch.
        heads: names such as "9.9" or "9.*". The default is all.
        progress: report on stderr.
    """
    with tracing(model, method, heads, Progress(progress)) as tracer:
        return tracer.trace(clean, corrupt, metric, positions).effects


@contextmanager
def tracing(model: nn.Module, method: Method, heads: Heads | None, progress: Progress) -> Iterator["Tracer"]:
    """A tracer on a private copy of `model`, which serves any number of batches."""
    if method not in get_args(Method):
        raise ValueError(f"method must be one of {', '.join(get_args(Method))}; got {method!r}")
    with measuring(), Edit() as edit:
        runner = Runner(model)
        check_unsharded(runner.sites)
        drop_rounding(runner.model)  # rounding would drown the smaller effects
        chosen = choose_heads(runner.structure.heads, heads)
        if not chosen:
            raise ValueError("there are no heads to trace: heads is empty, or the model has none left")
        yield Tracer(runner, chosen, ActivationCache(edit, runner.structure) if method == "patch" else None, progress)


def one_batch(runner: Runner, given: AnyBatch) -> Batch:
    """The batch, checked and prepared so that it can be run many times."""
    batch = next(checked_batches([given]), None)
    if batch is None:
        raise ValueError("the batch is empty: give at least one sample")
    if any(isinstance(value, KVCache) or hasattr(value, "get_seq_length") for value in batch.values()):
        raise ValueError("the batch holds a cache, which each pass would change: give the whole sequences instead")
    if runner.writes and all(batch.get(name) is None for name in ("labels", *DECODER_INPUTS)):
        raise ValueError("an encoder-decoder needs decoder_input_ids or labels in the batch, for its decoder to read")
    return runner.prepare(batch)


class Tracer:
    def __init__(self, runner: Runner, heads: list[Head], reuse: ActivationCache | None, progress: Progress) -> None:
        self.runner, self.heads, self.reuse, self.progress = runner, heads, reuse, progress
        self.sites = runner.sites_of(heads)

    def trace(self, clean: AnyBatch, corrupt: AnyBatch, metric: Metric, positions: Positions | None) -> Trace:
        if not callable(metric):
            raise TypeError(f"metric must be a function of the model's output; got {metric!r:.60}")
        batches = one_batch(self.runner, clean), one_batch(self.runner, corrupt)
        check_lined_up(*batches, given=(clean, corrupt))
        sources: dict[tuple[Site, int], tuple[Tensor, Tensor]] = {}  # the clean outputs, and where to take them

        def keep(site: Site, call: int, outputs: Tensor) -> None:
            shape = len(outputs), outputs.shape[-3]
            places = torch.ones(shape, dtype=torch.bool)
            if positions is not None:
                places = chosen_places(positions, real_queries(self.runner, batches[0], site.stack, shape))
            places = places.reshape(shape[0], *[1] * (outputs.ndim - 4), shape[1], 1, 1)
            sources[site, call] = outputs.clone(), places.to(outputs.device)

        def source(site: Site, call: int, outputs: Tensor) -> tuple[Tensor, Tensor]:
            if (site, call) not in sources or sources[site, call][0].shape != outputs.shape:
                raise ValueError(f"clean and corrupt do not line up in {site.path}, which runs differently on them")
            return sources[site, call]

        if self.reuse is None:
            on_clean = self._measure(batches[0], metric, keep)
            on_corrupt, effects = self._estimate(batches[1], metric, source)
        else:
            on_corrupt = self._measure(batches[1], metric, lambda *_: None, is_first=True)
            on_clean = self._measure(batches[0], metric, keep)
            patched = self._patch(batches[1], metric, source)
            effects = {head: float(value - on_corrupt) for head, value in patched}
        if not torch.tensor(list(effects.values())).isfinite().all():
            raise ValueError("the effects are not finite: look for NaN in the batches or the metric, and try float32")
        return Trace({head: effects[head] for head in self.heads}, float(on_clean), float(on_corrupt))

    def _patch(self, batch: Batch, metric: Metric, source: Callable) -> Iterator[tuple[Head, Tensor]]:
        def take(head: Head, site: Site, call: int, outputs: Tensor) -> Tensor | None:
            if head not in site.heads:
                return None
            clean, places = source(site, call, outputs)
            is_head = torch.tensor([other == head for other in site.heads], device=outputs.device)
            return clean.where(places & is_head[:, None], outputs)

        for head in self.progress.track(self.heads, "head"):
            yield head, self._measure(batch, metric, partial(take, head))

    def _estimate(self, batch: Batch, metric: Metric, source: Callable) -> tuple[Tensor, dict[Head, float]]:
        """Attribution patching: the metric's gradient along each head's change from its corrupt to its clean output."""
        shares = {site: torch.zeros(len(site.heads), 1, requires_grad=True) for site in self.sites}

        def move(site: Site, call: int, outputs: Tensor) -> Tensor:
            clean, places = source(site, call, outputs)
            step = shares[site].to(outputs.device) * (clean - outputs.detach()).where(places, 0)
            return outputs + step.to(outputs.dtype)

        with torch.enable_grad():
            value = self._measure(batch, metric, move)
            if not value.requires_grad:
                raise ValueError('no gradient reaches the heads: keep the metric differentiable, or use method="patch"')
            slopes = torch.autograd.grad(value, list(shares.values()), materialize_grads=True)
        heads = [head for site in self.sites for head in site.heads]
        return value.detach(), dict(zip(heads, torch.cat(slopes).flatten().tolist(), strict=True))

    def _measure(self, batch: Batch, metric: Metric, visit: Visit, *, is_first: bool = False) -> Tensor:
        """The mean metric of one pass."""
        calls: dict[Site, int] = defaultdict(int)
        samples = set()

        def count(site: Site, outputs: Tensor) -> Tensor | None:
            calls[site] += 1
            samples.add(len(outputs))
            return visit(site, calls[site], outputs)

        if self.reuse is not None:
            self.reuse.next_pass(is_first=is_first)
        with Edit() as edit:
            for site in self.sites:
                intercept(edit, site, partial(count, site))
            values = metric(self.runner.run(batch, with_labels=True))
        if not samples:
            raise ValueError("none of the chosen heads ran on these batches: choose others")
        # A layer may see several windows or choices of each sample.
        if (
            not isinstance(values, Tensor)
            or values.ndim > 1
            or all(size % (values.numel() or size + 1) for size in samples)
        ):
            got = f"shape {list(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
            raise ValueError(f"metric must return a tensor with a number for each sample, [{min(samples)}]; got {got}")
        return values.cpu().double().mean()
