"""How much each head matters."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import length_hint
from typing import Any

import torch
from torch import Tensor, nn

from headwise.analysis.scoring import Method, check_losses, choose_method, mean_scores, needs_labels
from headwise.checkpoints.loading import tokenizer_of_output
from headwise.data.batching import IGNORED, Batch
from headwise.models.edits import Edit
from headwise.models.gates import intercept
from headwise.models.heads import check_unsharded
from headwise.models.names import Head
from headwise.models.structure import Site
from headwise.running.inputs import LABELS, AnyBatch, as_given, checked_batches
from headwise.running.judge import Judge
from headwise.running.metrics import Metric, measure_named
from headwise.running.predictions import Output, Predictor
from headwise.running.ranks import Ranks, without_repeats
from headwise.running.runner import measuring
from headwise.running.texts import CHRF, WER
from headwise.support.progress import Progress

Loss = Callable[[Any, Any], Tensor]  # of the model's output and the batch


def score_heads(
    model: nn.Module,
    batches: Iterable[AnyBatch],
    *,
    method: Method | None = None,
    loss: Loss | None = None,
    metric: Metric | None = None,
    output: Output | None = None,
    progress: bool = False,
    group: "torch.distributed.ProcessGroup | None" = None,
) -> dict[Head, float]:
    """Each head's importance, as a mean over examples.

    A batch is the model's keyword arguments; or for a module of your own, a tensor or an (x, y) pair.

    - "sensitivity", the default, needs no labels: it estimates how far the model's own predictions or embeddings
      would move without the head.
    - "gradient", the default with a `loss`, is |d loss / d gate|, after Michel et al. 2019.
    - "ablation" switches each head off in turn. It gives the rise in the loss, or with neither labels nor a `loss`,
      exactly what "sensitivity" estimates. With a `metric`, as in `prune`, it is the default and gives its drop.

    `loss(output, batch)` returns one loss an example, or their mean; without it, the loss comes from "labels".
    `output` says how to read the model's output where that cannot be told. With a `torch.distributed` `group`, every
    process passes the same batches and runs its share of them, or passes its own; and gets the scores of all.
    """
    if metric is not None and (loss is not None or method not in (None, "ablation")):
        raise ValueError('a metric is measured by switching each head off: use it with no loss, and method="ablation"')
    method = choose_method(method, has_loss=loss is not None)
    score = {"sensitivity": _sensitivity, "gradient": _gradient, "ablation": _ablation}[method]

    with measuring():
        predictor = Predictor(model, output)
        check_unsharded(predictor.sites)
        ranks = Ranks(group, predictor.device)
        heads = predictor.structure.heads
        steps = Progress(progress and ranks.is_first)
        if metric is not None:
            is_of_text = isinstance(metric, str) and measure_named(metric) in (WER, CHRF)  # which is slow to write
            tokenizer = tokenizer_of_output(predictor.model) if is_of_text else None
            judge = Judge(predictor, list(checked_batches(batches)), ranks, steps, metric, tokenizer)
            return {head: judge(predictor).drop for head in _each_off(predictor.sites)}
        sums = torch.zeros(len(heads) + 1, dtype=torch.float64)  # the last counts examples
        batches = batches if group is None else without_repeats(batches)
        counted = steps.track(checked_batches(batches), "batch", length_hint(batches))
        for batch in ranks.share(counted, may_differ=True):
            for part in _equally_weighted(predictor, batch, loss):
                scores = score(predictor, part, loss)
                sums[:-1] += scores.cpu().double().sum(0)
                sums[-1] += len(scores)
        sums = ranks.total(sums)
    return mean_scores(heads, sums[:-1].tolist(), sums[-1].item())


def _equally_weighted(predictor: Predictor, batch: Batch, loss: Loss | None) -> list[Batch]:
    """The batch; or its labelled examples one by one, if `loss` is the model's own mean over all of their tokens."""
    labels = batch.get("labels")
    has_token_labels = isinstance(labels, Tensor) and labels.ndim == 2 and not labels.is_floating_point()
    if loss is None or labels is None or not (predictor.is_transformers and has_token_labels):
        return [batch]
    prepared = predictor.prepare(batch)
    output = predictor.run(prepared, with_labels=True)
    if loss(output, prepared) is not getattr(output, "loss", None):
        return [batch]
    predicted = labels[:, 1:] if predictor.task == "causal-lm" else labels
    by_row = {
        name: value
        for name, value in batch.items()
        if isinstance(value, Tensor) and value.shape[:1] == labels.shape[:1]
    }
    rows = (predicted != IGNORED).any(1).nonzero()
    return [batch | {name: value[row] for name, value in by_row.items()} for row in rows.tolist()]


