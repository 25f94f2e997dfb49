"""A whole encoder, from ids to hidden states, as one native call that skips the padding."""

from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from headwise.acceleration.layers import rounded_rows
from headwise.acceleration.marks import marks_of, unless_ones
from headwise.acceleration.packing import Packer, Unfit, norm_of
from headwise.acceleration.shortcut import GRADIENTS, REFUSALS, Shortcut, StandIn
from headwise.acceleration.watch import Snapshot
from headwise.backends.cpu import core, packed
from headwise.models.adapters.encoders import Encoder, Inputs, reads_nothing_else
from headwise.models.edits import is_hooked
from headwise.models.heads import structure_of
from headwise.models.structure import Block, FeedForward, Site, Stack, UnitGroup

# Set while a task head that reads slot 0 runs: its encoder, and whether it reads nothing else.
_reader: ContextVar[tuple[nn.Module | None, bool]] = ContextVar("reader", default=(None, False))


class _Table(NamedTuple):
    weight: Tensor
    is_int8: bool
    input_scale: Tensor | None  # where it is also the weight of a smoothed projection

    def term(self, ids: Tensor) -> packed.Term:
        if self.input_scale is not None:
            return rounded_rows(self.weight, self.input_scale, ids), None, False
        return self.weight, ids.long() if ids.dtype is torch.int32 else ids, self.is_int8


class _Engine(NamedTuple):
    encoder: Encoder
    tables: dict[nn.Embedding, _Table]
    stack: packed.Stack
    pooler: packed.Projection | None


class FusedEncoder(Shortcut[_Engine]):
    path = "fused"

    def __init__(self, module: nn.Module, skip_padding: bool) -> None:
        super().__init__(module)
        self.skip_padding = skip_padding

    def passed_over(self) -> Iterable[nn.Module]:
        return list(self.module.modules())[1:]

    def build(self, packer: Packer) -> _Engine:
        encoder, stack = describe(self.module)
        blocks = [[_sublayer(packer, encoder, block, group) for group in block.sublayers] for block in stack.blocks]
        widen, pooler = (
            None if linear is None else packer.projection(linear) for linear in (encoder.widen, encoder.pooler)
        )
        tables = {}
        for table in encoder.tables:
            scale = marks_of(table).get("weight")
            tables[table] = _Table(table.weight, scale is not None, None if scale is None else unless_ones(scale))
        whole = packed.Stack(blocks, norm_of(stack.first_norm), widen, norm_of(stack.last_norm))
        return _Engine(encoder, tables, whole, pooler)

    def __call__(self, *args: object, **kwargs: object) -> object:
        if (engine := self.engine()) is not None:
            inputs = engine.encoder.read(args, kwargs)
            if isinstance(inputs, str):
                self.detour = inputs
            elif inputs.embeds is not None and inputs.embeds.requires_grad and torch.is_grad_enabled():
                self.detour = GRADIENTS
            else:
                try:
                    return self._run(engine, inputs)
                except REFUSALS as refusal:
                    self.detour = str(refusal)
        return self.original(*args, **kwargs)

    def _run(self, engine: _Engine, inputs: Inputs) -> object:
        encoder, tables, stack, pooler = engine
        terms = [tables[table].term(ids) for table, ids in inputs.lookups]
        if inputs.embeds is not None:
            terms.insert(0, (inputs.embeds.resolve_neg(), None, False))
        keep = inputs.mask
        if keep is not None and keep.dtype is not torch.int64:
            keep = keep.bool()
        read, only_first = _reader.get()
        is_read = read is self.module
        states, first = stack(
            terms,
            keep,
            skip_padding=self.skip_padding,
            states="all" if inputs.wants_states else "none" if is_read and only_first else "last",
            relative_bias=encoder.relative_bias(inputs.length),
            rotations=encoder.rotations(inputs),
        )
        if not is_read:
            last = states[-1]
        elif only_first:
            last = first[:, None]
        else:
            last = states[-1].clone() if inputs.wants_states else states[-1]
            last[:, 0] = first
        return encoder.output(inputs, last, None if pooler is None else pooler(first, "tanh"), states)


class FirstTokenReader(StandIn):
    """For a classifier. Slot 0 is computed even where it is padding, and the last block may skip every other."""

    _seen: tuple[Snapshot, nn.Module, list[nn.Module], bool] | None = None

    def __call__(self, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling() or core.absence is not None:
            return self.original(*args, **kwargs)
        if self._seen is None or not self._seen[0].holds():
            model: Any = self.module
            head = [part for child in model.children() if child is not model.base_model for part in child.modules()]
            tables = [vars(model.config), *(each._modules for each in (model, *head))]
            self._seen = (
                Snapshot(tables, ()),
                model.base_model,
                [model.base_model, *head],
                reads_nothing_else(model, head),
            )
        _, encoder, readers, only_first = self._seen
        token = _reader.set((encoder, only_first and not is_hooked(readers)))
        try:
            return self.original(*args, **kwargs)
        finally:
            _reader.reset(token)


def describe(model: nn.Module) -> tuple[Encoder, Stack]:
    """Raises Unfit unless the two account for every part of the model."""
    try:
        stacks = structure_of(model).stacks
    except ValueError as error:
        raise Unfit(str(error)) from None
    if len(stacks) != 1 or not all(block.described for block in stacks[0].blocks):
        raise Unfit("a layer is not laid out as its family is")
    encoder, stack = Encoder(model), stacks[0]
    groups = [group for block in stack.blocks for group in block.sublayers]
    linears = [linear for group in groups for linear in (*group.inputs.values(), group.output)]
    linears += filter(None, (encoder.widen, encoder.pooler))
    norms = [stack.first_norm, stack.last_norm, *(norm for g in groups for norm in (g.norm_before, g.norm_after))]
    described = [
        *(part for linear in linears if linear.is_readable for part in linear.module.modules()),
        *(norm.module for norm in norms if norm and type(norm.module) is nn.LayerNorm),
        *(group.activation for group in groups if isinstance(group, FeedForward)),
    ]
    if (obstacle := encoder.obstacle(stack.blocks, described)) is not None:
        raise Unfit(obstacle)
    if any(isinstance(group, Site) and (group.causal or group.cross) for group in groups):
        raise Unfit("it has causal or cross attention")
    if any([type(group) for group in block.sublayers] != [Site, FeedForward] for block in stack.blocks):
        raise Unfit("a layer is not laid out as its family is")
    return encoder, stack


def _sublayer(
    packer: Packer, encoder: Encoder, block: Block, group: UnitGroup
) -> packed.SelfAttention | packed.FeedForward:
    norms: dict[str, Any] = {"norm_before": norm_of(group.norm_before), "norm_after": norm_of(group.norm_after)}
    if isinstance(group, FeedForward):
        return packer.feed_forward(group, **norms)
    assert isinstance(group, Site)
    return packed.SelfAttention(
        packer.projection(*(group.inputs[role] for role in "qkv")),
        packer.projection(group.output),
        group.count,
        group.scale,
        window=group.window,
        rotation=encoder.rotation_of(block),
        bias_heads=[head.index for head in group.heads] if encoder.has_relative_bias else None,
        **norms,
    )
