"""Look inside a pass: what reaches each output projection, what it is added to, and how much that matters."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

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
    inputs: Tensor  # [N, heads * head_size]
    outputs: Tensor  # [N, width]


def gradients(predictor: Predictor, batch: Batch) -> dict[Site, Tokens]:
    """Each projection's inputs, and at its outputs the gradient of the predictions along a random probe.

    Padding has a gradient of zero, as has any token that the model never reads.
    """
    seen: dict[Site, Tokens] = {}

    def nudge(site: Site, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor | None:
        if site in seen:
            return None
        seen[site] = Tokens(args[0].detach(), torch.zeros_like(output, requires_grad=True))
        return output + seen[site].outputs

    with _hooked(predictor.sites, nudge), torch.enable_grad():
        prediction = predictor(batch)
    if not prediction.rows.requires_grad:
        raise ValueError("no gradient reaches the heads: the model must not detach its output or run under no_grad")
    probe = prediction.probe(1.0 if predictor.is_language_model else _TEMPERATURE)
    nudges = [tokens.outputs for tokens in seen.values()]
    found = torch.autograd.grad(prediction.rows, nudges, probe, materialize_grads=True)
    return {
        site: Tokens(tokens.inputs.flatten(0, -2), gradient.flatten(0, -2).to(probe.dtype))
        for (site, tokens), gradient in zip(seen.items(), found, strict=True)
    }


def streams(predictor: Predictor, batch: Batch, sites: Sequence[Site]) -> dict[Site, Tokens]:
    """The inputs of these projections, and the residual stream once their outputs have joined it; then the pass stops.

    Where an output is scaled or normalised before it joins, the stream is the output alone.
    """
    watcher = _StreamWatcher(sites)
    with _hooked(predictor.sites, watcher.projected), suppress(_Enough), watcher:
        predictor.run(batch)
    return {site: Tokens(*(part.flatten(0, -2) for part in tokens)) for site, tokens in watcher.seen.items()}


class _Enough(Exception):
    pass


class _StreamWatcher(TorchFunctionMode):
    """Finds the residual connection of any architecture: it is the first sum that has the projection's output in it."""

    def __init__(self, sites: Sequence[Site]) -> None:
        super().__init__()
        self.sites = sites
        self.seen: dict[Site, Tokens] = {}
        self.waiting: tuple[Tensor, Tensor] | None = None  # an output, and the copy that becomes the stream

    def projected(self, site: Site, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        self._move_on()
        if site in self.sites and site not in self.seen:
            self.seen[site] = Tokens(args[0], output.clone())
            self.waiting = (output, self.seen[site].outputs)

    def _move_on(self) -> None:
        self.waiting = None
        if len(self.seen) == len(self.sites):
            raise _Enough

    def _stream_like(self, tensor: Any) -> Tensor | None:
        """If `tensor` is the awaited output or a view of it, the same view of the stream."""
        if self.waiting is None or not isinstance(tensor, Tensor):
            return None
        output, stream = self.waiting
        if tensor.data_ptr() != output.data_ptr() or tensor.numel() != output.numel():
            return None
        same = (tensor.shape, tensor.stride()) == (output.shape, output.stride())
        return stream if same else stream.as_strided(tensor.shape, tensor.stride())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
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
        self.saved: dict[tuple[int, str], tuple[int, Any]] = {}  # for a batch and a stack: a layer, and its output

    @contextmanager
    def before(self, site: Site, batch_number: int) -> Iterator[None]:
        """For one pass that ends at `site`."""
        reached: list[None] = []

        def forward(real: Callable[..., Any], key: tuple[int, str], layer: int, *args: Any, **kwargs: Any) -> Any:
            known, output = self.saved.get(key, (-1, None))
            if layer > known:
                output = real(*args, **kwargs)
                if not reached:
                    self.saved[key] = (layer, output)
            return output

        with ExitStack() as undo:
            undo.enter_context(site.output.module.register_forward_pre_hook(lambda *_: reached.append(None)))
            for path, stack in self.stacks.items():
                for layer, module in enumerate(stack):
                    undo.callback(setattr, module, "forward", module.forward)
                    module.forward = partial(forward, module.forward, (batch_number, path), layer)
            yield


@contextmanager
def _hooked(sites: Sequence[Site], hook: Callable[..., Tensor | None]) -> Iterator[None]:
    with ExitStack() as stack:
        for site in sites:
            stack.enter_context(site.output.module.register_forward_hook(partial(hook, site)))
        yield
