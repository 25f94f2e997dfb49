"""A fused decoder with its output layer, for a loop that generates tokens."""

from typing import Any, NamedTuple

from torch import Tensor

from headwise.acceleration.fused import FusedStack
from headwise.backends.cpu import packed
from headwise.models.adapters.calls import Source
from headwise.models.structure import OutputLayer


class FusedLanguageModel(NamedTuple):
    """It holds until the model is changed or hooked, so get it from `language_model_of` before each step."""

    stack: FusedStack
    projection: packed.Projection  # of the output layer
    output_layer: OutputLayer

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
        inputs, layer = self.stack.model.tokens(ids, keep, positions, cache, source), self.output_layer
        slots = range(inputs.length - outputs, inputs.length)
        logits = self.stack.run(inputs, slots, 0, self.projection, layer.scale).logits
        assert logits is not None
        if layer.bias is None and layer.softcap is None:
            return logits
        logits = logits.to(self.stack.dtype)  # as the model does
        if layer.bias is not None:
            logits = logits.add_(layer.bias) if layer.bias.dtype is logits.dtype else logits + layer.bias
        if layer.softcap is not None:
            logits = logits.div_(layer.softcap).tanh_().mul_(layer.softcap)
        return logits.float()
