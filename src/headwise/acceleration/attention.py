"""Our attention layer, or the drop-in for torch's, as one native call."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from headwise.acceleration.engine import REFUSALS, Engine, Materials
from headwise.acceleration.matrices import DTYPES
from headwise.acceleration.packing import Unsupported, check_input
from headwise.acceleration.stacks import norm_spec
from headwise.backends.call import TorchFramework
from headwise.backends.cpu import core, program, specs
from headwise.masks import Mask, shapes
from headwise.masks.kinds import Padding, Window, check_mask
from headwise.masks.shapes import Numbers, Offset
from headwise.models.structure import Norm
from headwise.nn import contents, sliding
from headwise.nn.cache import KVCache
from headwise.nn.rotary import Rotary, angle_tables, check_positions, counted, turned_width
from headwise.nn.torch_masks import translate_masks

_PAGE = 256  # positions whose angles are made together, and then serve every layer
_MOST_CACHED = 4096  # positions

Arrays = tuple[Any, ...]  # a call's output, query, key and value
Program = tuple[tuple[int, ...], tuple[Tensor, ...]]

_layer_call = partial(tuple.__new__, specs.LayerCall)  # a tiny layer would notice the usual constructor


class _FusedAttention(Engine):
    path = "fused"
    keeps_inner_paths = True

    def __init__(self, module: Any, materials: Materials) -> None:
        site, packer = next(site for site in materials.structure().sites if site.module is module), materials.packer
        inputs, linears = site.inputs, (*site.inputs.values(), site.output)
        if not site.heads:
            raise Unsupported("it has no heads left")
        projections = {role: packer.projection(linear) for role, linear in inputs.items()}
        output, joined = packer.projection(site.output), [inputs[role] for role in "qkv"]
        if len({linear.dtype for linear in linears}) > 1:
            raise Unsupported("its projections differ in their dtypes")
        self._module, self._dtype, self._width = module, site.output.dtype, output.out_features
        self._heads, self._kv_heads = site.count, site.kv_heads
        self._head_size, self._value_size = module.head_dim, site.head_size
        is_joined = len({packer.matrix(linear).in_features for linear in joined}) == 1
        spec = specs.LayerSpec(
            query=projections["q"],
            key=projections["k"],
            value=projections["v"],
            output=output,
            qkv=packer.projection(*joined) if is_joined else None,
            gate=projections.get("gate"),
            head_size=self._head_size,
            value_size=self._value_size,
            kv_index=tuple(site.kv_index),
            scale=site.scale,
            query_norm=self._norm(site.query_norm),
            key_norm=self._norm(site.key_norm),
        )
        try:
            self._run = core.native.Layer(self._completed(spec)).run
        except TypeError as refusal:  # of a setting that was changed to something else than a number
            raise Unsupported(str(refusal)) from None

    @staticmethod
    def inner_modules(module: nn.Module) -> Sequence[nn.Module]:
        return list(module.modules())[1:]

    def _completed(self, spec: specs.LayerSpec) -> specs.LayerSpec:
        raise NotImplementedError

    def _norm(self, norm: Norm | None) -> specs.NormSpec | None:
        if norm is not None and getattr(norm.module, "normalized_shape", None) != (self._head_size,):
            raise Unsupported(f"its {type(norm.module).__name__} is not a norm of one head that the core has")
        return norm_spec(norm)

    def _output_for(self, query: Tensor, shape: Sequence[int]) -> Tensor:
        if shape[-1] == self._width and query.is_contiguous():
            return torch.empty_like(query)  # the same, in half the time
        return query.new_empty((*shape[:-1], self._width))


class FusedLayer(_FusedAttention):
    def _completed(self, spec: specs.LayerSpec) -> specs.LayerSpec:
        layer, rotary = self._module, self._module.rotary
        if rotary is not None and type(rotary) is not Rotary:
            raise Unsupported(f"its rotary is a {type(rotary).__name__}")
        self._turned = 0 if rotary is None else turned_width(rotary.dim, self._head_size)
        self._base = 0.0 if rotary is None else shapes.check_number(rotary.base, "base")
        if layer.scoring != "dot":
            spec = spec._replace(scale=1.0, score_weight=_per_head(layer.score_weight))
        else:
            softcap = 0.0 if layer.softcap is None else shapes.check_softcap(layer.softcap)
            alibi = None if layer.alibi is None else _per_head(layer.alibi)
            spec = spec._replace(scale=shapes.check_number(spec.scale, "scale"), softcap=softcap, alibi=alibi)
        return spec._replace(interleaved=bool(rotary and rotary.interleaved))

    def __call__(
        self,
        query: Any = None,
        key: Any = None,
        value: Any = None,
        *others: object,
        mask: Mask | None = None,
        score_bias: Numbers | None = None,
        offset: Offset = None,
        positions: Any = None,
        cache: KVCache | None = None,
        **unknown: object,
    ) -> Tensor:
        if others or unknown or not (cache is None or type(cache) is KVCache):
            raise Unsupported("it was given an argument that it does not know")
        shape = check_input(query, self._dtype).shape
        try:
            if positions is not None:
                positions = check_positions(positions, query.unsqueeze(-3))
            held = None if cache is None else cache._recall(self._module, key, value)
            is_fixed = held is not None
            if held is not None:
                keys, key, value = self._count(held, query), query, query
                if offset is None:
                    self._module._check_needs_no_offset(mask, positions)
            else:
                key = query if key is None or key is query else self._beside(query, key)
                value = key if value is None or value is key else self._beside(query, value)
                keys = (shape if key is query else key.shape)[-2]
                if cache is not None:
                    keys += 0 if cache._contents is None else self._count(cache._contents, query)
                    held = self._with_room(cache, query, key, value, positions)
                    if cache.window is not None:
                        sliding.check_step(query, key, offset, cache.length)
                        (mask, score_bias), offset = sliding.narrowed(cache, query, mask, score_bias), None

            offsets = bias = of_queries = of_keys = None
            start = keys - shape[-2] if offset is None else offset
            if type(start) is not int or score_bias is not None or not (mask is None or type(mask) is Window):
                mask, bias, start = self._bound(query, keys, mask, score_bias, start)
            if self._turned or positions is not None:
                of_queries, of_keys = self._angles(query, None if is_fixed else key, start, positions, cache)
            if type(start) is not int:
                start, offsets = 0, start

            out = self._output_for(query, shape)
            arrays: Arrays = out, query, None if key is query else key, None if value is key else value
            dense = None if held is None else self._dense(held, not is_fixed)
            if len(shape) != 3:
                arrays = tuple(None if x is None else x[None].flatten(0, -3) for x in arrays)
            self._run(_layer_call(arrays + _encoded(mask) + (bias, start, offsets, of_queries, of_keys, dense)))
        except REFUSALS as refusal:
            raise Unsupported(str(refusal)) from None
        if cache is not None and held is not None:
            cache._store(self._module, held)
        return out

    def _beside(self, query: Tensor, other: object) -> Tensor:
        found = check_input(other, self._dtype)
        if found.shape[:-2] != query.shape[:-2]:
            raise Unsupported("its inputs differed in their batch axes")
        return found

    def _count(self, held: contents.Contents, query: Tensor) -> int:
        """Of a cache's keys, if they suit the call."""
        check_input(held.values.held, self._dtype)
        shape = check_input(held.keys.held, self._dtype).shape
        if shape[:-3] != query.shape[:-2]:
            raise Unsupported("its cache had other batch axes")
        return shape[-2]

    def _with_room(
        self, cache: KVCache, query: Tensor, key: Tensor, value: Tensor, positions: Tensor | None
    ) -> contents.Contents:
        """The cache's next contents, whose new keys and values are still to be written."""
        if (old := cache._contents) is not None:
            return contents.lengthened(old, key.shape[-2], contents.given_positions(positions, key))
        heads = (*key.shape[:-2], self._kv_heads, key.shape[-2])
        k, v = (key.new_empty((*heads, size)) for size in (self._head_size, self._value_size))
        return cache._extended(k, v, query, key, value, positions)

    def _dense(self, held: contents.Contents, grows: bool) -> specs.DenseCache:
        keys, values = held.keys.held, held.values.held
        if keys.ndim != 4:
            keys, values = (each[None].flatten(0, -4) for each in (keys, values))  # a buffer's batch axes lie as one
        return specs.DenseCache(keys, values, grows)

    def _bound(
        self, query: Tensor, keys: int, mask: Mask | None, score_bias: Numbers | None, offset: Offset
    ) -> tuple[Mask | None, Tensor | None, int | Tensor]:
        """As `attention` checks and converts them."""
        sizes, framework, bias = self._sizes(query, keys), TorchFramework(query), None
        if score_bias is not None:
            if self._module.scoring != "dot":
                raise Unsupported("additive scores take no bias")
            bias = check_input(framework.floats(score_bias, "score_bias"), *DTYPES)
            bias = shapes.per_score(bias, "score_bias", sizes, framework)
        mask = None if mask is None else check_mask(mask)._bind(sizes, framework)
        start = shapes.check_offset(offset, sizes, framework)
        return mask, bias, start if type(start) is int else check_input(start, torch.int64)

    def _sizes(self, query: Tensor, keys: int) -> shapes.Sizes:
        *leading, queries, _ = query.shape
        return shapes.Sizes(tuple(leading), self._heads, self._kv_heads, queries, keys, self._head_size)

    def _angles(
        self, query: Tensor, key: Tensor | None, offset: int | Tensor, positions: Tensor | None, cache: KVCache | None
    ) -> tuple[specs.Angles, specs.Angles | None]:
        """Of the queries, and of any new keys. `offset` counts the keys that the queries read."""
        queries = query.shape[-2]
        if positions is not None:
            if not self._turned or (key is not None and key.shape[-2] != queries):
                raise Unsupported("it was given positions that do not apply")
            angles = _angles_of_rows(self._turned, self._base, self._for_each_sample(positions, query))
            return angles, None if key is None else angles
        first, held = (0, 0) if cache is None or key is None else (cache._next_position, cache._count)
        if isinstance(first, Tensor):
            first = self._for_each_sample(first, query)
        of_keys = None if key is None else self._angles_from(first, key.shape[-2])
        if of_keys is not None and key is query and type(offset) is int and offset == held:
            return of_keys, of_keys
        return self._angles_from(
            first - held + (offset[:, None] if isinstance(offset, Tensor) else offset), queries
        ), of_keys

    def _angles_from(self, first: int | Tensor, count: int) -> specs.Angles:
        if isinstance(first, Tensor):
            return _angles_of_rows(self._turned, self._base, counted(first, count, first.device))
        start = first // _PAGE * _PAGE
        pages = range(start, -(-(first + count) // _PAGE) * _PAGE)
        tables = (_tables if len(pages) <= _MOST_CACHED else _tables.__wrapped__)(self._turned, self._base, (pages,))
        return specs.Angles(*tables, first - start)

    def _for_each_sample(self, positions: Tensor, query: Tensor) -> Tensor:
        """[B or 1, length], where B stands for all of the batch axes."""
        rows = torch.atleast_2d(check_input(positions, positions.dtype))
        return shapes.per_sample(rows, "positions", self._sizes(query, 0), TorchFramework(query), rows.shape[1])


class FusedDropIn(_FusedAttention):
    def _completed(self, spec: specs.LayerSpec) -> specs.LayerSpec:
        if self._module._extra_keys:
            raise Unsupported("it has add_bias_kv or add_zero_attn")
        self._batch_axis = int(not self._module.batch_first)
        return spec._replace(batch_first=not self._batch_axis)

    def __call__(
        self,
        query: Any = None,
        key: Any = None,
        value: Any = None,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
        *others: object,
        **unknown: object,
    ) -> tuple[Tensor, None]:
        if need_weights or others or unknown:
            raise Unsupported("it was not called with need_weights=False")
        shape = check_input(query, self._dtype).shape
        key = None if key is query and value is query else check_input(key, self._dtype)
        value = None if value is key or key is None else check_input(value, self._dtype)
        try:
            out, axis, is_batched = self._output_for(query, shape), self._batch_axis, len(shape) != 2
            arrays: Arrays = out, query, key, value
            mask = bias = None
            if not is_batched:
                arrays = tuple(None if x is None else x.unsqueeze(axis) for x in arrays)
            if key_padding_mask is not None or attn_mask is not None or is_causal:
                for given in (key_padding_mask, attn_mask):
                    if given is not None:
                        check_input(given, torch.bool, *DTYPES)
                queries, keys = (x.shape for x in (arrays[1], arrays[1 if key is None else 2]))
                scores = queries[axis], self._heads, queries[1 - axis], keys[1 - axis]
                keep, mask, bias = translate_masks(
                    scores, query.device, is_batched, key_padding_mask, attn_mask, is_causal
                )
                if keep is not None:
                    mask = Padding(keep) if mask is None else mask & Padding(keep)
            self._run(_layer_call(arrays + _encoded(mask) + (bias, 0, None, None, None, None)))
        except REFUSALS as refusal:
            raise Unsupported(str(refusal)) from None
        return out, None


def _per_head(values: object) -> Tensor:
    """A write to anything else would pass the guard by."""
    if type(values) is nn.Parameter:
        return values.float()
    if type(values) is not tuple:
        raise Unsupported(f"its alibi or score_weight is a {type(values).__name__}")
    return torch.tensor(values, dtype=torch.float32, device="cpu")


def _encoded(mask: Mask | None) -> Program:
    if mask is None:
        return (), ()
    words: list[int] = []
    operands: list[Tensor] = []
    program.encode(mask, words, operands)
    return tuple(words), tuple([check_input(each, torch.bool, torch.int64) for each in operands])


def _angles_of_rows(width: int, base: float, positions: Tensor) -> specs.Angles:
    if positions.numel() > _PAGE:
        return specs.Angles(*angle_tables(width, base, positions), 0)
    return specs.Angles(*_tables(width, base, tuple(map(tuple, positions.tolist()))), 0)


@lru_cache(maxsize=8)
def _tables(width: int, base: float, positions: tuple[Sequence[float], ...]) -> tuple[Tensor, Tensor]:
    return angle_tables(width, base, torch.tensor(positions, dtype=torch.float64, device="cpu"))
