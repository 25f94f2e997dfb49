"""Run calibration batches through a model in float32, and see what its projections are given."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import tee
from typing import NoReturn

import torch
from torch import Tensor, nn

from headwise.acceleration.parts import linears_of
from headwise.acceleration.selection import Blocks, Weight
from headwise.acceleration.widening import widen, widened
from headwise.acceleration.workers import Workers
from headwise.models.adapters.sentence import network_of
from headwise.models.adapters.transformers import models_in
from headwise.models.edits import Edit
from headwise.models.structure import Structure
from headwise.running.inputs import AnyBatch, Batch, checked_batches, main_input
from headwise.running.predictions import Predictor
from headwise.running.runner import Runner

_PIECE_TOKENS = 512
_SURVEYED_SHARE = 0.25
_GRADIENT_PIECES = 4
_GRADIENT_TOKENS = 256

Latest = dict[object, tuple[int, object]]  # for each stack, how many of its blocks have run, and the last one's output


@dataclass
class Survey:
    """What some passes showed."""

    # For each weight, its input channels' squares, summed over tokens that each count by one over the root of their
    # length. A decoder's first token can be a thousand times as long as the others: it must count, but not drown them.
    squares: dict[Weight, Tensor] = field(default_factory=dict)
    called: dict[nn.Module, None] = field(default_factory=dict)  # the blocks and tables, in order
    unchained: set[object] = field(default_factory=set)  # stacks in which a block does not just feed the next
    tokens: int = 0

    def add(self, other: "Survey") -> None:
        for weight, squares in other.squares.items():
            self.squares[weight] = self.squares.get(weight, 0) + squares
        self.called |= other.called
        self.unchained |= other.unchained
        self.tokens += other.tokens


class Twin:
    """One thread's private copy of a model. `modules` maps the original's modules to its own."""

    def __init__(self, model: nn.Module, *, has_heads: bool) -> None:
        self.runner = Predictor(model) if has_heads else Runner(model, needs_heads=False)
        self.modules = dict(zip(model.modules(), self.runner.model.modules(), strict=True))
        self.linears = {module: found for module in self.modules if (found := linears_of(module))}
        widen(self.runner.model)

    def run(
        self, edit: Edit, batch: Batch, watched: Iterable[nn.Module], see: Callable[[Weight, Tensor], None]
    ) -> None:
        """Show `see` the real, finite tokens that each watched weight reads: one tensor for all that share them."""
        latest: list[Tensor] = []

        def hook(module: nn.Module, _: object, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
            given = [*args, *(kwargs[name] for name in ("query", "key", "value") if name in kwargs)]
            for linear, x in zip(self.linears[module], given, strict=False):
                if isinstance(x, Tensor) and not x.is_nested and x.ndim and x.numel() and linear.weight.numel():
                    if not latest or x is not latest[0]:
                        latest[:] = x, self._tokens(batch, x)
                    see((module, linear.weights.name), latest[1])

        for module in watched:
            edit.before(self.modules[module], partial(hook, module), with_kwargs=True)
        # The logits take much time and memory, and no weight reads them.
        if (output_layer := getattr(self.runner.model, "get_output_embeddings", lambda: None)()) is not None:
            edit.before(output_layer, _stop)
        with suppress(_Enough):
            self.runner.run(batch)

    def _tokens(self, batch: Batch, x: Tensor) -> Tensor:
        is_kept = torch.linalg.vector_norm(x, dim=-1).isfinite()
        has_mask = x.ndim == 3 and self.runner.batch_first
        real = self.runner.real_tokens(batch, tuple(x.shape[:2])) if has_mask else None
        places = (is_kept if real is None else is_kept & real).flatten().nonzero()[:, 0]
        return x.reshape(-1, x.shape[-1]).index_select(0, places).float()


class CalibrationRunner:
    """For a model, or for a part of it that takes batches of its own."""

    def __init__(self, model: nn.Module, structure: Structure | None, blocks: Blocks, workers: Workers) -> None:
        inside = set(model.modules())
        self.survey = Survey()
        self._model, self._workers, self._local = model, workers, threading.local()
        self._blocks = {block: stack for block, stack in blocks.items() if block in inside}
        self._has_heads = structure is not None and any(site.heads for site in structure.sites if site.module in inside)
        self._is_transformers = network_of(model) in models_in(model)
        self._kept: list[tuple[Batch, Latest]] = []

    def pieces(self, batches: Iterable[AnyBatch]) -> Iterator[Batch]:
        """The batches, cut where that is known to be safe, so that each job is small."""
        for batch in map(widened, checked_batches(batches)):
            main = main_input(batch)
            if self._is_transformers and main.ndim > 1 and all(_has_rows(each, main) for each in batch.values()):
                step = max(1, _PIECE_TOKENS // main[0].numel())
                yield from (_cut(batch, slice(start, start + step)) for start in range(0, len(main), step))
            else:
                yield batch

    def look(self, pieces: Iterable[Batch], tokens: float = math.inf) -> int:
        """Survey them, until they have given so many tokens. Returns the size of those that were used."""
        size = 0
        for used, found in self._workers.map(self._surveyed, pieces):
            self.survey.add(found)
            size += used
            if self.survey.tokens >= tokens:
                break
        if not size:
            raise ValueError("batches is empty: give some to calibrate on, or None")
        return size

    def keep(self, pieces: Iterable[Batch], tokens: int) -> None:
        """Hold enough of them for about so many tokens, for the methods below. A survey needs only some of those."""
        surveyed, pieces = tee(pieces)
        room = self.look(surveyed, _SURVEYED_SHARE * tokens) * tokens / max(self.survey.tokens, 1)
        taken = []
        for piece in pieces:
            taken.append(piece)
            if (room := room - main_input(piece).numel()) <= 0:
                break
        self._kept = [(batch, {}) for batch in self._workers.map(lambda each: self._twin().runner.prepare(each), taken)]

    def inputs(self, block: nn.Module, groups: Sequence[Collection[Weight]]) -> list[list[Tensor]]:
        """For each group of this block's weights, the tokens that it reads. Ask in the order that the blocks run."""
        found = list(self._workers.map(partial(self._inputs, block, groups), self._kept))
        return [[rows for each in found for rows in each[at]] for at in range(len(groups))]

    def sensitivities(self, modules: Collection[nn.Module]) -> dict[nn.Module, Tensor]:
        """For each output of these projections, how far noise in it moves the predictions, in no particular unit."""
        totals: dict[nn.Module, Tensor] = {}
        spread = self._kept[:: max(1, len(self._kept) // _GRADIENT_PIECES)][:_GRADIENT_PIECES]
        # A model of the user's may have no predictions to read, or no backward pass.
        with suppress(TypeError, ValueError, RuntimeError):
            for piece, _ in spread if self._has_heads else ():  # one at a time, as gradients take much memory
                for module, squares in next(self._workers.map(partial(self._gradients, modules), [piece])):
                    totals[module] = totals.get(module, 0) + squares
        return totals

    def _twin(self) -> Twin:
        if not hasattr(self._local, "twin"):
            self._local.twin = Twin(self._model, has_heads=self._has_heads)
        return self._local.twin

    def _surveyed(self, piece: Batch) -> tuple[int, Survey]:
        twin, found = self._twin(), Survey()
        batch = twin.runner.prepare(piece)
        outputs: dict[object, object] = {}

        def see(weight: Weight, rows: Tensor) -> None:
            weights = torch.linalg.vector_norm(rows, dim=1).rsqrt_().nan_to_num_(0, 0)
            found.add(Survey({weight: weights @ rows.square()}))
            found.tokens = max(found.tokens, len(rows))

        def run_module(module: nn.Module, forward: Callable, *args: object, **kwargs: object) -> object:
            found.called[module] = None
            if (stack := self._blocks.get(module)) is None:
                return forward(*args, **kwargs)
            if stack in outputs and _first((*args, *kwargs.values())) is not _first(outputs[stack]):
                found.unchained.add(stack)
            outputs[stack] = forward(*args, **kwargs)
            return outputs[stack]

        with Edit() as edit:
            tables = [module for module in twin.modules if isinstance(module, nn.Embedding)]
            _wrap(edit, twin, {*tables, *self._blocks}, run_module)
            twin.run(edit, batch, twin.linears, see)
        return main_input(piece).numel(), found

    def _inputs(
        self, block: nn.Module, groups: Sequence[Collection[Weight]], kept: tuple[Batch, Latest]
    ) -> list[list[Tensor]]:
        """The pass skips the blocks that an earlier one ran, and ends after `block`."""
        twin, (batch, saved) = self._twin(), kept
        seen: list[list[Tensor]] = [[] for _ in groups]
        seen_by = {weight: rows for group, rows in zip(groups, seen, strict=True) for weight in group}
        latest, steps, is_reached = dict(saved), Counter[object](), False

        def see(weight: Weight, rows: Tensor) -> None:
            if weight in seen_by and not any(rows is other for other in seen_by[weight]):
                seen_by[weight].append(rows)

        def run_block(module: nn.Module, forward: Callable, *args: object, **kwargs: object) -> object:
            nonlocal is_reached
            if is_reached and module is not block:  # layers that share their weights are one block, called again
                _stop()
            stack = self._blocks[module]
            steps[stack] += 1
            if stack not in latest or steps[stack] > latest[stack][0] or stack in self.survey.unchained:
                latest[stack], is_reached = (steps[stack], forward(*args, **kwargs)), module is block
            return latest[stack][1]

        with Edit() as edit:
            _wrap(edit, twin, self._blocks, run_block)
            twin.run(edit, batch, {module for module, _ in seen_by}, see)
        if is_reached:
            saved.update(latest)
        return seen

    def _gradients(self, modules: Collection[nn.Module], piece: Batch) -> list[tuple[nn.Module, Tensor]]:
        twin, main = self._twin(), main_input(piece)
        assert isinstance(twin.runner, Predictor)
        shapes = {value.shape for value in piece.values() if isinstance(value, Tensor) and value.ndim > 1}
        if self._is_transformers and "input_ids" in piece and len(shapes) == 1 and not twin.runner.has_decoder:
            piece = _cut(piece, slice(max(1, _GRADIENT_TOKENS // main.shape[1])), slice(_GRADIENT_TOKENS))
        nudges: list[tuple[nn.Module, Tensor]] = []

        def nudge(module: nn.Module, forward: Callable, *args: object) -> Tensor:
            output = forward(*args)
            nudges.append((module, output.new_zeros(()).expand_as(output).requires_grad_()))
            return output + nudges[-1][1]

        with Edit() as edit, torch.enable_grad():
            _wrap(edit, twin, twin.modules.keys() & modules, nudge)
            prediction = twin.runner(piece)
        found = torch.autograd.grad(
            prediction.rows, [each for _, each in nudges], prediction.probe(), materialize_grads=True
        )
        squares = (each.reshape(-1, each.shape[-1]).square().nan_to_num_(0, 0).sum(0) for each in found)
        return [(module, each) for (module, _), each in zip(nudges, squares, strict=True)]


class _Enough(Exception):
    pass


def _stop(*_: object) -> NoReturn:
    raise _Enough


def _wrap(edit: Edit, twin: Twin, modules: Iterable[nn.Module], run: Callable[..., object]) -> None:
    for module in modules:
        edit.set(twin.modules[module], "forward", partial(run, module, twin.modules[module].forward))


def _first(values: object) -> object:
    return values[0] if isinstance(values, tuple | list) and values else values


def _has_rows(value: object, main: Tensor) -> bool:
    return value.shape[:1] == main.shape[:1] if isinstance(value, Tensor) else isinstance(value, int | str | None)


def _cut(batch: Batch, *parts: slice) -> Batch:
    return {name: value[parts[: value.ndim]] if isinstance(value, Tensor) else value for name, value in batch.items()}
