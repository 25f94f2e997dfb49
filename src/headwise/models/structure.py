"""The one description of a model: stacks of blocks, whose sublayers are groups of units. `structure_of` gives it.

It is a snapshot: ask again after removing anything.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from headwise.models.linear import Linear
from headwise.models.names import Head


@dataclass(frozen=True, eq=False)
class Norm:
    module: nn.Module
    kind: Literal["layer", "rms"] | None  # None for a module that is not known to be just one of these
    offset: float = 0.0  # what the module adds to its stored weight

    @property
    def weight(self) -> Tensor | None:
        weight = getattr(self.module, "weight", None)
        if weight is None or not self.offset:
            return weight
        return weight.to(torch.promote_types(weight.dtype, torch.float32)) + self.offset

    @property
    def bias(self) -> Tensor | None:
        return getattr(self.module, "bias", None)

    @property
    def eps(self) -> float:
        return vars(self.module)["eps" if "eps" in vars(self.module) else "variance_epsilon"]

    @property
    def centred(self) -> bool:
        """False for an RMS norm."""
        return isinstance(self.module, nn.LayerNorm)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class UnitGroup:
    """A sublayer: x becomes norm_after(x + output_scale * norm_output(output(units(inputs(norm_before(x))))))."""

    stack: str
    layer: int
    path: str
    module: nn.Module
    inputs: Mapping[str, Linear]
    output: Linear
    count: int  # of units
    size: int = 1  # columns of `output` for each unit
    norm_before: Norm | None = None
    norm_after: Norm | None = None
    norm_output: Norm | None = None
    output_scale: Tensor | None = None
    after_cut: Callable[[Any, Sequence[int]], None]  # given this group and the units kept, brings the module in line

    @property
    def norms(self) -> list[Norm]:
        return [norm for norm in vars(self).values() if isinstance(norm, Norm)]

    def feeding(self, role: str, kept: Sequence[int]) -> tuple[Sequence[int], int]:
        """The parts of one input that these units need, and how many equal parts it has."""
        return kept, self.count

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.path}>"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Site(UnitGroup):
    """An attention sublayer. Its units are heads, and its inputs "q", "k" and "v"."""

    heads: tuple[Head, ...]  # those that survive, in tensor order
    kv_index: tuple[int, ...]  # each head's key-value head
    scale: float  # of the scores
    cross: bool
    causal: bool = False  # where the module decides that, and so caches its keys
    window: int | None = None  # how many keys a query sees on each side of its own
    softcap: float | None = None  # of the scores
    query_norm: Norm | None = None  # of each head, before it is rotated
    key_norm: Norm | None = None
    rotation: str | None = None  # which of the rotary module's angles it takes: "" where that has only one kind
    # The inputs that turn the model's relative states into keys, under "k", and into queries, under "q".
    position_inputs: Mapping[str, str] = field(default_factory=dict)
    family: str = ""  # "" outside transformers
    is_guess: bool = False  # its family is not in the table, and only its names match a known layout
    obstacle: str = ""  # why it cannot lose heads, whatever its weights

    @property
    def head_size(self) -> int:
        """Of a value head."""
        return self.size

    @property
    def is_cut(self) -> bool:
        return "kept_heads" in vars(self.module)

    @property
    def stock_count(self) -> int:
        """How many heads it had before any was removed. Older pickles do not say."""
        return vars(self.module).get("stock_heads", self.heads[-1].index + 1 if self.heads else 1)

    @property
    def kv_heads(self) -> int:
        return len(set(self.kv_index))

    def regroup(self, kept: Sequence[int]) -> tuple[list[int], tuple[int, ...]]:
        """The key-value heads that these heads use, and each one's position among those."""
        used = sorted({self.kv_index[position] for position in kept})
        return used, tuple(used.index(self.kv_index[position]) for position in kept)

    def feeding(self, role: str, kept: Sequence[int]) -> tuple[Sequence[int], int]:
        return (self.regroup(kept)[0], self.kv_heads) if role in ("k", "v") else (kept, self.count)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FeedForward(UnitGroup):
    """Its units are activation(up), or activation(gate) * up."""

    activation: Callable[[Tensor], Tensor]
    alone: bool  # `module` computes just this, with no residual or norm

    @property
    def is_cut(self) -> bool:
        return "units_were_cut" in vars(self.module)


