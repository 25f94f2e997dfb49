"""What transformers does around the blocks of a fused model: the arguments of a call, and the output's class."""

import inspect
import sys
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import fields
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from headwise.models.adapters.base_models import layout_of
from headwise.models.adapters.distances import Distances
from headwise.models.adapters.layouts import Location
from headwise.models.adapters.model_layouts import LastToken
from headwise.models.adapters.transformers import replaced_attention, was_eager
from headwise.models.structure import Stack

_RESIZING = "interpolate_pos_encoding"
# Each is taken where the model's forward names it.
_READ = {"input_ids", "attention_mask", "position_ids", "inputs_embeds", "pixel_values", "input_features", _RESIZING}
_SOURCE = {"encoder_hidden_states", "encoder_attention_mask"}
_IGNORED = {"num_items_in_batch", "tokenizer"}  # the Trainer and `generate` hand these on
_OPTIONS = {"token_type_ids", "output_hidden_states", "return_dict", "use_cache", *_IGNORED}
_NOT_PLAIN = "an argument is not a plain tensor on the CPU"
_SET_ITEM = OrderedDict.__setitem__


class Source(NamedTuple):
    """What cross attention reads."""

    states: Tensor  # the encoder's last: [texts, slots, features]
    keep: Tensor | None  # [texts, slots]


class Inputs(NamedTuple):
    """One call. The first state is the sum of `embeds`, of each table's rows, and of the convolved `signal`."""

    texts: int
    length: int
    embeds: Tensor | None
    lookups: list[tuple[nn.Embedding, Tensor]]
    mask: Tensor | None  # [texts, past + length]
    positions: Tensor | None  # None if nothing reads them
    cache: Any = None  # the one that it was given
    past: int = 0  # the slots in that
    source: Source | None = None
    returns_cache: bool = False  # that one, or else a new one
    wants_states: bool = False
    wants_tuple: bool = False
    arguments: Mapping[str, Any] = {}  # as they were given, but all by name
    signal: Tensor | None = None  # an image or a spectrogram, [texts, channels, ...]. It gives the last slots


