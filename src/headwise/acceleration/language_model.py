"""A fused decoder with its output layer, for a loop that generates tokens."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from headwise.acceleration.fused import FusedStack
from headwise.backends.cpu import packed
from headwise.models.adapters.calls import Source


@dataclass(frozen=True)
class FusedLanguageModel:
    """It holds until the model is changed or hooked, so get it from `language_model_of` before each step."""

    stack: FusedStack
    projection: packed.Projection  # of the output layer
    scale: float  # these three are as in `OutputLayer`
    bias: Tensor | None = field(compare=False)  # it is read at each step
    softcap: float | None

    @property
    def reads_length(self) -> bool:
        """Whether a token's angles depend on the other tokens in its call."""
        return self.stack.angles is not None and self.stack.angles.reads_length

    def new_cache(self) -> Any:
        return self.stack.new_cache()

    def step(
        self,
        ids: Tensor,
        keep: Tensor | None,
        positions: Tensor | None,
        cache: Any,
        outputs: int,
        source: Source | None = None,
    ) -> Tensor:
        """Adds ids [B, L] to the cache, and gives the model's logits at the last `outputs` slots, as float32.

        `keep` is [B, the cache's length + L], and padding is skipped. With no `positions`, they count on from the
        cache's length. An encoder-decoder needs a `source`, whose states only the first step on a cache reads. Where it
        raises, the cache is as it was.
        """
        inputs = self.stack.model.tokens(ids, keep, positions, cache, source)
        slots = range(inputs.length - outputs, inputs.length)
        logits = self.stack.run(inputs, slots, 0, self.projection, self.scale).logits
        assert logits is not None
        if self.bias is None and self.softcap is None:
            return logits
        logits = logits.to(self.stack.dtype)  # as the model does
        if self.bias is not None:
            logits = logits.add_(self.bias) if self.bias.dtype is logits.dtype else logits + self.bias
        if self.softcap is not None:
            logits = logits.div_(self.softcap).tanh_().mul_(self.softcap)
        return logits.float()