@dataclass(frozen=True, eq=False)
class Block:
    path: str
    module: nn.Module = field(repr=False)
    sublayers: tuple[UnitGroup, ...]  # in running order
    described: bool  # the sublayers are all of it; else only its attention is listed, without norms


@dataclass(frozen=True, eq=False)
class Embeddings:
    """What adds up to a stack's first state, and what tells attention where the tokens stand."""

    tokens: nn.Embedding | None  # None where convolutions take its place
    token_types: nn.Embedding | None  # where this is `tokens` again, there are no default types
    positions: nn.Embedding | None
    projection: Linear | None  # to the blocks' width, after the first norm
    rotary: nn.Module | None
    token_scale: Tensor | float | None  # of the rows of `tokens`
    relative_bias: nn.Embedding | None  # by a bucket of distances, a bias for each head
    relative_states: nn.Embedding | None  # by a bucket of distances, a state that each layer projects
    relative_norm: nn.Module | None  # of those
    convolutions: tuple[Any, ...]  # over an image or a spectrogram, one after another
    activation: Callable[[Tensor], Tensor] | None  # after each
    patches: nn.Module | None  # calls the one convolution, and adds what depends only on an image's size

    @property
    def dtype(self) -> torch.dtype:
        return (self.convolutions[0] if self.tokens is None else self.tokens).weight.dtype

    @property
    def tables(self) -> list[nn.Embedding]:
        return [table for table in dict.fromkeys((self.tokens, self.token_types, self.positions)) if table is not None]


@dataclass(frozen=True, eq=False)
class Pooler:
    """Turns the last state's first slot into one vector for each text."""

    dense: Linear
    activation: Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class OutputLayer:
    """The logits of tokens are softcap(linear(scale * the last state) + bias)."""

    linear: Linear
    scale: float
    bias: Tensor | None
    softcap: float | None


@dataclass(frozen=True, eq=False)
class Stack:
    path: str
    module: nn.Module = field(repr=False)  # what runs the blocks
    model: nn.Module | None = field(repr=False)  # the one that its family's row describes, or the innermost around them
    blocks: tuple[Block, ...]
    first_norm: Norm | None = None
    last_norm: Norm | None = None
    causal: bool = False  # its model's mask hides later tokens, whatever the attention modules say
    embeddings: Embeddings | None = None  # where its family's row describes the whole model
    pooler: Pooler | None = None
    output_layer: OutputLayer | None = None  # where `model` lies in its family's language model

    @property
    def sites(self) -> list[Site]:
        return [group for block in self.blocks for group in block.sublayers if isinstance(group, Site)]

    @property
    def rotations(self) -> list[str]:
        return sorted({site.rotation for site in self.sites if site.rotation is not None})


@dataclass(frozen=True, eq=False)
class Structure:
    model: nn.Module = field(repr=False)
    stacks: tuple[Stack, ...]
    sites: tuple[Site, ...]  # in the order of the modules, with those that have lost every head

    @property
    def heads(self) -> list[Head]:
        return [head for site in self.sites for head in site.heads]

    @property
    def blocks(self) -> list[Block]:
        return [block for stack in self.stacks for block in stack.blocks]

    @property
    def feed_forwards(self) -> list[FeedForward]:
        return [group for block in self.blocks for group in block.sublayers if isinstance(group, FeedForward)]

    @property
    def groups(self) -> list[UnitGroup]:
        return [*self.sites, *self.feed_forwards]

    @property
    def unembedding(self) -> Linear | None:
        """What gives the logits of tokens."""
        module = getattr(self.model, "get_output_embeddings", lambda: None)()
        return None if module is None else Linear(module)
