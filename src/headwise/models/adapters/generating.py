"""What a family does in a step of `generate`, beyond calling its model."""

import math
from typing import Any

from headwise.models.stock_code import class_defining


def cache_restart(model: Any) -> float | None:
    """The length past which the model starts its cache again: infinite for most, and None if its steps are unknown."""
    author = class_defining(type(model), "prepare_inputs_for_generation").__name__
    if author == "Phi3ForCausalLM":  # its rotary scaling switches there
        return getattr(model.config, "original_max_position_embeddings", math.inf)
    return math.inf if author == "GenerationMixin" else None
