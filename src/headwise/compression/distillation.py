"""Train a shrunken model to give the original's hidden states and predictions. No labels are needed."""

import random
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from statistics import median_low

import torch
from torch import Tensor, nn

from headwise.compression.calibration import BATCH_TOKENS, joined
from headwise.data.batching import Batch, Piece
from headwise.models.adapters.tokens import longest_input
from headwise.running.predictions import Prediction, Predictor
from headwise.running.ranks import Ranks
from headwise.support.progress import Progress

_RATE = 4e-3  # of a matrix's root mean square, since families differ tenfold in that
_VECTOR_RATE = 1.5e-4
_WARM_UP = 0.1
_TEMPERATURE = 4.0
_SWAPPED = 0.1  # of a text's tokens
_SHORT = 64  # tokens. Two texts that fit in this many are joined.
_DRAWN = 128  # examples at a time, which are then batched by length
_FEWEST_ROWS = 4


def distilled(
    model: nn.Module,
    teacher: Predictor,
    dropped: Collection[int],
    pieces: Sequence[Piece],
    steps: int,
    ranks: Ranks,
    progress: Progress,
) -> nn.Module:
    """A trained copy of `model`, which lacks the teacher's `dropped` blocks. Each process takes a batch a step."""
    student = Predictor(model, teacher.output)
    blocks = [block.module for block in student.structure.blocks]
    taught = [block.module for at, block in enumerate(teacher.structure.blocks) if at + 1 not in dropped]
    weights = [weight for weight in nn.ModuleList(blocks).parameters() if weight.numel()]
    for weight in weights:
        weight.data = weight.data.clone()  # they were shared with the user's model
        weight.requires_grad_()
    masters = [weight.data.to(torch.promote_types(weight.dtype, torch.float32)) for weight in weights]
    rates = [_RATE * float(each.square().mean().sqrt()) if each.ndim > 1 else _VECTOR_RATE for each in masters]
    settings = [{"params": [master], "lr": rate} for master, rate in zip(masters, rates, strict=True)]
    optimiser = torch.optim.Adam(settings, fused=student.device.type in ("cpu", "cuda"))
    warm = max(1, round(_WARM_UP * steps))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / warm, (steps - step) / max(1, steps - warm))
    )
    batches = _batches(teacher, pieces, random.Random(0 if ranks.group is None else ranks.group.rank()))
    for _ in progress.track(range(steps), "distilling: step"):
        batch = teacher.prepare(next(batches))
        wanted = _with_states(teacher, taught, batch)
        with torch.enable_grad():
            loss = _loss(teacher, batch, _with_states(student, blocks, batch), wanted)
        for master, gradient in zip(masters, torch.autograd.grad(loss, weights, materialize_grads=True), strict=True):
            master.grad = ranks.total(gradient.to(master.dtype).contiguous())
        if nn.utils.clip_grad_norm_(masters, 1.0).isfinite():
            optimiser.step()
        schedule.step()
        for weight, master in zip(weights, masters, strict=True):
            if weight.dtype != master.dtype:
                weight.copy_(master)
    return student.model.requires_grad_(False)


def _with_states(predictor: Predictor, blocks: Sequence[nn.Module], batch: Batch) -> tuple[Prediction, list[Tensor]]:
    states: list[Tensor] = []
    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(
                block.register_forward_hook(
                    lambda _, __, out: states.append(out if isinstance(out, Tensor) else out[0])
                )
            )
        return predictor(batch), states


def _loss(
    teacher: Predictor, batch: Batch, ours: tuple[Prediction, list[Tensor]], theirs: tuple[Prediction, list[Tensor]]
) -> Tensor:
    (prediction, states), (wanted, wanted_states) = ours, theirs
    if wanted.kind == "logits" and not teacher.is_language_model:
        prediction, wanted = (replace(each, rows=each.rows / _TEMPERATURE) for each in (prediction, wanted))
        weight: Tensor | float = _TEMPERATURE
    elif wanted.kind == "logits":
        weight = 1.0
    else:
        weight = 8 / wanted.rows.square().sum(-1).mean().clamp(min=1e-12)
    total = loss = weight * prediction.divergence(wanted).mean()
    for state, target in zip(states, wanted_states, strict=True):
        errors = (state.float() - target).square().sum(-1) / target.float().square().sum(-1).clamp(min=1e-12)
        counted = teacher.real_tokens(batch, target.shape[:2]) if teacher.batch_first and target.ndim == 3 else None
        if state is states[-1] and not teacher.is_language_model:  # a classifier reads only one token of this
            counted = torch.autograd.grad(loss, state, retain_graph=True, materialize_grads=True)[0].any(-1)
        total = total + (errors.mean() if counted is None else errors[counted].sum() / counted.sum().clamp(min=1))
    return total


def _batches(teacher: Predictor, pieces: Sequence[Piece], rng: random.Random) -> Iterator[Batch]:
    """Endless. A model has often learnt its own examples by heart, so an encoder's texts are mixed up anew."""
    is_text = all("input_ids" in piece.ragged for piece in pieces)
    mixes = is_text and not (teacher.is_language_model or teacher.has_decoder)
    words = [word for piece in pieces for word in _inner_words(piece)] if mixes else []
    room = longest_input(teacher.model, most=_SHORT)
    tokens = max(BATCH_TOKENS, _FEWEST_ROWS * median_low(piece.tokens for piece in pieces))
    while True:
        drawn = rng.sample(pieces, min(len(pieces), _DRAWN))
        drawn = [_mixed(piece, rng.choice(pieces), words, room, rng) for piece in drawn] if words else drawn
        batches = joined(drawn, teacher, tokens)
        rng.shuffle(batches)
        yield from batches


def _inner_words(piece: Piece) -> list[int]:
    """Its tokens, less those that mark the ends of a text, or of its two halves."""
    ids = piece.batch["input_ids"][0].tolist()
    return [word for word in ids if word not in (ids[0], ids[-1])]


def _mixed(piece: Piece, other: Piece, words: Sequence[int], room: int, rng: random.Random) -> Piece:
    ids, more = piece.batch["input_ids"][0].tolist(), other.batch["input_ids"][0].tolist()
    ends, batch = (ids[0], ids[-1]), piece.batch
    is_single = ids.count(ends[1]) == more.count(ends[1]) == 1 and (more[0], more[-1]) == ends
    if is_single and len(ids) + len(more) - 2 <= room and other.ragged == piece.ragged:
        ids = ids[:-1] + more[1:]
        batch = batch | {name: torch.cat([batch[name][:, :-1], other.batch[name][:, 1:]], 1) for name in piece.ragged}
        if "position_ids" in piece.ragged:
            return piece
    ids = [rng.choice(words) if word not in ends and rng.random() < _SWAPPED else word for word in ids]
    return piece._replace(batch=batch | {"input_ids": batch["input_ids"].new_tensor([ids])}, tokens=len(ids))
