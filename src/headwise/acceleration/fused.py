"""A whole encoder, from ids to hidden states, as one native call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from headwise.acceleration.engine import REFUSALS, SETTINGS, Engine, Materials
from headwise.acceleration.guard import GRADIENTS
from headwise.acceleration.packing import Unsupported, activation_name
from headwise.acceleration.padding import positions_read
from headwise.acceleration.parts import check_accounted_for, modules_around, modules_of
from headwise.backends.cpu import specs
from headwise.models.adapters.base_models import Encoder, Inputs

_FIRST_SLOT = range(1)


class FusedStack(Engine):
    path = "fused"

    def __init__(self, module: nn.Module, materials: Materials) -> None:
        stacks = [stack for stack in materials.structure().stacks if stack.model is module]
        if len(stacks) != 1 or stacks[0].embeddings is None or not all(block.described for block in stacks[0].blocks):
            raise Unsupported("it is not laid out as its family is")
        stack, packer = stacks[0], materials.packer
        self._module, self._encoder = module, Encoder(stack)
        if (obstacle := self._encoder.obstacle()) is not None:
            raise Unsupported(obstacle)
        groups = [group for block in stack.blocks for group in block.sublayers]
        if any(site.causal or site.cross for site in stack.sites):
            raise Unsupported("it has causal or cross attention")
        check_accounted_for(module, [*modules_around(stack), *(part for group in groups for part in modules_of(group))])

        self.skip_padding: bool | None = vars(module).get(SETTINGS, {}).get("skip_padding")
        self._stack = packer.stack(stack)
        self._pooler = None
        if stack.pooler is not None:
            self._pooler = packer.projection(stack.pooler.dense), activation_name(stack.pooler.activation)
        self._tables = {table: packer.table(table) for table in stacks[0].embeddings.tables}
        self._dtype = stacks[0].embeddings.tokens.weight.dtype

    @staticmethod
    def inner_modules(module: nn.Module) -> Sequence[nn.Module]:
        return list(module.modules())[1:]

    def __call__(self, *args: Any, **kwargs: Any) -> object:
        inputs = self._encoder.read(args, kwargs)
        if isinstance(inputs, str):
            raise Unsupported(inputs)
        if inputs.embeds is not None and inputs.embeds.requires_grad and torch.is_grad_enabled():
            raise Unsupported(GRADIENTS)
        try:
            return self._run(inputs)
        except REFUSALS as refusal:
            raise Unsupported(str(refusal)) from None

    def _run(self, inputs: Inputs) -> object:
        keep, reads, skips = inputs.mask, positions_read(self._module), self.skip_padding
        if keep is not None and keep.dtype is not torch.int64:
            keep = keep.bool()
        if skips is None:
            skips = reads is not None and not inputs.wants_states
        padding_until = 1 if skips else inputs.length  # poolers read the first slot even where it is padding
        if keep is not None and not self.skip_padding and self._encoder.attends_to_padding(keep, padding_until):
            raise Unsupported("a padded position saw no token, and so attended to the padding")
        embeddings = [self._look_up(table, ids) for table, ids in inputs.lookups]
        if inputs.embeds is not None:
            embeddings.insert(0, specs.Embedding(inputs.embeds.resolve_neg()))
        states, last, _ = self._stack(
            tuple(embeddings),
            keep,
            padding_until=padding_until,
            slots=_FIRST_SLOT if reads == "first" and not inputs.wants_states else None,
            dtype=self._dtype,
            with_block_inputs=inputs.wants_states,
            relative_bias=self._encoder.relative_bias(inputs.length),
            rotations=tuple(specs.Rotation(*map(Tensor.float, pair)) for pair in self._encoder.rotations(inputs)),
        )
        states, pooled = [*states, last], None
        if self._pooler is not None:
            dense, activation = self._pooler
            pooled = dense(last.select(1, 0).float(), activation).to(self._dtype)
        if self.skip_padding and keep is not None and not all(keep.select(1, 0).tolist()):
            last = last if reads is None else last.clone()
            for state in states:
                state[keep[:, 0] == 0, 0] = 0
        return self._encoder.output(inputs, last, pooled, states)

    def _look_up(self, table: nn.Embedding, ids: Tensor) -> specs.Embedding:
        ids, found = ids.long() if ids.dtype is torch.int32 else ids, self._tables[table]
        return specs.Embedding(found, ids) if isinstance(found, Tensor) else specs.Embedding(None, ids, found)
