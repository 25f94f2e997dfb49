"""What transformers does around the blocks of a fused model: the arguments of a call, and the output's class."""

import inspect
import sys
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from headwise.models.adapters.base_models import layout_of
from headwise.models.adapters.families import LastToken
from headwise.models.adapters.layouts import Location
from headwise.models.adapters.transformers import has_own_attention_function, replaced_attention, was_eager
from headwise.models.stock_code import classes_built_by
from headwise.models.structure import Stack

_READ = {"input_ids", "attention_mask", "token_type_ids", "position_ids", "inputs_embeds"}
_IGNORED = {"num_items_in_batch", "tokenizer"}  # the Trainer and `generate` hand these on
_TAKEN = frozenset({*_READ, "output_hidden_states", "return_dict", "use_cache", *_IGNORED})
_SET_ITEM = OrderedDict.__setitem__


class Inputs(NamedTuple):
    """One call. The first state is the sum of `embeds` and of each table's rows."""

    texts: int
    length: int
    embeds: Tensor | None
    lookups: list[tuple[nn.Embedding, Tensor]]
    mask: Tensor | None  # [texts, past + length]
    positions: Tensor
    cache: Any = None  # the one that it was given
    past: int = 0  # the slots in that
    returns_cache: bool = False  # that one, or else a new one
    wants_states: bool = False
    wants_tuple: bool = False
    arguments: Mapping[str, Any] = {}  # as they were given, but all by name


