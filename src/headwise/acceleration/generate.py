"""Put our loops behind a fused model's `generate`, which keeps transformers' own set-up."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from headwise.acceleration.language_model import FusedLanguageModel
from headwise.acceleration.packing import Unsupported
from headwise.acceleration.padding import reading
from headwise.models.adapters.calls import Source
from headwise.models.adapters.generating import cache_restart, outer_methods
from headwise.models.edits import is_hooked
from headwise.models.stock_code import has_stock_method

# Our loops do their work. Any other method of the set-up is called on the model, whoever wrote it.
_REPLACED = (
    "_sample",
    "_prefill",
    "prepare_inputs_for_generation",
    "_update_model_kwargs_for_generation",
    "_has_unfinished_sequences",
    "_prepare_cache_for_generation",
    "_expand_inputs_for_generation",
)
_REPLACED_FOR_BEAMS = (
    "_beam_search",
    "_get_top_k_continuations",
    "_get_running_beams_for_next_iteration",
    "_update_finished_beams",
    "_check_early_stop_heuristic",
    "_beam_search_has_unfinished_sequences",
)
_INPUTS = {"attention_mask", "inputs_embeds", "cache", "use_cache", "logits_to_keep", "tokenizer"}
_DECODER_INPUTS = _INPUTS | {"position_ids"}
_SEQ2SEQ_INPUTS = _INPUTS | {"encoder_outputs", "decoder_attention_mask"}
_CALLBACKS = "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer", "monitor_progress"

EngineFinder = Callable[[], FusedLanguageModel]  # for the model as it is now, or it raises Unsupported


def generate_of(model: nn.Module, find_engine: EngineFinder) -> Callable:
    """This, or what it gives, raises Unsupported before anything has happened, if stock `generate` must run."""
    if not has_stock_method(type(model), "generate") or (outer := outer_methods(model)) is None:
        raise Unsupported("its generate is not its library's own")
    if (name := _first_foreign(model, (*_REPLACED, *outer))) is not None:
        raise Unsupported(f"its {name} is not its library's own")
    is_called_plainly = model.__call__ == MethodType(nn.Module.__call__, model) and not model._compiled_call_impl
    if (restart := cache_restart(model)) is None or not is_called_plainly:
        raise Unsupported("it has steps of its own")
    return partial(_generate, model, find_engine, restart, outer)


def _first_foreign(model: nn.Module, methods: Iterable[str]) -> str | None:
    return next((name for name in methods if name in vars(model) or not has_stock_method(type(model), name)), None)


def _generate(
    model: Any, find_engine: EngineFinder, restart: float, outer: tuple[str, ...], /, *args: Any, **kwargs: Any
) -> Any:
    if len(args) > 6 or kwargs.get("assistant_model") is not None or kwargs.get("custom_generate") is not None:
        raise Unsupported("it was given an assistant, or another loop")
    with torch.no_grad():
        steps = _FusedSteps(find_engine)
    proxy = _GenerateProxy(model, steps, restart)
    if outer:
        calls_back = len(args) > 2 or any(kwargs.get(name) for name in _CALLBACKS)
        proxy = _SpeechProxy(model, steps, restart, outer, may_change=calls_back)
    return type(model).generate(proxy, *args, **kwargs)


class _GenerateProxy:
    """`generate` looks its loop up on the class of `self`, so this takes the model's place there, for one call.

    Its `custom_generate` would do too, but that drops the tokenizer that stop strings need.
    """

    def __init__(self, model: Any, steps: "_FusedSteps", restart: float) -> None:
        self._model, self._steps, self._restart = model, steps, restart
        self._source_ids: Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Warnings name it."""
        return type(self._model)

    def _prepare_generation_config(self, *args: Any, **kwargs: Any) -> Any:
        """Nothing has happened yet, so stock `generate` can still start afresh."""
        config, inputs = self._model._prepare_generation_config(*args, **kwargs)
        if (mode := config.get_generation_mode().value) not in ("greedy_search", "sample", "beam_search"):
            raise Unsupported(f"it was asked for {mode}")
        if config.prefill_chunk_size is not None and self._model.config.is_encoder_decoder:
            raise Unsupported("it was asked for a prompt in chunks, which changes the source's mask")
        return config, inputs

    def _maybe_prepare_encoder_kwargs_for_generation(
        self, given: Tensor, inputs: dict[str, Any], name: str, config: Any
    ) -> dict[str, Any]:
        model = self._model
        with ExitStack() as stack:
            if model.config.is_encoder_decoder and name == "input_ids" and inputs.get("encoder_outputs") is None:
                self._source_ids, mask = given, inputs.get("attention_mask")
                shows_padding = config.return_dict_in_generate or inputs.get("cache") is not None
                # Where a text is all padding, cross attention reads that.
                if not shows_padding and type(mask) is Tensor and mask.any(-1).all():
                    with suppress(Unsupported):
                        stack.enter_context(reading([model.get_encoder()], "tokens"))
            return model._maybe_prepare_encoder_kwargs_for_generation(given, inputs, name, config)

    def _expand_inputs_for_generation(self, **inputs: Any) -> tuple[Tensor, dict[str, Any]]:
        """The encoder's states are not copied for each beam, unless transformers' own steps come to need that."""
        if (encoded := inputs.get("encoder_outputs")) is None:
            return self._model._expand_inputs_for_generation(**inputs)
        ids, inputs = self._model._expand_inputs_for_generation(**inputs | {"encoder_outputs": {}})
        return ids, inputs | {"encoder_outputs": encoded}

    def _prepare_cache_for_generation(self, config: Any, inputs: dict[str, Any], *args: Any) -> None:
        is_usual = config.use_cache and config.cache_implementation is None and not config.is_assistant
        if is_usual and inputs.get("cache") is None:
            inputs["cache"] = self._steps.new_cache()  # stock's takes a millisecond, reading the config
        else:
            self._model._prepare_cache_for_generation(config, inputs, *args)
            if config.is_assistant:  # its guesses get cropped. transformers tells only sliding layers, not short heads
                for layer in getattr(inputs.get("cache"), "layers", ()):
                    layer.record_past = True

    def _sample(self, input_ids: Tensor, **arguments: Any) -> Any:
        from headwise.generation.loop import decode  # which needs transformers

        return self._run(decode, self._model._sample, input_ids, arguments)

    def _beam_search(self, input_ids: Tensor, **arguments: Any) -> Any:
        from headwise.generation.beams import search_beams

        model = self._model
        is_foreign = _first_foreign(model, _REPLACED_FOR_BEAMS) or hasattr(model, "_reorder_cache")
        is_known = not (is_foreign or arguments["generation_config"].low_memory)
        return self._run(search_beams if is_known else None, model._beam_search, input_ids, arguments)

    def _run(self, loop: Callable | None, stock_loop: Callable, ids: Tensor, arguments: dict[str, Any]) -> Any:
        from headwise.generation.passes import Request, copies_of, with_source_repeated

        model, inputs = self._model, dict(arguments)
        processors, criteria = inputs.pop("logits_processor"), inputs.pop("stopping_criteria")
        config, streamer = inputs.pop("generation_config"), inputs.pop("streamer", None)
        is_alone = not inputs.pop("synced_gpus", False) and not config.is_assistant and config.compile_config is None
        lists_are_stock = all(has_stock_method(type(each), "__call__") for each in (processors, criteria))
        if loop is None or not (is_alone and lists_are_stock and _are_plain(ids, inputs, copies_of(config))):
            return stock_loop(ids, **with_source_repeated(model, arguments, copies_of(config)))
        settings = processors, criteria, config, streamer
        return loop(Request(model, self._steps, ids, inputs, *settings, self._restart, self._source_ids))


