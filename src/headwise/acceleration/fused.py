"""A whole encoder or decoder, from its input to its hidden states, as one native call."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from headwise.acceleration.chunks import chunks_of, freeing_chunks_of
from headwise.acceleration.convolutions import Convolutions
from headwise.acceleration.engine import REFUSALS, SETTINGS, Engine, Materials
from headwise.acceleration.guard import GRADIENTS
from headwise.acceleration.packing import Unsupported
from headwise.acceleration.padding import positions_read
from headwise.acceleration.parts import check_accounted_for, modules_around, modules_of
from headwise.acceleration.sources import Sources
from headwise.acceleration.stacks import activation_name, stack_spec
from headwise.backends.cpu import packed, specs
from headwise.models.adapters.base_models import looked_up_tables, pooling_modules
from headwise.models.adapters.calls import BaseModel, Inputs
from headwise.models.adapters.model_layouts import Reads
from headwise.models.adapters.obstacles import obstacle_to_fusing
from headwise.models.adapters.rotary import Angles, reads_length
from headwise.models.quantized import is_quantized
from headwise.models.short_heads import shortening_of


class FusedStack(Engine):
    path = "fused"

    def __init__(self, module: Any, materials: Materials) -> None:
        stacks = [stack for stack in materials.structure().stacks if stack.model is module and stack.embeddings]
        if len(stacks) != 1 or stacks[0].embeddings is None or not all(block.described for block in stacks[0].blocks):
            raise Unsupported("it is not laid out as its family is")
        stack, embeddings, packer = stacks[0], stacks[0].embeddings, materials.packer
        if (obstacle := obstacle_to_fusing(stack)) is not None:
            raise Unsupported(obstacle)
        groups = [group for block in stack.blocks for group in block.sublayers]
        parts = [part for group in groups for part in modules_of(group)]
        check_accounted_for(module, [*modules_around(stack), *parts, *pooling_modules(module)])

        self._module, self._original, self.model = module, materials.original, BaseModel(stack)
        layout, self.dtype = self.model.layout, embeddings.dtype
        # Images and sound have no padding as a rule, and a family's own pooling may read any slot.
        self.has_padding_to_skip = embeddings.tokens is not None and layout.own_pooling is None
        self.skip_padding = self.has_padding_to_skip and vars(module).get(SETTINGS, {}).get("skip_padding")
        self._stack = packed.Stack(stack_spec(stack, packer, self.dtype))
        self._has_one_dtype = all(group.output.dtype == self.dtype for group in groups)
        self._shows_last_output = not layout.ties_last_state and stack.last_norm is not None
        self._pooler = None
        if stack.pooler is not None:
            self._pooler = packer.projection(stack.pooler.dense), activation_name(stack.pooler.activation)
        self._tables = {table: _unbound(packer.table(table)) for table in embeddings.tables}
        if embeddings.tokens is not None and (scale := embeddings.token_scale) is not None:
            scale = scale.to(self.dtype).item() if isinstance(scale, Tensor) else scale
            self._tables[embeddings.tokens] = self._tables[embeddings.tokens]._replace(scale=scale)
        self._convolutions = Convolutions(embeddings)
        self.angles = None if embeddings.rotary is None else Angles(embeddings.rotary, stack.rotations)
        self._sources = Sources(self._stack, self.dtype) if layout.crosses else None
        self.keeps_inner_paths = not self.model.is_text_encoder or any(map(is_quantized, module.parameters()))
        if self.model.has_cache:
            from headwise.generation import cache  # which needs transformers

            shortenings = filter(None, (shortening_of(site.module) for site in stack.sites))
            self._short_window = min((each.window for each in shortenings), default=None)
            self._forked, self._extending = cache.forked, cache.extending
            self.new_cache = partial(cache.forked, cache.empty_cache(module.config, crosses=layout.crosses))
            self._cache_specs = lru_cache(1)(self._stack.cache_specs)

    @staticmethod
    def inner_modules(module: nn.Module) -> Sequence[nn.Module]:
        """A family's own pooling, and a rotary module that reads the length, are called as they are."""
        pooling = {part for each in pooling_modules(module) for part in each.modules()}
        return [each for each in module.modules() if not reads_length(each) and each not in pooling][1:]

    @staticmethod
    def tables_read_in_place(module: nn.Module) -> Sequence[nn.Module]:
        return looked_up_tables(module)

    def check(self) -> None:
        if self.model.has_foreign_attention():
            raise Unsupported("its attention function is not its library's own")

    def __call__(self, *args: Any, **kwargs: Any) -> object:
        inputs = self.model.read(args, kwargs)
        if isinstance(inputs, str):
            raise Unsupported(inputs)
        if torch.is_grad_enabled():
            given = inputs.embeds, inputs.signal, inputs.source and inputs.source.states
            if any(each.requires_grad for each in given if each is not None):
                raise Unsupported(GRADIENTS)
        if inputs.embeds is not None and inputs.signal is None and inputs.embeds.dtype != self.dtype:
            raise Unsupported("its inputs_embeds are not of its dtype")
        if inputs.wants_states and not self._has_one_dtype:
            raise Unsupported("it was asked for hidden states, and its layers differ in dtype")
        reads = positions_read(self._module)
        slots, padding_until = self._needed(inputs, None if inputs.wants_states else reads)
        keep, stock = inputs.mask, None
        computed = range(inputs.past, inputs.past + padding_until)
        is_exact = not self.skip_padding or self.model.layout.padding_sees_all
        if keep is not None and is_exact and self.model.attends_to_padding(keep, computed):
            stock, padding_until = self._unfused_states(inputs), 0
        if inputs.cache is None and inputs.returns_cache:
            is_kept = reads != "tokens" or inputs.wants_tuple  # an embedder would throw it away
            inputs = inputs._replace(cache=self.new_cache()) if is_kept else inputs._replace(returns_cache=False)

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
        pooled = self.model.own_pooled(inputs, last) if pooled is None else pooled
        return self.model.output(inputs, last, pooled, states[:-1] if self._shows_last_output else states)

    def _unfused_states(self, inputs: Inputs) -> Sequence[Tensor]:
        """For padding that sees no token, and so attends to the padding.

        A decoder's left padding always does, and must not change the tokens' bits. So only the padding comes from here.
        """
        if not self.model.layout.causal:
            raise Unsupported("a padded position saw no token, and so attended to the padding")
        try:
            cache = None if inputs.cache is None else self._forked(inputs.cache)
        except TypeError as refusal:
            raise Unsupported(str(refusal)) from None
        options = {"cache": cache, "use_cache": cache is not None} if self.model.has_cache else {}
        output = self._original(**{**inputs.arguments, **options, "return_dict": True})
        states = output.hidden_states or ()
        return [*(states if self._shows_last_output else states[:-1]), output.last_hidden_state]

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
        self,
        inputs: Inputs,
        slots: range,
        padding_until: int,
        output_layer: packed.Projection | None = None,
        output_scale: float = 1.0,
    ) -> packed.States:
        """The last state at `slots`, and with an output layer its logits. It adds to the cache, unless it raises."""
        if inputs.mask is not None and inputs.mask.dtype is not torch.int64:
            inputs = inputs._replace(mask=inputs.mask.bool())
        fields: dict[str, Any] = {"output_layer": output_layer, "output_scale": output_scale}
        try:
            if inputs.signal is not None:
                inputs = inputs._replace(embeds=self._convolutions(inputs.signal, inputs.length, inputs.embeds))
            if self._sources is None:
                return self._run_chunks(inputs, slots, padding_until, fields)
            with self._sources.reading(inputs) as (fields["source"], fields["source_keep"]):
                return self._run_chunks(inputs, slots, padding_until, fields)
        except REFUSALS as refusal:
            raise Unsupported(str(refusal)) from None

    def _run_chunks(self, inputs: Inputs, slots: range, padding_until: int, fields: dict[str, Any]) -> packed.States:
        texts, length = inputs.texts, inputs.length
        if inputs.cache is None:
            return self._run_chunk(inputs, range(length), slots, padding_until, fields)
        # Logits come from the last chunk alone, and so their slots can be cropped even under a window.
        chunks = list(chunks_of(texts, length, 0 if fields["output_layer"] is None else len(slots)))
        if self._short_window is not None and (len(chunks) > 1 or not inputs.past):
            is_read = slots.start or fields["output_layer"] is not None
            chunks = list(freeing_chunks_of(texts, length, len(slots) if is_read else 0, self._short_window))
        is_long = len(chunks) > 1
        own = inputs.cache if self._sources is None else inputs.cache.self_attention_cache
        with self._extending(own, self._cache_specs(texts), self.dtype, in_chunks=is_long) as fields["cache"]:
            if not is_long:
                return self._run_chunk(inputs, range(length), slots, padding_until, fields)
            parts = [self._run_chunk(inputs, each, slots, padding_until, fields) for each in chunks]
            *states, last = (torch.cat(each, 1) for each in zip(*((*p[0], p[1]) for p in parts), strict=True))
            return packed.States(states, last, parts[-1].logits)

    def _run_chunk(
        self, inputs: Inputs, chunk: range, slots: range, padding_until: int, fields: dict[str, Any]
    ) -> packed.States:
        """`fields` are the core's arguments that every chunk shares."""
        start, stop = chunk.start, chunk.stop
        embeds, lookups, keep, positions = inputs.embeds, inputs.lookups, inputs.mask, inputs.positions
        if len(chunk) < inputs.length:
            embeds, positions = (None if each is None else each[:, start:stop] for each in (embeds, positions))
            lookups = [(table, ids[:, start:stop]) for table, ids in lookups]
            keep = None if keep is None else keep[:, : inputs.past + stop]
            slots = range(len(chunk))[max(0, slots.start - start) : max(0, slots.stop - start)]
            padding_until = min(max(0, padding_until - start), len(chunk))
        embeddings = [] if embeds is None else [specs.Embedding(embeds.resolve_neg())]
        for table, ids in lookups:
            values, _, matrix, scale = self._tables[table]
            embeddings.append(specs.Embedding(values, ids.long() if ids.dtype is torch.int32 else ids, matrix, scale))
        angles, distances = [], self.model.distances
        if self.angles is not None and positions is not None and inputs.positions is not None:
            angles = self.angles.at(positions, inputs.positions)
        return self._stack(
            tuple(embeddings),
            keep,
            padding_until=padding_until,
            slots=slots,
            dtype=self.dtype,
            with_block_inputs=inputs.wants_states,
            with_last_output=inputs.wants_states and self._shows_last_output,
            relative_bias=None if distances is None else distances.bias(inputs.past + stop),
            buckets=None if distances is None else distances.buckets(stop),
            rotations=tuple([specs.Rotation(*each) for each in angles]),
            **fields,
        )


def _unbound(table: Tensor | packed.Matrix) -> specs.Embedding:
    """With no ids yet."""
    return specs.Embedding(None, matrix=table) if isinstance(table, packed.Matrix) else specs.Embedding(table)
