"""torch's Transformer encoder or decoder, or one of their layers, as one native stack."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from headwise.acceleration.engine import REFUSALS, SETTINGS, Engine, Materials
from headwise.acceleration.packing import Unsupported, check_input
from headwise.acceleration.stacks import stack_spec
from headwise.backends.cpu import packed, specs
from headwise.masks.kinds import Dense
from headwise.models.adapters.torch_stacks import Keys, argument_reader, is_padded_at_end, nested_tokens, stack_of
from headwise.nn.torch_masks import CAUSAL, hides_just_the_future, translate_masks


class _Masks(NamedTuple):
    """In the core's terms."""

    keep: Tensor | None = None
    is_causal: bool = False
    bias: Tensor | None = None


class FusedTorchStack(Engine):
    path = "fused"
    keeps_inner_paths = True

    def __init__(self, module: nn.Module, materials: Materials) -> None:
        if isinstance(stack := stack_of(module, materials.structure()), str):
            raise Unsupported(stack)
        groups = [group for block in stack.blocks for group in block.sublayers]
        self._dtype, *others = {linear.dtype for group in groups for linear in (*group.inputs.values(), group.output)}
        if others:
            raise Unsupported("its projections differ in their dtypes")
        self._module, self._read, self._last_norm = module, argument_reader(module), stack.last_norm
        self._batch_first = stack.sites[0].module.batch_first
        self.skip_padding: bool | None = vars(module).get(SETTINGS, {}).get("skip_padding")
        # By whether they cross. A mask for each head fits no stack whose layers differ in their heads.
        counts = [{site.count for site in stack.sites if site.cross == cross} for cross in (False, True)]
        self._heads = [each.pop() if len(each) == 1 else -1 for each in counts]

        # No cache outlives a call, so a narrower one would save nothing. The two stacks share their matrices.
        spec = stack_spec(stack, materials.packer, self._dtype)._replace(cache_type="float32")
        causal = tuple(block._replace(attention=block.attention._replace(causal=True)) for block in spec.blocks)
        self._stacks = packed.Stack(spec), packed.Stack(spec._replace(blocks=causal))

    @staticmethod
    def inner_modules(module: nn.Module) -> Sequence[nn.Module]:
        return list(module.modules())[1:]

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        try:
            return self._run(*self._read(*args, **kwargs))
        except REFUSALS as refusal:
            raise Unsupported(str(refusal)) from None

    def _run(self, own: Keys, source: Keys | None) -> Tensor:
        x = self._texts_first(check_input(own.states, self._dtype))
        keep, is_causal, bias = self._masks(own, x, x, self._heads[0])
        if (tokens := nested_tokens(self._module, own)) is not None:
            keep, bias = tokens, None
        stack, out = self._stacks[is_causal], own.states.new_empty(own.states.shape)
        cross = {} if source is None else self._cross_attention(stack, source, x, out.ndim)
        padding_until = 0 if self.skip_padding or tokens is not None else x.shape[1]
        stack(
            (specs.Embedding(x),),
            keep,
            padding_until=padding_until,
            out=self._texts_first(out),
            score_bias=bias,
            **cross,
        )
        if tokens is not None and not self.skip_padding and self._last_norm and self._last_norm.bias is not None:
            torch.where(tokens[..., None], out, self._last_norm.bias.to(out.dtype), out=out)  # its norm of zeros
        return out

    def _cross_attention(self, stack: packed.Stack, source: Keys, x: Tensor, rank: int) -> dict[str, Any]:
        memory = self._texts_first(check_input(source.states, self._dtype))
        if source.states.ndim != rank:
            raise Unsupported("only one of its inputs was batched")
        keep, is_causal, bias = self._masks(source, x, memory, self._heads[1])
        if is_causal:
            future = x.new_full((1, 1, x.shape[1], memory.shape[1]), -math.inf, dtype=torch.float32).triu_(1)
            bias = future if bias is None else future + bias
        if keep is not None and bias is not None and not is_padded_at_end(keep):  # the core takes no holes with a bias
            bias, keep = bias.masked_fill(~keep[:, None, None], -math.inf), None
        return {"source": stack.project_source(memory, keep), "source_keep": keep, "source_bias": bias}

    def _texts_first(self, states: Tensor) -> Tensor:
        if states.ndim not in (2, 3) or not states.numel():
            raise Unsupported("an input was empty, or had too few or too many axes")
        return states[None] if states.ndim == 2 else states if self._batch_first else states.transpose(0, 1)

    def _masks(self, keys: Keys, x: Tensor, states: Tensor, heads: int) -> _Masks:
        _, attn_mask, padding, hint = keys
        if hint is not None and type(hint) is not bool:
            raise Unsupported("is_causal was not a bool")
        if attn_mask is None and padding is None:
            return _Masks(is_causal=bool(hint))
        for given in (attn_mask, padding):
            if given is not None:
                check_input(given, torch.bool, torch.float32, self._dtype)
        scores = len(x), heads, x.shape[1], states.shape[1]
        keep, mask, bias = translate_masks(scores, x.device, keys.states.ndim == 3, padding, attn_mask, bool(hint))
        if isinstance(mask, Dense) and hides_just_the_future(mask.flags):
            mask = CAUSAL
        elif isinstance(mask, Dense):
            hidden = x.new_zeros(mask.flags.shape, dtype=torch.float32).masked_fill_(mask.flags, -math.inf)
            bias = hidden if bias is None else hidden + bias
        if bias is not None:
            bias = (bias if bias.ndim == 4 else bias[None, None]).float().contiguous()
        return _Masks(keep, mask is CAUSAL, bias)