def _sensitivity(predictor: Predictor, batch: Batch, _: Loss | None) -> Tensor:
    batch = predictor.prepare(batch)

    def objective() -> Tensor:
        prediction = predictor(batch)
        moved = prediction.per_example((prediction.rows * prediction.probe()).sum(-1))
        # The rows' terms have random signs, so the square of this estimates their mean square.
        return moved * prediction.real.sum(1).sqrt()

    return _gate_gradients(predictor.sites, objective).square() / 2


def _gradient(predictor: Predictor, batch: Batch, loss: Loss | None) -> Tensor:
    batch, counted = predictor.prepare(batch), []

    def objective() -> Tensor:
        losses, has_label = _losses(predictor, batch, loss)
        counted.append(has_label)
        return losses

    return _gate_gradients(predictor.sites, objective).abs()[counted[0]]


def _ablation(predictor: Predictor, batch: Batch, loss: Loss | None) -> Tensor:
    labelled = any(batch.get(name) is not None for name in LABELS)  # by the user: `prepare` may add some
    batch = predictor.prepare(batch)
    original = None if loss else predictor(batch)

    def measure() -> tuple[Tensor, Tensor]:
        if original is None or (original.targets is not None and labelled):
            return _losses(predictor, batch, loss)
        return original.per_example(predictor(batch).divergence(original)), original.real.new_ones(len(original.real))

    before, counted = measure()
    return torch.stack([measure()[0] - before for _ in _each_off(predictor.sites)], 1)[counted]


def _each_off(sites: list[Site]) -> Iterator[Head]:
    """Each head, which is switched off until the next is asked for."""

    def scale(gate: Tensor, outputs: Tensor) -> Tensor:
        return outputs * gate.to(outputs)[:, None]

    for site in sites:
        for head, gate in zip(site.heads, 1 - torch.eye(len(site.heads)), strict=True):
            with Edit() as edit:
                intercept(edit, site, partial(scale, gate))
                yield head


def _losses(predictor: Predictor, batch: Batch, loss: Loss | None) -> tuple[Tensor, Tensor]:
    """Each example's loss, and whether it has a label to count.

    A mean over the batch is repeated, which gives the same sums and, for each example, the same gradient.
    """
    if loss is None:
        prediction = predictor(batch)
        if prediction.targets is None:
            raise needs_labels()
        losses, labelled = prediction.label_losses(), prediction.labelled
        return prediction.per_example(losses, labelled), prediction.per_example(labelled.to(losses)) > 0
    result, examples = predictor.call(batch, with_labels=True)
    losses = loss(result, as_given(batch))
    check_losses(losses, Tensor, examples)
    return losses.expand(examples), losses.new_ones(examples, dtype=torch.bool)


def _gate_gradients(sites: list[Site], objective: Callable[[], Tensor]) -> Tensor:
    """[B, heads]: the gradient of each example's objective, from one pass, since each has gates of its own."""
    gates: list[tuple[int, Tensor]] = []

    def gate(place: int, outputs: Tensor) -> Tensor:
        shape = (len(outputs), *[1] * (outputs.ndim - 3), outputs.shape[-2], 1)
        gates.append((place, outputs.new_ones(shape, requires_grad=True)))
        return outputs * gates[-1][1]

    with Edit() as edit, torch.enable_grad():
        for place, site in enumerate(sites):
            intercept(edit, site, partial(gate, place))
        values = objective()
        if not (gates and values.requires_grad):
            raise ValueError('no gradient reaches the heads: keep the loss differentiable, or use method="ablation"')
        found = torch.autograd.grad(values.sum(), [gate for _, gate in gates], materialize_grads=True)
    sums = [values.new_zeros(len(values), len(site.heads), dtype=torch.float32) for site in sites]
    for (place, _), gradient in zip(gates, found, strict=True):
        # A module may run more than once, or on several windows of each example.
        sums[place] += gradient.reshape(len(values), -1, len(sites[place].heads)).sum(1)
    return torch.cat(sums, 1)
