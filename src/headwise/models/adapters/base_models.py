"""The base models that can be fused: their embeddings and pooler, the arguments of a call, and the output's class."""

import inspect
import sys
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from headwise.models.adapters.families import FAMILIES, OTHERS, ModelLayout, TaskHead
from headwise.models.adapters.layouts import Location
from headwise.models.adapters.transformers import (
    family_of_class,
    has_own_attention_function,
    replaced_attention,
    was_eager,
)
from headwise.models.linear import Linear
from headwise.models.stock_code import class_defining, classes_built_by
from headwise.models.structure import Embeddings, Pooler, Stack

_READ = {"input_ids", "attention_mask", "token_type_ids", "position_ids", "inputs_embeds"}
_TAKEN = frozenset({*_READ, "output_hidden_states", "return_dict", "use_cache"})  # an encoder ignores the last
_SET_ITEM = OrderedDict.__setitem__


class Inputs(NamedTuple):
    """One call. The first state is the sum of `embeds` and of each table's rows."""

    length: int
    embeds: Tensor | None
    lookups: list[tuple[nn.Embedding, Tensor]]
    mask: Tensor | None
    positions: Tensor | None
    wants_states: bool
    wants_tuple: bool


def is_fusable(module: nn.Module) -> bool:
    """Whether this has the forward of a base model that can be fused."""
    return _layout_of(module, "Model") is not None


def task_head_of(module: nn.Module) -> TaskHead | None:
    """For a module with the forward of such a family's classifier."""
    if layout := _layout_of(module, "ForSequenceClassification"):
        return layout.classifier
    return layout.multiple_choice if (layout := _layout_of(module, "ForMultipleChoice")) else None


def with_embeddings(stack: Stack) -> Stack:
    """The stack with what its model has before and after the blocks, if the family's row says."""
    if stack.model is None or (layout := _layout_of(stack.model, "Model")) is None:
        return stack
    find = Location({"": stack.model}, "").find
    tables = [find(path) for path in (layout.tokens, layout.token_types, layout.positions)]
    if tables[0] is None:
        return stack
    projection = None if find(layout.projection) is None else Linear(find(layout.projection))
    embeddings = Embeddings(*tables, projection, find(layout.rotary), find(layout.relative_bias))  # type: ignore[call-arg]
    dense, activation = (getattr(find(layout.pooler), name, None) for name in ("dense", "activation"))
    pooler = None if dense is None or activation is None else Pooler(Linear(dense), activation)
    return replace(stack, embeddings=embeddings, pooler=pooler)


def _layout_of(module: nn.Module, suffix: str) -> ModelLayout | None:
    kind = class_defining(type(module), "forward")
    layout = FAMILIES.get(family_of_class(kind), OTHERS).model
    return layout if layout is not None and kind.__name__ == layout.prefix + suffix else None


