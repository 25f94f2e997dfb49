"""What the served encoders do around their blocks: embeddings, positions, the pooler and the output's class.

With the blocks from the `Structure`, that is all that a fused stack needs. A new family is one row of _FAMILIES.
"""

import inspect
import sys
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from headwise.models.adapters.layouts import Place
from headwise.models.adapters.transformers import family_of
from headwise.models.linear import Linear
from headwise.models.structure import Block


@dataclass(frozen=True)
class _Family:
    prefix: str  # of its classes' names
    output: str = "BaseModelOutput"
    blocks: str = "encoder.layer"
    tokens: str = "embeddings.word_embeddings"
    counts_past_padding: bool = False  # positions start after the padding id, and pass over padding tokens
    splits_texts: bool = False  # with no mask, a jump in the position ids starts another text
    tuple_keeps_none: bool = False


_BERT = _Family("Bert", "BaseModelOutputWithPoolingAndCrossAttentions", splits_texts=True)
_FAMILIES = {
    "bert": _BERT,
    "distilbert": _Family("DistilBert", blocks="transformer.layer"),
    "electra": replace(_BERT, prefix="Electra", output="BaseModelOutputWithPastAndCrossAttentions"),
    "modernbert": _Family("ModernBert", blocks="layers", tokens="embeddings.tok_embeddings"),
    "mpnet": _Family("MPNet", "BaseModelOutputWithPooling", counts_past_padding=True, tuple_keeps_none=True),
    "roberta": replace(_BERT, prefix="Roberta", counts_past_padding=True),
    "xlm_roberta": replace(_BERT, prefix="XLMRoberta", counts_past_padding=True),
}

_READ = {"input_ids", "attention_mask", "token_type_ids", "position_ids", "inputs_embeds"}
_TAKEN = frozenset({*_READ, "output_hidden_states", "return_dict", "use_cache"})  # an encoder ignores the last
_INERT = (nn.Dropout, nn.Identity, nn.ModuleList)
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


def is_encoder(module: nn.Module) -> bool:
    """Whether this is the base model of a family in the table, with that class's own forward."""
    return _runs_as(module, "Model")


def reads_first_token(module: nn.Module) -> bool:
    """Whether this is a stock model whose task head reads slot 0 of each text, even if that is padding."""
    return _runs_as(module, "ForSequenceClassification") or _runs_as(module, "ForMultipleChoice")


def reads_nothing_else(model: Any, head: Iterable[nn.Module]) -> bool:
    """For such a model, given the modules of its task head."""
    homes = ("torch.nn.modules", "transformers.activations", type(model).forward.__module__)
    is_stock = all(type(module).__module__.startswith(homes) for module in head)
    pooling = getattr(model.config, "classifier_pooling", "cls")
    return is_stock and pooling == "cls" and _runs_as(model, "ForSequenceClassification")


def _runs_as(module: nn.Module, suffix: str) -> bool:
    forward = type(module).forward
    package, _, name = getattr(forward, "__module__", "").removeprefix("transformers.models.").partition(".")
    family = _FAMILIES.get(package) if name.startswith("modeling_") else None
    return family is not None and forward.__qualname__ == f"{family.prefix}{suffix}.forward"


