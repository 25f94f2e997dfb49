"""Accelerate each candidate as the result will be, and find the weights that int8 harms most."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from headwise.acceleration.accelerate import accelerate, obstacle_of
from headwise.acceleration.marks import keep_in_float32, marks_of
from headwise.acceleration.packing import Packer
from headwise.acceleration.rounding import rounded
from headwise.compression.tracing import probed
from headwise.models.linear import Linear, Rows
from headwise.models.patching import patch
from headwise.running.inputs import Batch
from headwise.running.predictions import Output, Predictor

Weight = tuple[str, str]  # a module's path, and the name of its parameter


@dataclass
class Engine:
    precision: str
    batches: Sequence[Batch]  # to calibrate int8
    skip_padding: bool
    output: Output | None
    in_float32: list[Weight] = field(default_factory=list)

    def start(self, model: nn.Module) -> None:
        """In place. Where the core cannot run the model, it is only patched."""
        if obstacle_of(model) is not None:
            patch(model)
            return
        accelerate(model, precision=self.precision, batches=self.batches, skip_padding=self.skip_padding)
        self.exempt(model)

    def exempt(self, model: nn.Module) -> None:
        keep_in_float32(Linear(model.get_submodule(path), Rows(name)) for path, name in self.in_float32)

    def serving(self, model: nn.Module) -> Predictor:
        """Of an accelerated copy."""
        predictor = Predictor(model, self.output, served=True)
        self.start(predictor.model)
        return predictor


def most_harmed(served: Predictor, batches: Sequence[Batch]) -> list[list[Weight]]:
    """The int8 weights, in the sets that must share a precision, by how far their rounding moves the predictions."""
    predictor = Predictor(served.model, served.output)
    sets: dict[int, list[Weight]] = defaultdict(list)  # such a set shares one tensor of scales
    nudges: list[tuple[int, Tensor]] = []

    def nudge(key: int, exact: Callable[[Tensor, Tensor], Tensor], _: object, args: tuple, output: Tensor) -> Tensor:
        error = exact(args[0].detach(), output.detach()) - output.detach()
        nudges.append((key, torch.zeros_like(output[..., :1], requires_grad=True)))
        return output + nudges[-1][1] * error

    for path, module in predictor.model.named_modules():
        for name, scale in marks_of(module).items():
            sets[id(scale)].append((path, name))
            if name == "weight" and module.weight.numel():
                module.register_forward_hook(partial(nudge, id(scale), _in_int8(module, scale)))
    harms = dict.fromkeys(sets, 0.0)
    for batch in batches:
        with torch.enable_grad():
            prediction = predictor(predictor.prepare(batch))
        for (key, _), gradient in zip(nudges, probed(predictor, prediction, [n for _, n in nudges]), strict=True):
            harms[key] += float(gradient.square().sum())
        nudges.clear()
    return [sets[key] for key in sorted(sets, key=harms.__getitem__, reverse=True)]


def _in_int8(module: nn.Module, scale: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """What the module gives in int8, from its input and its output in float32."""
    if isinstance(module, nn.Embedding):
        return lambda _, rows: rounded(rows, scale)
    projection = Packer().projection(Linear(module))
    return lambda x, _: projection(x)