class BaseModel:
    """Reads the calls of the model around a stack with embeddings, and makes its outputs. It is a snapshot."""

    def __init__(self, stack: Stack) -> None:
        model: Any = stack.model
        layout, config = layout_of(model), model.config
        assert layout is not None and stack.embeddings is not None
        self.is_causal = layout.language_model is not None
        self._stack, self._layout, self._embeddings = stack, layout, stack.embeddings
        self._find = Location({"": model}, "").find
        self._attention = stack.sites[0].module
        self._is_eager = config._attn_implementation == "eager" or any(was_eager(s.module) for s in stack.sites)
        self._least_window = min((site.window for site in stack.sites if site.window is not None), default=None)
        self._defaults: dict[int, tuple[Tensor | None, Tensor | None]] = {}
        self._parameters = tuple(inspect.signature(type(model).forward).parameters)[1:-1]
        self._taken = _TAKEN | {"cache"} if self.is_causal else _TAKEN
        self._options = config.output_attentions, config.output_hidden_states, config.return_dict
        self._uses_cache = getattr(config, "use_cache", False)
        self._output = getattr(sys.modules["transformers.modeling_outputs"], layout.output)
        self._empty_fields = dict.fromkeys(field.name for field in fields(self._output))

    def obstacle(self) -> str | None:
        """Why the model does more than its stack says."""
        model: Any = self._stack.model
        config, layout, embeddings = model.config, self._layout, self._embeddings
        if (obstacle := self._decoder_obstacle() if self.is_causal else self._encoder_obstacle()) is not None:
            return obstacle
        crosses = any(getattr(module, "is_cross_attention", False) for module in model.modules())
        if crosses or getattr(config, "add_cross_attention", False):
            return "it has cross attention"
        if getattr(config, "tie_last_hidden_states", None) is False:
            return "its config sets tie_last_hidden_states"
        if has_own_attention_function(model):
            return f"it uses the attention function {config._attn_implementation!r}"
        if [block.module for block in self._stack.blocks] != list(self._find(layout.blocks) or ()):
            return "a layer is repeated, or is not the family's own"
        own_classes = classes_built_by(type(model))
        for path in filter(None, (layout.tokens, layout.token_types, layout.positions, layout.relative_bias)):
            table, is_scaled = self._find(path), path == layout.tokens and embeddings.token_scale is not None
            if type(table) not in (own_classes if is_scaled else (nn.Embedding,)) or table.max_norm is not None:
                return f"its {path} is not a plain nn.Embedding"
        types = self._default_ids(sys.maxsize)[1]
        if embeddings.token_types not in (None, embeddings.tokens) and (types is None or types.any()):
            return "its default token types are not zeros"
        if layout.rotary and type(embeddings.rotary) not in own_classes:
            return f"its {layout.rotary} is not the family's own"
        if self._stack.pooler is None and self._find(layout.pooler) is not None:
            return "its pooler is not the family's own"
        return None

    def _encoder_obstacle(self) -> str | None:
        is_causal = self._find("config.is_decoder") or self._find("config.is_causal")
        return "it is set up as a decoder" if is_causal or any(site.causal for site in self._stack.sites) else None

    def _decoder_obstacle(self) -> str | None:
        sites = self._stack.sites
        sees_ahead = self._find("config.is_causal") is False or self._find("config.use_bidirectional_attention")
        if sees_ahead or not all(site.causal for site in sites):
            return "it is set up to attend both ways"
        if [site.module.layer_idx for site in sites] != list(range(self._find("config.num_hidden_layers")))[
            : len(sites)
        ]:
            return "its layers are not numbered as they run"
        return None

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
        past: Any = 0
        cache, returns_cache = get("cache"), False
        if self.is_causal:
            uses_cache = self._uses_cache if get("use_cache") is None else get("use_cache")
            returns_cache = bool(uses_cache) or (cache is not None and self._layout.returns_unwanted_cache)
            past = 0 if cache is None else getattr(cache, "get_seq_length", lambda: None)()
            if type(past) is not int:
                return f"it was given a {type(cache).__name__}"

        ids, embeds, mask = get("input_ids"), get("inputs_embeds"), get("attention_mask")
        types, positions = get("token_type_ids"), get("position_ids")
        for given in (ids, embeds, mask, types, positions):
            if given is not None and not (type(given) is Tensor and given.is_cpu):
                return "an argument is not a plain tensor on the CPU"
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
        may_split = self._layout.splits_texts and mask is None and cache is None and not returns_cache
        if positions is not None and may_split and (positions.diff() != 1).any():
            return "its position ids mark several texts in one row"

        counting, zeros = (None, None) if self.is_causal else self._defaults.get(length) or self._default_ids(length)
        if positions is None and self._layout.counts_past_padding:
            positions = self._past_padding(ids, length)
        elif positions is None:
            positions = torch.arange(past, past + length, device="cpu")[None] if counting is None else counting
        lookups = self._lookups(ids, zeros if types is None else types, positions)
        options = returns_cache, states, not as_dict, kwargs
        return Inputs(texts, length, embeds, lookups, mask, positions, cache, past, *options)

    def tokens(self, ids: Tensor, mask: Tensor | None, positions: Tensor, cache: Any) -> Inputs:
        """A call of a decoder whose arguments need no checks."""
        texts, length = ids.shape
        lookups = self._lookups(ids, None, positions)
        return Inputs(texts, length, None, lookups, mask, positions, cache, cache.get_seq_length())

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
        """Whether a query in these slots sees no key, where eager attention would give it the mean of all."""
        if not self._is_eager or not slots or mask.all():
            return False
        total = mask.shape[1]
        reach = total if self._least_window is None else self._least_window
        before = nn.functional.pad(mask.ne(0).cumsum(1), (1, 0))  # how many tokens lie before each slot
        queries = torch.arange(slots.start, slots.stop, device="cpu")
        starts, stops = (queries - reach).clamp(min=0), (queries + 1 + reach * (not self.is_causal)).clamp(max=total)
        return bool((before[:, starts] == before[:, stops]).any())

    def relative_bias(self, length: int) -> Tensor | None:
        """[heads, 2 length - 1], by a key's place less its query's."""
        if (table := self._embeddings.relative_bias) is None:
            return None
        buckets = self._find(self._layout.buckets)(torch.arange(1 - length, length, device="cpu"))
        return table.weight[buckets].T.contiguous()

    def output(self, inputs: Inputs, last: Tensor, pooled: Tensor | None, states: list[Tensor]) -> object:
        parts: dict[str, object] = {"last_hidden_state": last}
        if pooled is not None or (inputs.wants_tuple and self._layout.tuple_keeps_none):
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
        self, ids: Tensor | None, types: Tensor | None, positions: Tensor
    ) -> list[tuple[nn.Embedding, Tensor]]:
        embeddings = self._embeddings
        pairs = (embeddings.tokens, ids), (embeddings.token_types, types), (embeddings.positions, positions)
        return [(table, rows) for table, rows in pairs if table is not None and rows is not None]

    def _default_ids(self, length: int) -> tuple[Tensor | None, Tensor | None]:
        counting, zeros = (
            self._find(f"{self._layout.embeddings}.{name}") for name in ("position_ids", "token_type_ids")
        )
        found = None if counting is None else counting[:, :length], None if zeros is None else zeros[:, :length]
        if counting is not None and length <= counting.shape[1]:
            self._defaults[length] = found
        return found

    def _past_padding(self, ids: Tensor | None, length: int) -> Tensor:
        padding = self._find(self._layout.embeddings).padding_idx
        if ids is None:
            return torch.arange(padding + 1, padding + 1 + length, device="cpu")[None]
        real = ids != padding
        return real.cumsum(1).mul_(real).add_(padding)
