"""Look inside a pass: what reaches each output projection, what it is added to, and how much that matters."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from headwise.models.structure import Site
from headwise.running.inputs import Batch
from headwise.running.predictions import Predictor

# A classifier is often so sure of its own data that, unsoftened, a few examples would carry all the weight.
_TEMPERATURE = 4.0
_ADDITIONS = (torch.add, Tensor.add, Tensor.add_)


class Tokens(NamedTuple):
    """Of every call of a projection in one pass: layers may share their weights."""

    inputs: Tensor  # [N, heads * head_size]
    outputs: Tensor  # [N, width]


def gradients(predictor: Predictor, batch: Batch) -> dict[Site, Tokens]:
    """Each projection's inputs, and at its outputs the gradient of the predictions along a random probe.

    Padding has a gradient of zero, as has any token that the model never reads.
    """
    calls: list[_Call] = []

    def nudge(site: Site, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        calls.append(_Call(site, args[0].detach(), torch.zeros_like(output, requires_grad=True)))
        return output + calls[-1].outputs

    with _hooked(predictor.sites, nudge), torch.enable_grad():
        prediction = predictor(batch)
    if not prediction.rows.requires_grad:
        raise ValueError("no gradient reaches the heads: the model must not detach its output or run under no_grad")
    probe = prediction.probe(1.0 if predictor.is_language_model else _TEMPERATURE)
    found = torch.autograd.grad(prediction.rows, [call.outputs for call in calls], probe, materialize_grads=True)
    return _by_site([call._replace(outputs=each.to(probe.dtype)) for call, each in zip(calls, found, strict=True)])


def streams(predictor: Predictor, batch: Batch, sites: Sequence[Site], rows: int) -> dict[Site, Tokens]:
    """The inputs of these projections, and the residual stream once their outputs have joined it.

    The pass stops once they have given `rows` rows. Where an output is scaled or normalised before it joins, the stream
    is the output alone.
    """
    watcher = _StreamWatcher(sites, rows)
    with _hooked(predictor.sites, watcher.projected), suppress(_Enough), watcher:
        predictor.run(batch)
    return _by_site(watcher.calls)


class _Call(NamedTuple):
    site: Site
    inputs: Tensor
    outputs: Tensor


def _by_site(calls: list[_Call]) -> dict[Site, Tokens]:
    seen: dict[Site, Tokens] = {}
    for site, *parts in calls:
        tokens = Tokens(*(part.flatten(0, -2) for part in parts))
        seen[site] = Tokens(*map(torch.cat, zip(seen[site], tokens, strict=True))) if site in seen else tokens
    return seen


class _Enough(Exception):
    pass


class _StreamWatcher(TorchFunctionMode):
    """Finds the residual connection of any architecture: it is the first sum that has the projection's output in it."""

    def __init__(self, sites: Sequence[Site], rows: int) -> None:
        super().__init__()
        self.sites, self.rows_left = sites, rows
        self.calls: list[_Call] = []
        self.waiting: tuple[Tensor, Tensor] | None = None  # an output, and the copy that becomes the stream

    def projected(self, site: Site, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        self._move_on()
        if site in self.sites:
            self.calls.append(_Call(site, args[0], output.clone()))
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
                    stream.add_(other)
                    self._move_on()
        result = func(*args, **(kwargs or {}))
        if func is Tensor.contiguous and (stream := self._stream_like(args[0])) is not None:
            self.waiting = (result, stream)
        return result


class Replay:
    """Skips the layers that are already repaired, so that a model is swept in linear time and not quadratic."""

    def __init__(self, predictor: Predictor) -> None:
        self.stacks: dict[str, nn.ModuleList] = {}
        # Only in transformers is each layer known to feed just the next.
        for site in predictor.sites if predictor.is_transformers else ():
            parts = site.path.split(".")
            path = ".".join(parts[: next((depth for depth, part in enumerate(parts) if part.isdigit()), 0)])
            if isinstance(stack := predictor.model.get_submodule(path), nn.ModuleList):
                self.stacks[path] = stack
        self.saved: dict[tuple[int, str], tuple[int, object]] = {}  # for a batch and a stack: a step, and its output

    @contextmanager
    def before(self, site: Site, batch_number: int) -> Iterator[None]:
        """For one pass that ends at `site`."""
        reached: list[None] = []

        def forward(
            real: Callable, key: tuple[int, str], steps: Iterator[int], *args: object, **kwargs: object
        ) -> object:
            known, output = self.saved.get(key, (-1, None))
            if (step := next(steps)) > known:
                output = real(*args, **kwargs)
                if not reached:
                    self.saved[key] = (step, output)
            return output

        with ExitStack() as undo:
            undo.enter_context(site.output.module.register_forward_pre_hook(lambda *_: reached.append(None)))
            for path, stack in self.stacks.items():
                steps = count()  # a shared layer takes several
                for module in dict.fromkeys(stack):
                    undo.callback(setattr, module, "forward", module.forward)
                    module.forward = partial(forward, module.forward, (batch_number, path), steps)
            yield


@contextmanager
def _hooked(sites: Sequence[Site], hook: Callable[..., Tensor | None]) -> Iterator[None]:
    with ExitStack() as stack:
        for site in sites:
            stack.enter_context(site.output.module.register_forward_hook(partial(hook, site)))
        yield
