"""What a family does in `generate`, beyond calling its model."""

import math
from typing import Any

from headwise.models.stock_code import class_defining

NO_SPEECH_PROCESSOR, TIMESTAMP_PROCESSOR = "WhisperNoSpeechDetection", "WhisperTimeStampLogitsProcessor"

# Whisper's step only counts positions along its decoder's mask.
_PLAIN_STEPS = ("GenerationMixin", "WhisperForConditionalGeneration")

# The methods through which a family's own `generate` reaches the common one, or calls the model.
_OUTER_METHODS = {
    "GenerationMixin": (),
    "WhisperGenerationMixin": (
        "generate_with_fallback",
        "_retrieve_init_tokens",
        "detect_language",
        "_retrieve_logit_processors",
    ),
}


def cache_restart(model: Any) -> float | None:
    """The length past which the model starts its cache again: infinite for most, and None if its steps are unknown."""
    author = class_defining(type(model), "prepare_inputs_for_generation").__name__
    if author == "Phi3ForCausalLM":  # its rotary scaling switches there
        return getattr(model.config, "original_max_position_embeddings", math.inf)
    return math.inf if author in _PLAIN_STEPS else None


def outer_methods(model: Any) -> tuple[str, ...] | None:
    """Those that lie between its `generate` and the common one, or None if they are unknown."""
    return _OUTER_METHODS.get(class_defining(type(model), "generate").__name__)
