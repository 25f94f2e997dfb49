"""How much each head of an MLX module matters."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate, pairwise
from operator import length_hint
from typing import Any, get_args

import mlx.core as mx
import numpy as np
from mlx import nn

from headwise.analysis.scoring import Method, check_losses, choose_method, mean_scores, needs_labels
from headwise.mlx.heads import Site, heads_of, list_heads, sites_of
from headwise.mlx.predictions import Batch, Call, Output, Reader, calls_of
from headwise.mlx.taps import Pass, tapping, twin_of
from headwise.models.names import Head
from headwise.support.progress import Progress

Loss = Callable[[Any, Any], mx.array]  # of the model's output and the batch
Objective = Callable[[Any], mx.array]  # from the model's output to a number for each example


def score_heads(
    model: nn.Module,
    batches: Iterable[Batch],
    *,
    method: Method | None = None,
    loss: Loss | None = None,
    output: Output | None = None,
    progress: bool = False,
) -> dict[Head, float]:
    """Each head's importance, as a mean over examples. The methods and scores are those of `headwise.score_heads`.

    A batch is an array, an (x, y) pair, or the model's keyword arguments. `loss(output, batch)` returns one loss an
    example, or their mean. `output` says whether the model gives "logits" or "values", where that cannot be told.
    """
    method = choose_method(method, has_loss=loss is not None)
    if output is not None and output not in get_args(Output):
        raise ValueError(f"output must be one of {', '.join(get_args(Output))}; got {output!r}")
    if not (heads := list_heads(model)):
        raise ValueError(f"{type(model).__name__} has no heads left")
    model = twin_of(model)
    sites = [site for site in sites_of(model) if site.heads]
    sums, count = np.zeros(len(heads)), 0
    for call in Progress(progress).track(calls_of(batches), "batch", length_hint(batches)):
        scores = _scores(model, sites, call, method, loss, output)
        sums, count = sums + scores.sum(0, dtype=np.float64), count + len(scores)
    return mean_scores(heads, sums.tolist(), count)


def _scores(
    model: nn.Module, sites: list[Site], call: Call, method: Method, loss: Loss | None, output: Output | None
) -> np.ndarray:
    """[examples that count, heads]."""
    result, examples = _counted(model, sites, call)
    if loss is None:
        objective, counted = _objective(Reader(call, result, examples, output), method)
    else:
        objective, counted = partial(_own_losses, loss, call, examples), np.ones(examples, bool)

    def gated(gates: mx.array) -> mx.array:
        """Each example has gates of its own, so that one backward pass gives all their gradients."""
        ends = accumulate((len(site.heads) for site in sites), initial=0)
        own = [gates[:, start:end] for start, end in pairwise(ends)]
        with tapping(((site.layer, partial(_gate, each)) for site, each in zip(sites, own, strict=True)), local=True):
            return objective(call.run(model))

    ones = mx.ones((examples, len(heads_of(sites))))
    if method == "ablation":
        before = objective(result)
        return np.stack([np.array(gated(ones - off) - before) for off in mx.eye(ones.shape[1])], 1)[counted]
    gradients = np.array(mx.grad(lambda gates: gated(gates).sum())(ones))[counted]
    return np.abs(gradients) if method == "gradient" else np.square(gradients) / 2


def _counted(model: nn.Module, sites: list[Site], call: Call) -> tuple[Any, int]:
    """The model's output, and the number of examples."""
    sizes: list[int] = []

    def count(_: Pass, outputs: mx.array) -> mx.array:
        sizes.append(len(outputs))
        return outputs

    with tapping(((site.layer, count) for site in sites), local=True):
        result = call.run(model)
    if not sizes:
        raise ValueError(
            f"a copy of {type(model).__name__} ran none of its attention layers. If it calls them through a function "
            "that it stores, such as a compiled one, score it without that"
        )
    return result, sizes[0]


def _objective(reader: Reader, method: Method) -> tuple[Objective, np.ndarray]:
    """What the gates are judged by, and which examples count."""
    every = np.ones(reader.examples, bool)
    if method == "sensitivity":
        # The rows' terms have random signs, so the square of this estimates their mean square.
        probe, roots = reader.probe(), mx.array(reader.real.sum(1) ** 0.5, mx.float32)
        return lambda result: reader.per_example((reader.rows(result) * probe).sum(-1)) * roots, every
    if (targets := reader.targets()) is not None:
        return partial(reader.label_losses, *targets), targets[1].sum(1) > 0
    if method == "gradient":
        raise needs_labels()
    return reader.divergences, every


def _own_losses(loss: Loss, call: Call, examples: int, result: object) -> mx.array:
    """A mean over the batch is repeated, which gives the same sums and, for each example, the same gradient."""
    losses = loss(result, call.given)
    check_losses(losses, mx.array, examples)
    return mx.broadcast_to(losses.astype(mx.float32), (examples,))


def _gate(gates: mx.array, _: Pass, outputs: mx.array) -> mx.array:
    each = mx.repeat(gates, len(outputs) // len(gates), 0)  # a layer may run on several windows of each example
    return outputs * each.astype(outputs.dtype).reshape(len(outputs), *[1] * (outputs.ndim - 4), -1, 1, 1)
