"""Places where transformers assumes that only eager attention can return weights."""

from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from headwise.models.backend import NAME


def allow_saving(config: PreTrainedConfig) -> None:
    """Let a patched config that has `output_attentions` set pass the validation that saving it runs."""
    validators = getattr(type(config), "__class_validators__", [])
    if config.output_attentions and PreTrainedConfig.validate_output_attentions in validators:
        validators[validators.index(PreTrainedConfig.validate_output_attentions)] = validate_output_attentions


def validate_output_attentions(config: PreTrainedConfig) -> None:
    if config._attn_implementation != NAME:
        config.validate_output_attentions()


def hold_on(module: Any) -> None:
    """Whisper's `generate` switches the model to eager attention for good when asked for token timestamps."""
    is_whisper_stack = module.config.model_type == "whisper" and hasattr(module, "layers")
    if is_whisper_stack and _switch_back not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(_switch_back, with_kwargs=True)


def let_go(module: nn.Module) -> None:
    for key in [key for key, hook in module._forward_pre_hooks.items() if hook is _switch_back]:
        del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]


def _switch_back(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if kwargs.get("output_attentions") and module.config._attn_implementation == "eager":
        module.config._attn_implementation_internal = NAME