class Encoder:
    """A snapshot of a model for which `is_encoder` holds."""

    def __init__(self, model: Any) -> None:
        forward = type(model).forward
        self._home = forward.__module__
        self._family = family = _FAMILIES[self._home.split(".")[2]]
        self._model, find = model, Place({"": model}, "").find
        self._blocks = find(family.blocks)
        self._tokens = find(family.tokens)
        self._types = find("embeddings.token_type_embeddings")
        self._positions = find("embeddings.position_embeddings")
        self._relative = find("encoder.relative_attention_bias")
        self._rotary = find("rotary_emb")
        self._embeddings = find("embeddings")
        self._defaults: dict[int, tuple[Tensor | None, Tensor | None]] = {}
        self._tanh = find("pooler.activation")
        self.widen, self.pooler = (
            None if module is None else Linear(module) for module in map(find, ("embeddings_project", "pooler.dense"))
        )
        self.tables: list[nn.Embedding] = [
            table for table in (self._tokens, self._types, self._positions) if table is not None
        ]
        self.has_relative_bias = self._relative is not None

        config = model.config
        self._kinds = sorted(set(config.layer_types)) if self._rotary is not None else []
        self._parameters = tuple(inspect.signature(forward).parameters)[1:-1]
        self._options = config.output_attentions, config.output_hidden_states, config.return_dict
        self._output = getattr(sys.modules["transformers.modeling_outputs"], family.output)
        self._empty_fields = dict.fromkeys(field.name for field in fields(self._output))

    def obstacle(self, blocks: Iterable[Block], described: Iterable[object]) -> str | None:
        """Why the model is more than its blocks and what is here. `described` are the modules known to be usual."""
        config = self._model.config
        if getattr(config, "is_decoder", False) or getattr(config, "is_causal", False):
            return "it is set up as a decoder"
        if getattr(config, "tie_last_hidden_states", None) is False:
            return "its config sets tie_last_hidden_states"
        if [block.module for block in blocks] != list(self._blocks or ()):
            return "a layer is repeated, or is not the family's own"
        tables = [*self.tables, *([self._relative] if self.has_relative_bias else [])]
        usual = [table for table in tables if type(table) is nn.Embedding and table.max_norm is None]
        known = set(map(id, (*described, *usual, self._model, self._tanh if type(self._tanh) is nn.Tanh else None)))
        family = self._home.split(".")[2]
        for name, module in self._model.named_modules():
            if id(module) not in known and type(module) not in _INERT and family_of(module) != family:
                return f"{name} is a {type(module).__name__}, which the fused stack does not compute"
        if self.pooler is None and getattr(self._model, "pooler", None) is not None:
            return "its pooler is not the family's own"
        return None

    def read(self, args: tuple[object, ...], kwargs: Mapping[str, Any]) -> Inputs | str:
        """What a call asks for, or why only the model's own forward can answer it."""
        if args:
            named = dict(zip(self._parameters, args, strict=False))
            if len(named) < len(args) or not named.keys().isdisjoint(kwargs):
                return "its arguments do not fit the model's"
            kwargs = named | dict(kwargs)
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
        if positions is not None and mask is None and self._family.splits_texts and (positions.diff() != 1).any():
            return "its position ids mark several texts in one row"

        counting, zeros = self._defaults.get(length) or self._default_ids(length)
        lookups = [] if ids is None else [(self._tokens, ids)]
        if self._types is not None:
            lookups.append((self._types, zeros if types is None else types))
        if self._positions is not None:
            if positions is None:
                positions = self._past_padding(ids, length) if self._family.counts_past_padding else counting
            lookups.append((self._positions, positions))
        return Inputs(length, embeds, lookups, mask, positions, states, not as_dict)

    def rotation_of(self, block: Block) -> int | None:
        """Which of the `rotations` a block uses."""
        return self._kinds.index(block.module.attention_type) if self._kinds else None

    def rotations(self, inputs: Inputs) -> list[tuple[Tensor, Tensor]]:
        if not self._kinds:
            return []
        positions = torch.arange(inputs.length, device="cpu")[None] if inputs.positions is None else inputs.positions
        return [self._rotary(self._tokens.weight, positions, kind) for kind in self._kinds]

    def relative_bias(self, length: int) -> Tensor | None:
        """[heads, 2 length - 1], by a key's place less its query's."""
        if self._relative is None:
            return None
        buckets = self._model.encoder.relative_position_bucket(torch.arange(1 - length, length, device="cpu"))
        return self._relative.weight[buckets].T.contiguous()

    def output(self, inputs: Inputs, last: Tensor, pooled: Tensor | None, states: list[Tensor]) -> object:
        parts: dict[str, object] = {"last_hidden_state": last}
        if pooled is not None or (inputs.wants_tuple and self._family.tuple_keeps_none):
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
        counting, zeros = (getattr(self._embeddings, name, None) for name in ("position_ids", "token_type_ids"))
        found = None if counting is None else counting[:, :length], None if zeros is None else zeros[:, :length]
        if counting is not None and length <= counting.shape[1]:
            self._defaults[length] = found
        return found

    def _past_padding(self, ids: Tensor | None, length: int) -> Tensor:
        padding = self._embeddings.padding_idx
        if ids is None:
            return torch.arange(padding + 1, padding + 1 + length, device="cpu")[None]
        real = ids != padding
        return real.cumsum(1).mul_(real).add_(padding)
