"""Choose the integers of a model's weights by what it computes on some inputs."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from headwise.acceleration.gptq import Corrector
from headwise.acceleration.passes import CalibrationRunner, Survey
from headwise.acceleration.rounding import coarse, quantize, row_chunks
from headwise.acceleration.samples import made_up_batch, sampled_batches
from headwise.acceleration.selection import (
    Blocks,
    Group,
    Holders,
    Weight,
    as_matrix,
    blocks_of,
    by_block,
    chosen_weights,
    sharing_inputs,
)
from headwise.acceleration.workers import Workers
from headwise.backends.cpu.packed import Quantized
from headwise.models.adapters.transformers import models_in
from headwise.models.mapped import done_reading
from headwise.models.structure import Structure
from headwise.models.tasks import task_of
from headwise.running.inputs import AnyBatch, Batch
from headwise.support.progress import Progress

_INT4_TOKENS = 16_384  # about the most that int4 calibrates on
_SAMPLED_TOKENS = 8192
_SPARED_SHARE = 0.04  # of the weights that int4 could take, the most that stay in int8
_SLOW_WEIGHTS = 200_000_000  # from which int8 too shows its progress

Rounded = tuple[Holders, Quantized]


def quantize_weights(
    model: nn.Module, structure: Structure | None, precision: str, batches: Iterable[AnyBatch] | None
) -> Iterator[Rounded]:
    """Each parameter that is to be rounded, once: all that hold it, and its integers as [outputs, inputs].

    The model is only read, and a parameter is not read again once it has been given. The number of threads changes
    nothing in the result.
    """
    progress = Progress(precision == "int4" or sum(weight.numel() for weight in model.parameters()) >= _SLOW_WEIGHTS)
    blocks = blocks_of(model, structure) if precision == "int4" else {}
    with Workers() as workers:
        calibration = _Calibration(model, structure, blocks, batches, workers, progress)
        in_blocks, others = by_block(calibration.groups, blocks)
        yield from calibration.in_int4(in_blocks)
        for rounded in progress.track(workers.map(calibration.in_int8, others), "rounding: input", len(others)):
            yield from rounded


def input_scales(model: nn.Module, structure: Structure | None) -> dict[Weight, Tensor]:
    """For each weight that int8 takes, what its inputs are multiplied by if there are no batches."""
    with Workers() as workers:
        calibration = _Calibration(model, structure, {}, None, workers, Progress(False))
        scales = zip(calibration.groups, workers.map(calibration.smoothing, calibration.groups), strict=True)
        return {weight: scale for group, scale in scales for holders in group for weight in holders}


class _Candidate(NamedTuple):
    holders: Holders
    quantized: Quantized  # in int4
    errors: Tensor | None  # as `Corrector` gives them


class _Calibration:
    """Surveys the whole model on `batches`, or else each transformers model in it on inputs of its own."""

    def __init__(
        self,
        model: nn.Module,
        structure: Structure | None,
        blocks: Blocks,  # those that int4 takes
        batches: Iterable[AnyBatch] | None,
        workers: Workers,
        progress: Progress,
    ) -> None:
        self._structure, self._blocks, self._workers, self._progress = structure, blocks, workers, progress
        self._parts: list[CalibrationRunner] = []
        self._survey = Survey()
        if batches is not None:
            self._look(model, batches)
        reached: set[nn.Module] = set()
        for inner in reversed(models_in(model)) if batches is None else ():
            if inner not in reached:
                # A model that needs more than one kind of input is left to its parts.
                with suppress(TypeError, ValueError, AttributeError, IndexError, RuntimeError):
                    self._look(inner, self._own_batches(inner))
                    reached.update(inner.modules())
        called = self._survey.called if self._parts else None
        self.groups = sharing_inputs(structure, chosen_weights(model, structure, called))

    def smoothing(self, group: Group) -> Tensor:
        """Input scales that move half of each channel's size into the weights (SmoothQuant, Xiao et al. 2023).

        Once turned, the error of a product goes with the lengths of its vectors, so sizes are roots of summed squares.
        """
        squares = self._survey.squares
        seen = [squares[weight] for holders in group for weight in holders if weight in squares]
        if not seen:
            return torch.ones(as_matrix(group[0]).shape[1], dtype=torch.float32, device="cpu")
        columns = [_column_shares(as_matrix(holders)) for holders in group]
        scale = (_sizes(columns) / _sizes(seen)).sqrt()
        return coarse(scale / scale.median())

    def in_int8(self, group: Group) -> list[Rounded]:
        input_scale = self.smoothing(group)
        return [(holders, _nearest(holders, input_scale, "int8")) for holders in group]

    def in_int4(self, in_blocks: Mapping[nn.Module, list[Group]]) -> Iterator[Rounded]:
        """Those that it would harm most for their size stay in int8."""
        places = [holders[0] for groups in in_blocks.values() for group in groups for holders in group]
        sensitivities: dict[nn.Module, Tensor] = {}
        for part in self._parts if places else ():
            sensitivities |= part.sensitivities({module for module, name in places if name == "weight"})

        def harm(candidate: _Candidate) -> float:
            if candidate.errors is None or (weights := sensitivities.get(candidate.holders[0][0])) is None:
                return 0.0
            return float((candidate.errors * weights).numpy().sum()) / as_matrix(candidate.holders).numel()

        candidates = sorted(self._candidates(in_blocks), key=harm)
        room = _SPARED_SHARE * sum(as_matrix(candidate.holders).numel() for candidate in candidates)
        while candidates:
            holders, quantized, _ = candidate = candidates.pop()
            if harm(candidate) > 0 and (size := as_matrix(holders).numel()) <= room:
                room, quantized = room - size, _nearest(holders, quantized.input_scale, "int8")
            yield holders, quantized

    def _candidates(self, in_blocks: Mapping[nn.Module, list[Group]]) -> Iterator[_Candidate]:
        """Only one block's inputs are held at a time."""
        part_of = {block: part for part in self._parts for block in part.survey.called if block in in_blocks}
        for block in self._progress.track(list({**part_of, **in_blocks}), "rounding: block"):
            groups = sorted(in_blocks[block], key=lambda group: -as_matrix(group[0]).shape[1])  # the longest job first
            weights = [[weight for holders in group for weight in holders] for group in groups]
            seen = part_of[block].inputs(block, weights) if block in part_of else [[] for _ in groups]
            for candidates in self._workers.map(self._corrected, zip(groups, seen, strict=True)):
                yield from candidates

    def _corrected(self, job: tuple[Group, list[Tensor]]) -> list[_Candidate]:
        group, seen = job
        input_scale = self.smoothing(group)
        if not sum(map(len, seen)):
            return [_Candidate(holders, _nearest(holders, input_scale, "int4"), None) for holders in group]
        correct, candidates = Corrector(seen, input_scale), []
        seen.clear()
        for holders in group:
            candidates.append(_Candidate(holders, *correct(as_matrix(holders))))
            done_reading(as_matrix(holders))
        return candidates

    def _own_batches(self, model: nn.Module) -> Iterable[AnyBatch]:
        if not self._blocks or task_of(model) != "causal-lm":
            return [made_up_batch(model, 64 if self._blocks else 2)]
        in_int8 = quantize_weights(model, self._structure, "int8", None)
        return sampled_batches(model, in_int8, _SAMPLED_TOKENS, self._workers, self._progress)

    def _look(self, model: nn.Module, batches: Iterable[AnyBatch]) -> None:
        passes = CalibrationRunner(model, self._structure, self._blocks, self._workers)
        pieces: Iterable[Batch] = passes.pieces(batches)
        if not self._blocks:
            passes.look(self._progress.track(pieces, "calibrating: batch"))
        else:
            if isinstance(batches, Sequence):  # they may not all be needed, and neighbours are alike
                pieces = random.Random(0).sample(every := list(pieces), len(every))
            passes.keep(self._progress.track(pieces, "calibrating: batch"), _INT4_TOKENS)
        self._parts.append(passes)
        self._survey.add(passes.survey)


def _nearest(holders: Holders, input_scale: Tensor | None, precision: str) -> Quantized:
    quantized = quantize(as_matrix(holders), input_scale, precision)
    done_reading(as_matrix(holders))
    return quantized


def _column_shares(weight: Tensor) -> Tensor:
    """Of the sum of its squares."""
    squares = weight.new_zeros(weight.shape[1], dtype=torch.float32)
    for rows in row_chunks(weight):
        squares += weight[rows].float().square().nan_to_num_(0, 0).sum(0)
    return (squares / squares.sum()).nan_to_num_(0)


def _sizes(squares: Sequence[Tensor]) -> Tensor:
    """A channel that happened to be quiet must not be magnified, as it may not stay so."""
    sizes = torch.stack(list(squares)).sum(0).sqrt()
    usable = sizes[sizes.isfinite() & (sizes > 0)]
    typical = float(usable.median()) if len(usable) else 1.0
    return sizes.nan_to_num(typical, typical).clamp(typical / 4, typical * 1e6)