class Encoder:
    """Reads the calls of the model around a stack with embeddings, and makes its outputs. It is a snapshot."""

    def __init__(self, stack: Stack) -> None:
        model: Any = stack.model
        layout = _layout_of(model, "Model")
        assert layout is not None and stack.embeddings is not None
        self._stack, self._layout, self._embeddings = stack, layout, stack.embeddings
        self._find = Location({"": model}, "").find
        self._rotations, self._attention = stack.rotations, stack.sites[0].module
        self._is_eager = model.config._attn_implementation == "eager" or any(was_eager(s.module) for s in stack.sites)
        self._least_window = min((site.window for site in stack.sites if site.window is not None), default=None)
        self._defaults: dict[int, tuple[Tensor | None, Tensor | None]] = {}
        self._parameters = tuple(inspect.signature(type(model).forward).parameters)[1:-1]
        self._options = model.config.output_attentions, model.config.output_hidden_states, model.config.return_dict
        self._output = getattr(sys.modules["transformers.modeling_outputs"], layout.output)
        self._empty_fields = dict.fromkeys(field.name for field in fields(self._output))

    def obstacle(self) -> str | None:
        """Why the model does more than its stack says."""
        model: Any = self._stack.model
        config, layout, embeddings = model.config, self._layout, self._embeddings
        crosses = any(getattr(module, "is_cross_attention", False) for module in model.modules())
        if crosses or getattr(config, "is_decoder", False) or getattr(config, "is_causal", False):
            return "it is set up as a decoder"
        if getattr(config, "tie_last_hidden_states", None) is False:
            return "its config sets tie_last_hidden_states"
        if has_own_attention_function(model):
            return f"it uses the attention function {config._attn_implementation!r}"
        if [block.module for block in self._stack.blocks] != list(self._find(layout.blocks) or ()):
            return "a layer is repeated, or is not the family's own"
        for path in filter(None, (layout.tokens, layout.token_types, layout.positions, layout.relative_bias)):
            if type(table := self._find(path)) is not nn.Embedding or table.max_norm is not None:
                return f"its {path} is not a plain nn.Embedding"
        if (types := self._default_ids(sys.maxsize)[1]) is not None and types.any():
            return "its default token types are not zeros"
        if layout.rotary and type(embeddings.rotary) not in classes_built_by(type(model)):
            return f"its {layout.rotary} is not the family's own"
        if self._stack.pooler is None and self._find(layout.pooler) is not None:
            return "its pooler is not the family's own"
        return None

    def read(self, args: tuple[object, ...], kwargs: Mapping[str, Any]) -> Inputs | str:
        """What a call asks for, or why only the model's own forward can answer it."""
        if args:
            named = dict(zip(self._parameters, args, strict=False))
            if len(named) < len(args) or not named.keys().isdisjoint(kwargs):
                return "its arguments do not fit the model's"
            kwargs = named | dict(kwargs)
        if replaced_attention(self._attention) is not None:
            return "its attention function is not its library's own"
        get = kwargs.get
        wants_weights, wants_states, wants_dict = self._options
        if wants_weights or not _TAKEN.issuperset(kwargs):
            others = [name for name, value in kwargs.items() if name not in _TAKEN and value is not None]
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
        if len(shape) != 2 or 0 in shape or (mask is not None and mask.shape != shape):
            return "its inputs and mask are not all [texts, tokens]"
        length = shape[1]
        for given in (types, positions):
            if given is not None and given.shape != shape and given.shape != (1, length):
                return "its position or token type ids are not [texts, tokens]"
        if positions is not None and mask is None and self._layout.splits_texts and (positions.diff() != 1).any():
            return "its position ids mark several texts in one row"

        counting, zeros = self._defaults.get(length) or self._default_ids(length)
        embeddings = self._embeddings
        lookups = [] if ids is None else [(embeddings.tokens, ids)]
        if embeddings.token_types is not None:
            lookups.append((embeddings.token_types, zeros if types is None else types))
        if embeddings.positions is not None:
            if positions is None:
                positions = self._past_padding(ids, length) if self._layout.counts_past_padding else counting
            lookups.append((embeddings.positions, positions))
        return Inputs(length, embeds, lookups, mask, positions, states, not as_dict)

    def attends_to_padding(self, mask: Tensor, slots: int) -> bool:
        """Whether a query in the first `slots` sees no key, where eager attention would give it the mean of all."""
        if not self._is_eager:
            return False
        if (window := self._least_window) is None:
            return not mask.any(1).all()
        return not nn.functional.max_pool1d(mask.ne(0).float(), 2 * window + 1, 1, window)[:, :slots].all()

    def rotations(self, inputs: Inputs) -> list[tuple[Tensor, Tensor]]:
        """The cosines and sines for each of the stack's `rotations`."""
        if (rotary := self._embeddings.rotary) is None:
            return []
        positions = torch.arange(inputs.length, device="cpu")[None] if inputs.positions is None else inputs.positions
        angles = (rotary(self._embeddings.tokens.weight, positions, name) for name in self._rotations)
        return [(cos.contiguous(), sin.contiguous()) for cos, sin in angles]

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
