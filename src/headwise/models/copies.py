"""Copies of a model that share its weights' memory, and so cost almost none."""

import copy
from itertools import chain

from torch import nn


def weight_sharing_copy(model: nn.Module) -> nn.Module:
    """Its parameters are the same objects, so one optimiser trains both."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())})


def frozen_copy(model: nn.Module) -> nn.Module:
    """In eval mode, with parameters of its own. Those made in inference mode are cloned, as autograd refuses them."""
    shared = {
        id(parameter): nn.Parameter(parameter.data.clone() if parameter.is_inference() else parameter.data, False)
        for parameter in model.parameters()
    }
    # A module that keeps a result of its last pass, such as its weights, could not be copied otherwise.
    results = [
        value for module in model.modules() for value in vars(module).values() if getattr(value, "grad_fn", None)
    ]
    return copy.deepcopy(model, {**shared, **{id(result): result.detach() for result in results}}).eval()
