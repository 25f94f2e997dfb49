"""Look inside a pass: what reaches each output projection, what it is added to, and how much that matters."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from headwise.models.edits import Edit
from headwise.models.structure import UnitGroup
from headwise.running.inputs import Batch
from headwise.running.predictions import Prediction, Predictor

# A classifier is often so sure of its own data that, unsoftened, a few examples would carry all the weight.
_TEMPERATURE = 4.0
_ADDITIONS = (torch.add, Tensor.add, Tensor.add_)


class Tokens(NamedTuple):
    """The rows of every call of a projection in one pass. There are several calls if layers share their weights."""

    inputs: Tensor  # [N, units * size]
    outputs: Tensor  # [N, width]


class Trace(NamedTuple):
    inputs: Tensor
    gradient: Tensor  # at the outputs, of the predictions along a random probe
    stream: Tensor  # as `streams` gives it


def token_weights(gradient: Tensor) -> Tensor:
    """The gradient's length. Theory gives its square, but then a few tokens would decide the fit."""
    return gradient.norm(dim=-1)


def probed(predictor: Predictor, prediction: Prediction, nudges: Sequence[Tensor]) -> list[Tensor]:
    """The gradients of the predictions, along a random probe, for these tensors."""
    if not prediction.rows.requires_grad:
        raise ValueError("no gradient reaches the heads: the model must not detach its output or run under no_grad")
    probe = prediction.probe(1.0 if predictor.is_language_model else _TEMPERATURE)
    return [
        each.to(probe.dtype) for each in torch.autograd.grad(prediction.rows, nudges, probe, materialize_grads=True)
    ]


