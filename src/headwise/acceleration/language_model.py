"""A fused decoder with its output layer, for a loop that generates tokens."""

from typing import Any, NamedTuple

from torch import Tensor

from headwise.acceleration.fused import FusedStack
from headwise.backends.cpu import packed


class FusedLanguageModel(NamedTuple):
    """It holds until the model is changed or hooked, so get it from `language_model_of` before each step."""

    stack: FusedStack
    output_layer: packed.Projection
    softcap: float | None

    @property
    def reads_length(self) -> bool:
        """Whether a token's angles depend on the other tokens in its call."""
        return self.stack.angles is not None and self.stack.angles.reads_length

    def new_cache(self) -> Any:
        return self.stack.new_cache()

    def step(self, ids: Tensor, keep: Tensor | None, positions: Tensor, cache: Any, outputs: int) -> Tensor:
        """Adds ids [B, L] to the cache, and gives the model's logits at the last `outputs` slots, as float32.

        `keep` is [B, the cache's length + L], and padding is skipped. Where it raises, the cache is as it was.
        """
        inputs = self.stack.model.tokens(ids, keep, positions, cache)
        slots = range(inputs.length - outputs, inputs.length)
        logits = self.stack.run(inputs, slots, 0, self.output_layer).logits
        assert logits is not None
        if self.softcap is None:
            return logits
        return logits.to(self.stack.dtype).div_(self.softcap).tanh_().mul_(self.softcap).float()  # as the model does
