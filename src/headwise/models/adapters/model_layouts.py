"""The terms in which a family's row states what a model does around its blocks. With them, it can be fused."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor


class LastToken(NamedTuple):
    """Of each text: the last slot whose id is not this one, whatever the mask says."""

    padding_id: int | None


# Of each text: its first slot alone, that and its real tokens, so many of its last slots, or its last token.
Reads = Literal["first", "tokens"] | int | LastToken


class TaskHead(NamedTuple):
    """A class with a task's head, which may not need the padded positions."""

    pooler: str | None = None  # a child that is handed every position
    reads: Callable[[Any], Reads | None] = lambda model: "first"  # None where it reads padding


class LanguageModelLayout(NamedTuple):
    """The class that adds the output layer to a decoder. Paths start there."""

    name: str
    decoder: str = "base_model"
    output_layer: str = "lm_head"
    scale: Callable[[Any], float] = lambda model: 1.0  # of the last state
    bias: str | None = None  # of the logits, apart from the output layer's own
    softcap: str | None = None


class OwnPooling(NamedTuple):
    """A pooled output that the model's own modules make."""

    pool: Callable[[Any, Tensor, Mapping[str, Any]], Tensor | None]  # from the model, its last state and its arguments
    modules: tuple[str, ...] = ()  # those that it calls


@dataclass(frozen=True)
class ModelLayout:
    """Of the model around one stack. Paths start there, and may lead to nothing."""

    prefix: str  # of its classes' names
    output: str = "BaseModelOutput"
    suffix: str = "Model"  # of its own class's name
    when: Callable[[Any], bool] = lambda model: True
    blocks: str = "encoder.layer"
    causal: bool = False
    crosses: bool = False  # each block also attends to an encoder's states

    # Tokens, and their positions.
    embeddings: str | None = "embeddings"  # which may hold the default position and token type ids
    tokens: str | None = "embeddings.word_embeddings"
    token_scale: str | None = None
    scales_embeds: bool = False  # the token scale is for `inputs_embeds` too
    token_types: str | None = "embeddings.token_type_embeddings"
    positions: str | None = "embeddings.position_embeddings"
    first_position: str | None = None  # the row of that table for the first slot, if not 0
    counts_past_padding: bool = False  # positions start after the padding id, and pass over padding tokens
    splits_texts: bool = False  # with no mask or cache, a jump in the position ids starts another text
    projection: str | None = None
    rotary: str | None = None

    # Tables with a row for each bucket of distances: of each head's bias, or of states that each layer projects.
    relative_bias: str | None = None
    relative_states: str | None = None
    relative_norm: str | None = None
    buckets: Callable[[Any, Tensor], Tensor] | None = None  # from the model, and keys' places less their queries'

    # In the place of tokens: convolutions over an image or a spectrogram, which is the model's first argument.
    convolutions: tuple[str, ...] = ()
    activation: Callable[[Tensor], Tensor] | None = None  # after each
    patches: str | None = None  # a module that calls the one convolution, and adds what depends only on the size

    ignores_mask: bool = False
    padding_sees_all: bool = False  # a padded query weighs all keys alike, and so depends on the other padding
    pooler: str | None = "pooler"
    own_pooling: OwnPooling | None = None
    ties_last_state: bool = True  # the last of its `hidden_states` has been through the last norm
    tuple_keeps_none: bool = False
    returns_unwanted_cache: bool = False  # one that it was given, with use_cache=False
    task_heads: Mapping[str, TaskHead] = field(default_factory=dict)  # by the ends of their classes' names
    wrapper: str | None = None  # a class that only calls this model, as its `encoder`
    language_model: LanguageModelLayout | None = None
