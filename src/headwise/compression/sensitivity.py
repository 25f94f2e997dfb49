"""Which weights a model can least afford to have rounded."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from headwise.acceleration.rounding import dequantize, quantize
from headwise.backends.cpu.packed import Matrix, Projection, Quantized
from headwise.compression.deployment import Integers
from headwise.compression.tracing import probed
from headwise.models.linear import Linear
from headwise.running.inputs import Batch
from headwise.running.predictions import Predictor


def most_harmed(original: Predictor, integers: Integers, batches: Sequence[Batch]) -> list[list[str]]:
    """Their names, by how far rounding moves the predictions. Those that read one input come as a set."""
    predictor = Predictor(original.model, original.output)
    names = {id(predictor.model.get_parameter(name)): name for name in integers}
    leaders = {name: name for name in integers}
    for group in predictor.structure.groups:
        weights = (getattr(linear.base, linear.weights.name) for linear in group.inputs.values())
        together = [names[id(weight)] for weight in weights if id(weight) in names]
        leaders |= dict.fromkeys(together, together[0])
    nudges: list[tuple[str, Tensor]] = []

    def nudge(key: str, rounded: Callable[[Tensor, Tensor], Tensor], _: object, args: tuple, output: Tensor) -> Tensor:
        error = rounded(args[0].detach(), output.detach()).to(output.dtype) - output.detach()
        nudges.append((key, torch.zeros_like(output[..., :1], requires_grad=True)))
        return output + nudges[-1][1] * error

    for module in predictor.model.modules():
        if (name := names.get(id(module._parameters.get("weight")))) is not None:
            module.register_forward_hook(partial(nudge, leaders[name], _when_rounded(module, integers[name])))
    harms: dict[str, float] = dict.fromkeys(leaders.values(), 0.0)
    for batch in batches:
        with torch.enable_grad():
            prediction = predictor(predictor.prepare(batch))
        for (key, _), gradient in zip(nudges, probed(predictor, prediction, [n for _, n in nudges]), strict=True):
            harms[key] += float(gradient.float().square().sum())
        nudges.clear()
    sets = defaultdict(list)
    for name, leader in leaders.items():
        sets[leader].append(name)
    return [sets[key] for key in sorted(harms, key=harms.__getitem__, reverse=True)]


def _when_rounded(module: nn.Module, integers: Quantized) -> Callable[[Tensor, Tensor], Tensor]:
    """What the module gives on these integers, from its input and its output in floats."""
    if isinstance(module, nn.Embedding):  # some families' tables take other arguments than ids
        return lambda _, rows: dequantize(quantize(rows.flatten(0, -2), integers.input_scale)).view(rows.shape)
    projection = Projection(Matrix(integers).part(Linear(module).bias))
    return lambda x, _: projection(x.float())