class BaseModel:
    """Reads the calls of the model around a stack with embeddings, and makes its outputs. It is a snapshot."""

    def __init__(self, stack: Stack) -> None:
        model: Any = stack.model
        layout, config, embeddings = layout_of(model), model.config, stack.embeddings
        assert layout is not None and embeddings is not None
        self.layout, self.has_cache = layout, layout.language_model is not None
        self._model, self._embeddings, self._find = model, embeddings, Location({"": model}, "").find
        self._attention = stack.sites[0].module
        # Stock then masks by a finite bias, so a query that sees no key weighs them all alike.
        self._is_eager = config._attn_implementation == "eager" or any(was_eager(s.module) for s in stack.sites)
        self._is_eager |= embeddings.relative_bias is not None
        self._least_window = min((site.window for site in stack.sites if site.window is not None), default=None)
        self._reads_positions = embeddings.positions is not None or embeddings.rotary is not None
        self._first_position = self._find(layout.first_position) or 0
        self._default_ids, self._blank_image = lru_cache(1024)(self._find_default_ids), lru_cache(4)(self._embed_blank)
        self.distances = None
        if layout.buckets is not None and (embeddings.relative_bias or embeddings.relative_states):
            self.distances = Distances(partial(layout.buckets, model), embeddings.relative_bias)
        self._parameters = tuple(inspect.signature(type(model).forward).parameters)[1:-1]
        named = {*_READ, *(_SOURCE if layout.crosses else ()), *(["cache"] if self.has_cache else ())}
        self._taken = named.intersection(self._parameters) | _OPTIONS
        self._options = config.output_attentions, config.output_hidden_states, config.return_dict
        self._uses_cache = getattr(config, "use_cache", False)
        self._output = getattr(sys.modules["transformers.modeling_outputs"], layout.output)
        self._empty_fields = dict.fromkeys(field.name for field in fields(self._output))

    @property
    def is_text_encoder(self) -> bool:
        """One that stands alone, and whose usual calls can all be fused."""
        is_special = self.layout.causal or self.layout.padding_sees_all or self._model.config.is_encoder_decoder
        return self._embeddings.tokens is not None and not is_special

    def has_foreign_attention(self) -> bool:
        """The function is looked up by its name in each pass, so no guard sees it change."""
        return replaced_attention(self._attention) is not None

    def read(self, args: tuple[object, ...], kwargs: Mapping[str, Any]) -> Inputs | str:
        """What a call asks for, or why only the model's own forward can answer it."""
        if args:
            named = dict(zip(self._parameters, args, strict=False))
            if len(named) < len(args) or not named.keys().isdisjoint(kwargs):
                return "its arguments do not fit the model's"
            kwargs = named | dict(kwargs)
        if "past_key_values" in kwargs and "cache" not in kwargs:  # its older name
            kwargs = {"cache" if name == "past_key_values" else name: value for name, value in kwargs.items()}
        get = kwargs.get
        wants_weights, wants_states, wants_dict = self._options
        if wants_weights or not self._taken.issuperset(kwargs):
            others = [name for name, value in kwargs.items() if name not in self._taken and value is not None]
            others = [name for name in others if name != "output_attentions" or kwargs[name]]
            if others or (wants_weights and get("output_attentions") is not False):
                return f"it was given {others[0] if others else 'output_attentions'}"
        states, as_dict = get("output_hidden_states", wants_states), get("return_dict", wants_dict)
        if states is None or as_dict is None:  # the families differ on whether None means the config's choice
            if wants_states or not wants_dict:
                return "it was given None for an option that the config sets"
            states, as_dict = states or False, as_dict is not False
        if type(states) is not bool:
            return "it was asked for chosen hidden states"
        if self._embeddings.tokens is None:
            return self._read_signal(kwargs, states, not as_dict)
        return self._read_text(kwargs, states, not as_dict)

    def _read_text(self, kwargs: Mapping[str, Any], wants_states: bool, wants_tuple: bool) -> Inputs | str:
        get, layout = kwargs.get, self.layout
        past: Any = 0
        cache, returns_cache = get("cache"), False
        if self.has_cache:
            uses_cache = self._uses_cache if get("use_cache") is None else get("use_cache")
            if layout.crosses and cache is not None and not uses_cache:  # the families differ on what that means
                return "it was given a cache with use_cache=False"
            returns_cache = bool(uses_cache) or (cache is not None and layout.returns_unwanted_cache)
            past = 0 if cache is None else getattr(cache, "get_seq_length", lambda: None)()
            if type(past) is not int:
                return f"it was given a {type(cache).__name__}"

        ids, embeds, mask = get("input_ids"), get("inputs_embeds"), get("attention_mask")
        types, positions = get("token_type_ids"), get("position_ids")
        if not _are_plain(ids, embeds, mask, types, positions):
            return _NOT_PLAIN
        if embeds is None and ids is not None:
            shape = ids.shape
        elif embeds is not None and ids is None:
            shape = embeds.shape[:-1]
        else:
            return "it needs either input_ids or inputs_embeds"
        if len(shape) != 2 or 0 in shape or (mask is not None and mask.shape != (shape[0], past + shape[1])):
            return "its inputs and mask are not all [texts, tokens]"
        texts, length = shape
        for given in (types, positions):
            if given is not None and given.shape != shape and given.shape != (1, length):
                return "its position or token type ids are not [texts, tokens]"
        may_split = layout.splits_texts and mask is None and cache is None and not returns_cache
        if positions is not None and may_split and (positions.diff() != 1).any():
            return "its position ids mark several texts in one row"
        source = _read_source(kwargs, texts) if layout.crosses else None
        if isinstance(source, str):
            return source

        counting, zeros = (None, None) if self.has_cache else self._default_ids(length)
        if positions is None and layout.counts_past_padding:
            positions = self._past_padding(ids, length)
        elif positions is None:
            positions = self._counting(past, length) if counting is None else counting
        if embeds is not None and layout.scales_embeds:
            embeds = embeds * self._embeddings.token_scale
        lookups = self._lookups(ids, zeros if types is None else types, positions)
        options = returns_cache, wants_states, wants_tuple, kwargs
        return Inputs(texts, length, embeds, lookups, mask, positions, cache, past, source, *options)

    def _read_signal(self, kwargs: Mapping[str, Any], wants_states: bool, wants_tuple: bool) -> Inputs | str:
        signal, embeddings = kwargs.get(self._parameters[0]), self._embeddings
        mask = None if self.layout.ignores_mask else kwargs.get("attention_mask")
        if signal is None or not _are_plain(signal, mask):
            return _NOT_PLAIN
        weight = embeddings.convolutions[0].weight
        if signal.ndim != weight.ndim or signal.shape[1] != weight.shape[1] or not signal.numel():
            return "its input does not fit its convolution"
        if embeddings.positions is None:
            signal = signal.to(weight.dtype)
            embeds = self._blank_image(signal.shape[1:], bool(kwargs.get(_RESIZING)))
            length = embeds.shape[1]
        else:
            embeds, length = None, embeddings.positions.num_embeddings
            frames = length * prod(each.stride[0] for each in embeddings.convolutions)
            if signal.dtype != weight.dtype or signal.shape[2] != frames:
                return "its input is not of its dtype and length"
        if mask is not None and mask.shape != (len(signal), length):
            return "its mask is not [samples, positions]"
        lookups = self._lookups(None, None, positions := self._counting(0, length))
        options = False, wants_states, wants_tuple, kwargs
        return Inputs(len(signal), length, embeds, lookups, mask, positions, None, 0, None, *options, signal)

    def tokens(
        self, ids: Tensor, mask: Tensor | None, positions: Tensor | None, cache: Any, source: Source | None
    ) -> Inputs:
        """A call of a decoder whose arguments need no checks. Those that its forward does not name are left out."""
        (texts, length), past = ids.shape, cache.get_seq_length()
        if positions is None or "position_ids" not in self._taken:
            positions = self._counting(past, length)
        if source is not None and source.keep is not None and "encoder_attention_mask" not in self._taken:
            source = Source(source.states, None)
        return Inputs(texts, length, None, self._lookups(ids, None, positions), mask, positions, cache, past, source)

    def reads_padding(self, inputs: Inputs, reads: int | LastToken) -> bool:
        """Whether the mask hides one of the slots that a decoder's head reads."""
        if inputs.mask is None:
            return False
        mask, ids = inputs.mask[:, inputs.past :], inputs.arguments.get("input_ids")
        if isinstance(reads, int) or reads.padding_id is None or ids is None:
            return not mask[:, -reads if isinstance(reads, int) else -1 :].all()
        last = (torch.arange(inputs.length, device="cpu") * (ids != reads.padding_id)).argmax(1, keepdim=True)
        return not mask.gather(1, last).all()

    def attends_to_padding(self, mask: Tensor, slots: range) -> bool:
        """Whether stock gives a query in these slots the mean of all values, as eager does if it sees no key."""
        if self.layout.padding_sees_all:  # its mask also multiplies the embeddings
            return not (mask[:, slots.start : slots.stop].all() and mask.eq(mask.bool()).all())
        if not self._is_eager or not slots or mask.all():
            return False
        total = mask.shape[1]
        reach = total if self._least_window is None else self._least_window
        before = nn.functional.pad(mask.ne(0).cumsum(1), (1, 0))  # how many tokens lie before each slot
        queries = torch.arange(slots.start, slots.stop, device="cpu")
        starts, stops = (
            (queries - reach).clamp(min=0),
            (queries + 1 + reach * (not self.layout.causal)).clamp(max=total),
        )
        return bool((before[:, starts] == before[:, stops]).any())

    def own_pooled(self, inputs: Inputs, last: Tensor) -> Tensor | None:
        pooling = self.layout.own_pooling
        return None if pooling is None else pooling.pool(self._model, last, inputs.arguments)

    def output(self, inputs: Inputs, last: Tensor, pooled: Tensor | None, states: list[Tensor]) -> object:
        parts: dict[str, object] = {"last_hidden_state": last}
        if pooled is not None or (inputs.wants_tuple and self.layout.tuple_keeps_none):
            parts["pooler_output"] = pooled
        if inputs.returns_cache:
            parts["cache"] = inputs.cache
        if inputs.wants_states:
            parts["hidden_states"] = tuple(states)
        if inputs.wants_tuple:
            return tuple(parts.values())
        # The class's own constructor gives the same object in ten times the time.
        output = self._output.__new__(self._output)
        vars(output).update(self._empty_fields, **parts)
        for name, value in parts.items():
            _SET_ITEM(output, name, value)
        return output

    def _lookups(
        self, ids: Tensor | None, types: Tensor | None, positions: Tensor | None
    ) -> list[tuple[nn.Embedding, Tensor]]:
        embeddings = self._embeddings
        pairs = (embeddings.tokens, ids), (embeddings.token_types, types), (embeddings.positions, positions)
        return [(table, rows) for table, rows in pairs if table is not None and rows is not None]

    def _counting(self, past: int, length: int) -> Tensor | None:
        first = self._first_position + past
        return torch.arange(first, first + length, device="cpu")[None] if self._reads_positions else None

    def _find_default_ids(self, length: int) -> tuple[Tensor | None, Tensor]:
        """The position ids, if the model holds them, and the token types."""
        counting = getattr(self._find(self.layout.embeddings), "position_ids", None)
        zeros = torch.zeros((1, 1), dtype=torch.int64, device="cpu").expand(1, length)
        return None if counting is None else counting[:, :length], zeros

    def _past_padding(self, ids: Tensor | None, length: int) -> Tensor:
        padding = self._find(self.layout.embeddings).padding_idx
        if ids is None:
            return torch.arange(padding + 1, padding + 1 + length, device="cpu")[None]
        real = ids != padding
        return real.cumsum(1).mul_(real).add_(padding)

    @torch.no_grad()
    def _embed_blank(self, shape: torch.Size, resizes: bool) -> Tensor:
        """All that does not depend on the pixels: the class token, the positions and the convolution's bias."""
        patches, blank = self._embeddings.patches, torch.zeros((1, *shape), dtype=self._embeddings.dtype, device="cpu")
        assert patches is not None
        return patches(blank, **({_RESIZING: True} if resizes else {})).float().contiguous()


def _read_source(kwargs: Mapping[str, Any], texts: int) -> Source | str:
    states, keep = kwargs.get("encoder_hidden_states"), kwargs.get("encoder_attention_mask")
    if states is None:
        return "it was given no states of an encoder"
    if not _are_plain(states, keep):
        return _NOT_PLAIN
    if states.ndim != 3 or len(states) != texts or 0 in states.shape or (keep is not None and keep.ndim != 2):
        return "its encoder's states and mask are not [texts, tokens]"
    return Source(states, keep)


def _are_plain(*arguments: object) -> bool:
    return all(each is None or (type(each) is Tensor and each.is_cpu) for each in arguments)