def trace(predictor: Predictor, batch: Batch, groups: Sequence[UnitGroup]) -> dict[UnitGroup, Trace]:
    """In the order that they run. Padding has a gradient of zero, as has any token that the model never reads."""
    watcher, nudges = _StreamWatcher(groups, math.inf), []

    def nudge(group: UnitGroup, module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        nudges.append(torch.zeros_like(output, requires_grad=True))
        output = output + nudges[-1]
        watcher.projected(group, module, args, output)
        return output

    with _hooked(groups, nudge), torch.enable_grad(), watcher:
        prediction = predictor(batch)
    found = zip(watcher.calls, probed(predictor, prediction, nudges), strict=True)
    gradients = _by_group([call._replace(outputs=gradient) for call, gradient in found])
    return {group: Trace(*gradients[group], stream) for group, (_, stream) in _by_group(watcher.calls).items()}


def streams(
    predictor: Predictor, batch: Batch, groups: Sequence[UnitGroup], rows: int, traced: Sequence[UnitGroup] = ()
) -> dict[UnitGroup, Tokens]:
    """The inputs of these projections, and the residual stream once their outputs have joined it.

    The pass stops once they have given `rows` rows. Where an output is scaled or normalised before it joins, or one
    of the `traced` sublayers runs first, the stream is the output alone.
    """
    watcher = _StreamWatcher(groups, rows)
    with _hooked([*predictor.sites, *traced, *groups], watcher.projected), suppress(_Enough), watcher:
        predictor.run(batch)
    return _by_group(watcher.calls)


class _Call(NamedTuple):
    group: UnitGroup
    inputs: Tensor
    outputs: Tensor


def _by_group(calls: list[_Call]) -> dict[UnitGroup, Tokens]:
    seen: dict[UnitGroup, Tokens] = {}
    for group, *parts in calls:
        tokens = Tokens(*(part.flatten(0, -2) for part in parts))
        seen[group] = Tokens(*map(torch.cat, zip(seen[group], tokens, strict=True))) if group in seen else tokens
    return seen


class _Enough(Exception):
    pass


class _StreamWatcher(TorchFunctionMode):
    """Finds the residual connection of any architecture: it is the first sum that has the projection's output in it."""

    def __init__(self, groups: Sequence[UnitGroup], rows: float) -> None:
        super().__init__()
        self.groups, self.rows_left = groups, rows
        self.calls: list[_Call] = []
        self.waiting: tuple[Tensor, Tensor] | None = None  # an output, and the copy that becomes the stream

    def projected(self, group: UnitGroup, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        self._move_on()
        if group in self.groups:
            self.calls.append(_Call(group, args[0].detach(), output.detach().clone()))
            self.rows_left -= output.shape[:-1].numel()
            self.waiting = (output, self.calls[-1].outputs)

    def _move_on(self) -> None:
        self.waiting = None
        if self.rows_left <= 0:
            raise _Enough

    def _stream_like(self, tensor: object) -> Tensor | None:
        """If `tensor` is the awaited output or a view of it, the same view of the stream."""
        if self.waiting is None or not isinstance(tensor, Tensor):
            return None
        output, stream = self.waiting
        if tensor.data_ptr() != output.data_ptr() or tensor.numel() != output.numel():
            return None
        same = (tensor.shape, tensor.stride()) == (output.shape, output.stride())
        return stream if same else stream.as_strided(tensor.shape, tensor.stride())

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        if func in _ADDITIONS and len(args) == 2:
            for ours, other in (args, args[::-1]):
                if (stream := self._stream_like(ours)) is not None and getattr(other, "shape", None) == stream.shape:
                    stream.add_(other.detach())
                    self._move_on()
        result = func(*args, **(kwargs or {}))
        if func is Tensor.contiguous and (stream := self._stream_like(args[0])) is not None:
            self.waiting = (result, stream)
        return result


class _Position:
    """How far one batch has come through one stack."""

    step = -1
    output: object = None  # of the layer at that step
    products: tuple[Tensor, ...] = ()  # of the next layer's projections, as far as they are final


class Replay:
    """Caches the outputs of layers that are already repaired, so that a repair takes time linear in the depth."""

    def __init__(self, predictor: Predictor, groups: Sequence[UnitGroup]) -> None:
        self.stacks: dict[nn.ModuleList, set[nn.Module]] = defaultdict(set)  # each with its projections
        # Only in transformers is each layer known to feed just the next.
        for group in groups if predictor.is_transformers else ():
            parts = group.path.split(".")
            path = ".".join(parts[: next((depth for depth, part in enumerate(parts) if part.isdigit()), 0)])
            if isinstance(stack := predictor.model.get_submodule(path), nn.ModuleList):
                self.stacks[stack].update(linear.module for linear in (*group.inputs.values(), group.output))
        self.saved: dict[tuple[int, nn.ModuleList], _Position] = defaultdict(_Position)

    @contextmanager
    def before(self, group: UnitGroup, batch_number: int) -> Iterator[None]:
        """For one pass that ends at `group`."""
        reached: list[None] = []
        calls = count()

        def layer(real: Callable, saved: _Position, steps: Iterator[int], *args: object, **kwargs: object) -> object:
            nonlocal calls
            if (step := next(steps)) <= saved.step:
                return saved.output
            calls = count()
            output = real(*args, **kwargs)
            if not reached:
                saved.step, saved.output, saved.products = step, output, ()
            return output

        def projection(real: Callable, saved: _Position, *args: object, **kwargs: object) -> Tensor:
            if reached:
                return real(*args, **kwargs)
            if (call := next(calls)) == len(saved.products):
                saved.products += (real(*args, **kwargs),)
            return saved.products[call].clone()  # the layer may write into it

        with Edit() as edit:
            edit.before(group.output.module, lambda *_: reached.append(None))
            for stack, projections in self.stacks.items():
                saved, steps = self.saved[batch_number, stack], count()  # a shared layer takes several steps
                for module in dict.fromkeys(stack):
                    edit.set(module, "forward", partial(layer, module.forward, saved, steps))
                for module in projections:
                    edit.set(module, "forward", partial(projection, module.forward, saved))
            yield


@contextmanager
def _hooked(groups: Iterable[UnitGroup], hook: Callable[..., Tensor | None]) -> Iterator[None]:
    with Edit() as edit:
        for module, group in {group.output.module: group for group in groups}.items():
            edit.after(module, partial(hook, group))
        yield
