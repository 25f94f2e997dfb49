"""A whole encoder or decoder, from ids to hidden states, as one native call."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from headwise.acceleration.chunks import Chunker
from headwise.acceleration.engine import REFUSALS, SETTINGS, Engine, Materials
from headwise.acceleration.guard import GRADIENTS
from headwise.acceleration.packing import Unsupported
from headwise.acceleration.padding import positions_read
from headwise.acceleration.parts import check_accounted_for, modules_around, modules_of
from headwise.acceleration.stacks import activation_name, stack_spec
from headwise.backends.cpu import packed, specs
from headwise.models.adapters.calls import BaseModel, Inputs
from headwise.models.adapters.families import Reads
from headwise.models.adapters.rotary import Angles, reads_length
from headwise.models.quantized import is_quantized


class FusedStack(Engine):
    path = "fused"

    def __init__(self, module: Any, materials: Materials) -> None:
        stacks = [stack for stack in materials.structure().stacks if stack.model is module]
        if len(stacks) != 1 or stacks[0].embeddings is None or not all(block.described for block in stacks[0].blocks):
            raise Unsupported("it is not laid out as its family is")
        stack, embeddings, packer = stacks[0], stacks[0].embeddings, materials.packer
        self._module, self._original, self.model = module, materials.original, BaseModel(stack)
        if (obstacle := self.model.obstacle()) is not None:
            raise Unsupported(obstacle)
        groups = [group for block in stack.blocks for group in block.sublayers]
        check_accounted_for(module, [*modules_around(stack), *(part for group in groups for part in modules_of(group))])

        self.skip_padding: bool | None = vars(module).get(SETTINGS, {}).get("skip_padding")
        self.dtype = embeddings.tokens.weight.dtype
        self._stack = packed.Stack(stack_spec(stack, packer, self.dtype))
        self._pooler = None
        if stack.pooler is not None:
            self._pooler = packer.projection(stack.pooler.dense), activation_name(stack.pooler.activation)
        self._tables = {table: _unbound(packer.table(table)) for table in embeddings.tables}
        if embeddings.token_scale is not None:
            scale = embeddings.token_scale.to(self.dtype).item()
            self._tables[embeddings.tokens] = self._tables[embeddings.tokens]._replace(scale=scale)
        self.angles = None if embeddings.rotary is None else Angles(embeddings.rotary, stack.rotations)
        self.keeps_inner_paths = self.model.is_causal or any(map(is_quantized, module.parameters()))
        if self.model.is_causal:
            from headwise.generation import cache  # which needs transformers

            self._forked, self._extending = cache.forked, cache.extending
            self.new_cache = partial(cache.forked, cache.PagedCache(config=module.config))
            self._cache_specs, self._chunker = lru_cache(1)(self._stack.cache_specs), Chunker()

    @staticmethod
    def inner_modules(module: nn.Module) -> Sequence[nn.Module]:
        """A rotary module that reads the length is called as it is."""
        return [each for each in module.modules() if not reads_length(each)][1:]

    def check(self) -> None:
        if self.model.has_foreign_attention():
            raise Unsupported("its attention function is not its library's own")

    def __call__(self, *args: Any, **kwargs: Any) -> object:
        inputs = self.model.read(args, kwargs)
        if isinstance(inputs, str):
            raise Unsupported(inputs)
        if inputs.embeds is not None and inputs.embeds.requires_grad and torch.is_grad_enabled():
            raise Unsupported(GRADIENTS)
        if inputs.embeds is not None and inputs.embeds.dtype != self.dtype:
            raise Unsupported("its inputs_embeds are not of its dtype")
        reads = positions_read(self._module)
        slots, padding_until = self._needed(inputs, None if inputs.wants_states else reads)
        keep, stock = inputs.mask, None
        computed = range(inputs.past, inputs.past + padding_until)
        if keep is not None and not self.skip_padding and self.model.attends_to_padding(keep, computed):
            stock, padding_until = self._unfused_states(inputs), 0
        if inputs.cache is None and inputs.returns_cache:
            inputs = inputs._replace(cache=self.new_cache())

        states, last, _ = self.run(inputs, slots, padding_until)
        pooled = None
        if self._pooler is not None:
            dense, activation = self._pooler
            pooled = dense(last.select(1, 0).float(), activation).to(self.dtype)
        states.append(last)
        if keep is not None and stock is not None:
            for ours, theirs in zip(states, stock, strict=True):
                is_padding = keep[:, -ours.shape[1] :] == 0
                ours[is_padding] = theirs[:, -ours.shape[1] :][is_padding]
        if self.skip_padding and keep is not None and padding_until and not all(keep.select(1, inputs.past).tolist()):
            last = last if reads is None else last.clone()
            for state in states:
                state[keep[:, inputs.past] == 0, 0] = 0
        return self.model.output(inputs, last, pooled, states)

    def _unfused_states(self, inputs: Inputs) -> Sequence[Tensor]:
        """For padding that sees no token, and so attends to the padding.

        A decoder's left padding always does, and must not change the tokens' bits. So only the padding comes from here.
        """
        if not self.model.is_causal:
            raise Unsupported("a padded position saw no token, and so attended to the padding")
        try:
            cache = None if inputs.cache is None else self._forked(inputs.cache)
        except TypeError as refusal:
            raise Unsupported(str(refusal)) from None
        output = self._original(**{**inputs.arguments, "cache": cache, "use_cache": False, "return_dict": True})
        return output.hidden_states or [output.last_hidden_state]

    def _needed(self, inputs: Inputs, reads: Reads | None) -> tuple[range, int]:
        """The slots of the last state that the caller reads, and the slot before which padding is computed."""
        slots = range(1 if reads == "first" else inputs.length)
        if reads is None or isinstance(reads, str):
            skips, padding_until = reads is not None, 1  # poolers read the first slot even where it is padding
        else:
            skips, padding_until = not self.model.reads_padding(inputs, reads), 0
            slots = slots[-reads:] if isinstance(reads, int) else slots
        skips = skips if self.skip_padding is None else self.skip_padding
        return slots, padding_until if skips else inputs.length

    def run(
        self, inputs: Inputs, slots: range, padding_until: int, output_layer: packed.Projection | None = None
    ) -> packed.States:
        """The last state at `slots`, and with an output layer its logits. It adds to the cache, unless it raises."""
        texts, length, keep = inputs.texts, inputs.length, inputs.mask
        if keep is not None and keep.dtype is not torch.int64:
            inputs = inputs._replace(mask=keep.bool())
        try:
            if inputs.cache is None:
                return self._run_chunk(inputs, range(length), slots, padding_until, (), None)
            # Logits come from the last chunk alone, and so their slots can be cropped even under a window.
            whole_end = 0 if output_layer is None else len(slots)
            is_long = length > max(whole_end, self._chunker.slots(texts))
            with self._extending(inputs.cache, self._cache_specs(texts), self.dtype, in_chunks=is_long) as pages:
                if not is_long:
                    return self._run_chunk(inputs, range(length), slots, padding_until, pages, output_layer)
                chunks = self._chunker.chunks(texts, length, keep, whole_end)
                parts = [self._run_chunk(inputs, each, slots, padding_until, pages, output_layer) for each in chunks]
                *states, last = (torch.cat(each, 1) for each in zip(*((*p[0], p[1]) for p in parts), strict=True))
                return packed.States(states, last, parts[-1].logits)
        except REFUSALS as refusal:
            raise Unsupported(str(refusal)) from None

    def _run_chunk(
        self,
        inputs: Inputs,
        chunk: range,
        slots: range,
        padding_until: int,
        pages: tuple[packed.Cache, ...],
        output_layer: packed.Projection | None,
    ) -> packed.States:
        start, stop = chunk.start, chunk.stop
        embeds, lookups, keep, positions = inputs.embeds, inputs.lookups, inputs.mask, inputs.positions
        if len(chunk) < inputs.length:
            embeds, positions = None if embeds is None else embeds[:, start:stop], positions[:, start:stop]
            lookups = [(table, ids[:, start:stop]) for table, ids in lookups]
            keep = None if keep is None else keep[:, : inputs.past + stop]
            slots = range(len(chunk))[max(0, slots.start - start) : max(0, slots.stop - start)]
            padding_until = min(max(0, padding_until - start), len(chunk))
        embeddings = [] if embeds is None else [specs.Embedding(embeds.resolve_neg())]
        for table, ids in lookups:
            values, _, matrix, scale = self._tables[table]
            embeddings.append(specs.Embedding(values, ids.long() if ids.dtype is torch.int32 else ids, matrix, scale))
        angles = [] if self.angles is None else self.angles.at(positions, inputs.positions)
        return self._stack(
            tuple(embeddings),
            keep,
            padding_until=padding_until,
            slots=slots,
            dtype=self.dtype,
            with_block_inputs=inputs.wants_states,
            relative_bias=self.model.relative_bias(inputs.length),
            rotations=tuple([specs.Rotation(*each) for each in angles]),
            cache=pages,
            output_layer=output_layer,
        )


def _unbound(table: Tensor | packed.Matrix) -> specs.Embedding:
    """With no ids yet."""
    return specs.Embedding(None, matrix=table) if isinstance(table, packed.Matrix) else specs.Embedding(table)
