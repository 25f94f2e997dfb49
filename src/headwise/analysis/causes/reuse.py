"""Make many nearly equal passes cheap, by computing only the tokens whose inputs have changed.

A projection or a feed-forward module treats each token alone. So a token that reaches it as it did in the first pass
leaves as it did then. That skips the layers before a patched head, the shared start of a causal model's prompts,
and whatever else the patch cannot reach, with no knowledge of how the model is wired.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from headwise.acceleration.fast_path import FastPath
from headwise.analysis.causes.lazy_logits import LazyLogits
from headwise.models.edits import Edit, is_hooked
from headwise.models.linear import Linear
from headwise.models.structure import FeedForward, Structure, UnitGroup

_MOST_PACKED = 2 << 30  # bytes of weights; a larger model is not held twice
_MOST_KEPT = 2 << 30  # bytes of the first pass; modules beyond that compute every token

Forward = Callable[..., Tensor]


class ActivationCache:
    """Changes a private copy of a model, for as long as `edit` lasts. Passes must not need gradients."""

    def __init__(self, edit: Edit, structure: Structure) -> None:
        self._kept: dict[tuple[nn.Module, int], tuple[Tensor, Tensor]] = {}
        self._calls: dict[nn.Module, int] = {}
        self._room = 0
        self._packs = sum(weight.nbytes for weight in structure.model.parameters()) <= _MOST_PACKED
        forwards: dict[nn.Module, Forward] = {}
        for block in structure.blocks:
            for group in block.sublayers:
                if _is_row_wise(group):
                    forwards[group.module] = self._fastest(group.module, block.module)
                else:
                    modules = [part.module for part in (*group.inputs.values(), group.output) if _is_row_wise(part)]
                    forwards |= {module: self._fastest(module) for module in modules}
        for module, forward in forwards.items():
            edit.set(module, "forward", partial(self._changed_rows, module, forward))
        if (last := structure.unembedding) is not None and _is_row_wise(last):
            edit.set(last.module, "forward", _Unembedding(self._fastest(last.module)))

    def next_pass(self, *, is_first: bool = False) -> None:
        """Call this before each pass. Those that follow a first one are compared with it."""
        self._calls.clear()
        self._room = _MOST_KEPT if is_first else 0
        if is_first:
            self._kept.clear()

    def _fastest(self, module: nn.Module, block: nn.Module | None = None) -> Forward:
        """The forward on packed weights. PyTorch repacks them in each call, which dominates when rows are few."""
        packs = self._packs and "forward" not in vars(module)
        return FastPath(module, block=block) if packs else module.forward

    def _changed_rows(self, module: nn.Module, forward: Forward, *args: Tensor, **kwargs: object) -> Tensor:
        if len(args) != 1 or kwargs or type(x := args[0]) is not Tensor or x.is_nested or x.ndim < 2:
            return forward(*args, **kwargs)
        self._calls[module] = call = self._calls.get(module, 0) + 1
        before, result = self._kept.get((module, call), (None, None))
        if before is None or result is None or before.shape != x.shape:
            result = forward(x)
            if self._room >= x.nbytes + result.nbytes:
                self._room -= x.nbytes + result.nbytes
                self._kept[module, call] = x.clone(), result.clone()  # the model may write into either
            return result
        if torch.equal(x, before):
            return result.clone()
        if (changed := (x != before).any(-1)).all():
            return forward(x)
        return result.index_put((changed,), forward(x[changed]))


class _Unembedding:
    def __init__(self, forward: Forward) -> None:
        self.forward = forward
        self.like: Tensor | None = None

    def __call__(self, states: Tensor) -> Tensor:
        if self.like is None:
            self.like = self.forward(states.flatten(0, -2)[:1])
        return LazyLogits(self.forward, states, self.like)


def _is_row_wise(part: UnitGroup | Linear) -> bool:
    """Whether a module is known to treat each token alone. A hook inside it might not."""
    if is_hooked(list(part.module.modules())[1:]):
        return False
    if isinstance(part, Linear):
        return part.is_readable and not isinstance(part.module, nn.MultiheadAttention)
    linears = (*part.inputs.values(), part.output)
    return isinstance(part, FeedForward) and part.alone and all(linear.is_readable for linear in linears)
