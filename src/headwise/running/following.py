"""Learn from one batch what a module of the user's own is made of, and whether it is a language model."""

import inspect
from contextlib import suppress

import torch
from torch import Tensor, nn

from headwise.data.batching import Batch
from headwise.models.edits import Edit
from headwise.models.following.findings import Findings, Vocabulary
from headwise.models.following.follow import follow
from headwise.models.made_up import Call, main_output
from headwise.running.inputs import FIRST_ARGUMENT, LABELS
from headwise.running.predictions import Predictor
from headwise.running.runner import with_targets


def followed(model: nn.Module, batch: Batch) -> tuple[Findings, Call]:
    """What a pass on this batch shows, and the arguments of that pass."""
    predictor = Predictor(model)
    batch = predictor.prepare(batch)
    if takes_targets := _wants_targets(predictor, batch):
        batch = with_targets(batch)
    bound = predictor.bound(predictor.model, batch)
    findings = follow(predictor.model, call := Call(bound.args, bound.keywords))
    vocabulary = _vocabulary(predictor, batch, findings)
    return findings._replace(vocabulary=vocabulary, takes_targets=takes_targets), call


def _vocabulary(predictor: Predictor, batch: Batch, findings: Findings) -> Vocabulary | None:
    axis = int("" not in findings.time_first)  # of the positions
    looked_up: list[tuple[nn.Embedding, Tensor]] = []
    with Edit() as edit:
        for table in predictor.model.modules():
            if isinstance(table, nn.Embedding):
                edit.before(table, lambda table, args: looked_up.extend((table, ids) for ids in args[:1]))
        result, examples = predictor.call(batch)
    if (logits := main_output(result)) is None or logits.ndim != 3 or logits.shape[1 - axis] != examples:
        return None
    if findings.readout is None and logits.shape[2] == len(predictor.sites[-1].output.weight):
        return None  # these are its states, and it only happens to have as many tokens as it is wide
    found = []
    for entry, ids in batch.items():
        tables = [each for each, read in looked_up if each.num_embeddings == logits.shape[2] and _are_same(read, ids)]
        if tables and ids.shape == logits.shape[:2] and entry not in LABELS:
            predicts_next = _is_causal(predictor, batch, entry, logits, axis) and _are_tokens(batch, ids, axis)
            found.append(Vocabulary(entry, predicts_next, tables[0].padding_idx, batch_first=axis == 1))
    return max(found, key=lambda each: each.predicts_next, default=None)


def _are_same(read: Tensor, ids: object) -> bool:
    return isinstance(ids, Tensor) and ids.ndim == 2 and (torch.equal(read, ids) or torch.equal(read, ids.T))


def _is_causal(predictor: Predictor, batch: Batch, entry: str, logits: Tensor, axis: int) -> bool:
    """Whether the first position's logits stay as they were when every later token changes."""
    changed = batch[entry].clone()
    later = changed.transpose(0, axis)[1:]
    later.copy_((later + 1) % logits.shape[-1])
    found = main_output(predictor.run(batch | {entry: changed}))
    return (
        found is not None and _is_close(found.select(axis, 0), logits.select(axis, 0)) and not _is_close(found, logits)
    )


def _are_tokens(batch: Batch, ids: Tensor, axis: int) -> bool:
    """Whether the labels, if there are any, are the ids or the next ids. Other labels are for another task."""
    if (labels := batch.get("labels")) is None:
        return True
    if not isinstance(labels, Tensor) or labels.shape != ids.shape:
        return False
    labels, ids = labels.transpose(0, axis), ids.transpose(0, axis)
    # A text's end token may be a label and not an input, so a few may differ.
    pairs = ((one[one >= 0], other[one >= 0]) for one, other in ((labels, ids), (labels[:-1], ids[1:])))
    return any((one == other).float().mean() > 0.75 for one, other in pairs)


def _wants_targets(predictor: Predictor, batch: Batch) -> bool:
    """Many decoders give only the last position's logits unless their second argument holds targets."""
    ids, parameters = batch.get(FIRST_ARGUMENT), inspect.signature(predictor.model.forward).parameters
    if ids is None or ids.is_floating_point() or ids.ndim != 2 or len(parameters) < 2:
        return False
    last = main_output(predictor.run(batch))
    if last is not None and last.shape[:-1] == (len(ids), 1) != ids.shape:
        with suppress(Exception):  # that argument may be for anything
            every = main_output(predictor.run(with_targets(batch)))
            return every is not None and every.shape[:-1] == ids.shape and _is_close(every[:, -1:], last)
    return False


def _is_close(one: Tensor, other: Tensor) -> bool:
    tolerance = max(1e-5, 2 * torch.finfo(other.dtype).eps)
    one, other = (each.float().nan_to_num(0, 0, 0) for each in (one, other))
    return bool((one - other).norm() <= tolerance * other.norm())