class _SpeechProxy(_GenerateProxy):
    """For a `generate` around the common one, whose `outer` methods then run on this.

    Whisper's encodes the same sound to detect its language, to detect silence, and for each temperature. Here that is
    done once, unless the caller's code runs in between and so `may_change` the encoder.
    """

    def __init__(
        self, model: Any, steps: "_FusedSteps", restart: float, outer: tuple[str, ...], *, may_change: bool
    ) -> None:
        super().__init__(model, steps, restart)
        self._outer, self._may_change = outer, may_change
        self._heard: tuple[Tensor, Any] | None = None

    def __getattr__(self, name: str) -> Any:
        return MethodType(getattr(type(self._model), name), self) if name in self._outer else getattr(self._model, name)

    def __call__(self, **inputs: Any) -> Any:
        if (encoded := self._encoded(inputs.get("input_features"), inputs)) is not None:
            inputs |= {"input_features": None, "encoder_outputs": encoded}
        return self._model(**inputs)

    def _maybe_prepare_encoder_kwargs_for_generation(
        self, given: Tensor, inputs: dict[str, Any], name: str, config: Any
    ) -> dict[str, Any]:
        if (encoded := self._encoded(given, inputs)) is not None:
            inputs = inputs | {"encoder_outputs": encoded}
        return super()._maybe_prepare_encoder_kwargs_for_generation(given, inputs, name, config)

    def _encoded(self, sound: Tensor | None, inputs: dict[str, Any]) -> Any:
        """None where the model must do it."""
        others = (inputs.get(name) for name in ("encoder_outputs", "output_attentions", "output_hidden_states"))
        if sound is None or self._may_change or any(each is not None for each in others):
            return None
        if self._heard is not None and torch.equal(self._heard[0], sound):
            return self._heard[1]
        encoder = self._model.get_encoder()
        encoded = encoder(sound, return_dict=True)
        was_fused = getattr(encoder.forward, "fallback_reason", "") is None and not is_hooked(encoder.modules())
        self._heard = (sound, encoded) if was_fused else None
        return encoded


def _are_plain(ids: Tensor, inputs: dict[str, Any], copies: int) -> bool:
    known = _DECODER_INPUTS if (encoded := inputs.get("encoder_outputs")) is None else _SEQ2SEQ_INPUTS
    if any(value is not None for name, value in inputs.items() if name not in known):
        return False
    mask = inputs.get("attention_mask" if encoded is None else "decoder_attention_mask")
    positions = inputs.get("position_ids") if encoded is None else ids
    tables: tuple[Any, ...] = ids, positions, ids if mask is None else mask
    if not all(type(each) is Tensor and each.is_cpu and each.ndim == 2 and len(each) for each in tables):
        return False
    if encoded is not None and len(getattr(encoded, "last_hidden_state", ())) * copies != len(ids):
        return False
    return len(tables[1]) in (1, len(ids)) and all(each.dtype in (torch.int64, torch.int32) for each in tables[:2])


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

    def step(
        self, ids: Tensor, keep: Tensor | None, positions: Tensor | None, cache: Any, source: Source | None
    ) -> Tensor | None:
        try:
            engine = self._engine
            return None if engine is None else engine.step(ids, keep, positions, cache, ids.shape[1], source)
        except Unsupported:
            return None
