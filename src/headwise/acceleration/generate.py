"""Put our token loop behind a fused decoder's `generate`, which keeps transformers' own set-up."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from headwise.acceleration.language_model import FusedLanguageModel
from headwise.acceleration.packing import Unsupported
from headwise.models.adapters.generating import cache_restart
from headwise.models.stock_code import has_stock_method

# Our loop does their work. Any other method of the set-up is called on the model, whoever wrote it.
_REPLACED = (
    "_sample",
    "_prefill",
    "prepare_inputs_for_generation",
    "_update_model_kwargs_for_generation",
    "_has_unfinished_sequences",
    "_prepare_cache_for_generation",
)
_INPUTS = {"attention_mask", "position_ids", "inputs_embeds", "cache", "use_cache", "logits_to_keep", "tokenizer"}

EngineFinder = Callable[[], FusedLanguageModel]  # for the model as it is now, or it raises Unsupported


def generate_of(model: nn.Module, find_engine: EngineFinder) -> Callable:
    """This, or what it gives, raises Unsupported before anything has happened, if stock `generate` must run."""
    if not has_stock_method(type(model), "generate"):
        raise Unsupported("its generate is not its library's own")
    for name in _REPLACED:
        if name in vars(model) or not has_stock_method(type(model), name):
            raise Unsupported(f"its {name} is not its library's own")
    is_called_plainly = model.__call__ == MethodType(nn.Module.__call__, model) and not model._compiled_call_impl
    if (restart := cache_restart(model)) is None or not is_called_plainly:
        raise Unsupported("it has steps of its own")
    return partial(_generate, model, find_engine, restart)


def _generate(model: Any, find_engine: EngineFinder, restart: float, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) > 6 or kwargs.get("assistant_model") is not None or kwargs.get("custom_generate") is not None:
        raise Unsupported("it was given an assistant, or another loop")
    with torch.no_grad():
        steps = _FusedSteps(find_engine)
    return type(model).generate(_StandIn(model, steps, restart), *args, **kwargs)


class _StandIn:
    """`generate` looks its loop up on the class of `self`, so this takes the model's place there, for one call.

    Its `custom_generate` would do too, but that drops the tokenizer that stop strings need.
    """

    def __init__(self, model: Any, steps: "_FusedSteps", restart: float) -> None:
        self._model, self._steps, self._restart = model, steps, restart

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Warnings name it."""
        return type(self._model)

    def _prepare_generation_config(self, *args: Any, **kwargs: Any) -> Any:
        """Nothing has happened yet, so stock `generate` can still start afresh."""
        config, inputs = self._model._prepare_generation_config(*args, **kwargs)
        if (mode := config.get_generation_mode().value) not in ("greedy_search", "sample"):
            raise Unsupported(f"it was asked for {mode}")
        return config, inputs

    def _prepare_cache_for_generation(self, config: Any, inputs: dict[str, Any], *args: Any) -> None:
        is_usual = config.use_cache and config.cache_implementation is None and not config.is_assistant
        if is_usual and inputs.get("cache") is None:
            inputs["cache"] = self._steps.new_cache()  # stock's takes a millisecond, reading the config
        else:
            self._model._prepare_cache_for_generation(config, inputs, *args)

    def _sample(self, input_ids: Tensor, **arguments: Any) -> Any:
        from headwise.generation.loop import decode  # which needs transformers

        inputs = dict(arguments)
        processors, criteria = inputs.pop("logits_processor"), inputs.pop("stopping_criteria")
        config, streamer = inputs.pop("generation_config"), inputs.pop("streamer", None)
        is_alone = not inputs.pop("synced_gpus", False) and not config.is_assistant and config.compile_config is None
        lists_are_stock = all(has_stock_method(type(each), "__call__") for each in (processors, criteria))
        if not (is_alone and lists_are_stock and _are_plain(input_ids, inputs)):
            return self._model._sample(input_ids, **arguments)
        return decode(
            self._model,
            self._steps,
            input_ids,
            processors=processors,
            criteria=criteria,
            config=config,
            streamer=streamer,
            inputs=inputs,
            restart=self._restart,
        )


def _are_plain(ids: Tensor, inputs: dict[str, Any]) -> bool:
    if any(value is not None for name, value in inputs.items() if name not in _INPUTS):
        return False
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    tables: tuple[Any, ...] = ids, positions, ids if mask is None else mask
    if not all(type(each) is Tensor and each.is_cpu and each.ndim == 2 and len(each) for each in tables):
        return False
    return all(each.dtype in (torch.int64, torch.int32) for each in tables[:2])


class _FusedSteps:
    """The loop's `FusedSteps`."""

    def __init__(self, find_engine: EngineFinder) -> None:
        engine = find_engine()
        self._find_engine, self.new_cache = find_engine, engine.new_cache
        self._engine: FusedLanguageModel | None = engine

    @property
    def reads_length(self) -> bool:
        return self._engine is not None and self._engine.reads_length

    def look(self) -> bool:
        before = self._engine
        try:
            self._engine = self._find_engine()
        except Unsupported:
            self._engine = None
        return before is not None and self._engine == before

    def step(self, ids: Tensor, keep: Tensor | None, positions: Tensor, cache: Any) -> Tensor | None:
        try:
            return None if self._engine is None else self._engine.step(ids, keep, positions, cache, ids.shape[1])
        except Unsupported:
            return None
