"""The multi-head attention layer."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from headwise import functional
from headwise.backends import jagged
from headwise.backends.call import TorchFramework
from headwise.backends.dropout import dropped
from headwise.masks import Mask, shapes
from headwise.masks.kinds import Documents, Window, leaves
from headwise.masks.layer_settings import NORM_EPS, LayerSettings, check_inputs_agree, check_slopes
from headwise.masks.shapes import Numbers, Offset, Selection
from headwise.nn import plain_pass, sliding
from headwise.nn.cache import KVCache
from headwise.nn.observers import Pass, is_observed, report
from headwise.nn.projections import check_tokens, in_projections, merge_heads, not_scriptable, project, split_heads
from headwise.nn.rotary import Rotary, counted, turned_width


class MultiHeadAttention(nn.Module, LayerSettings):
    """out_proj of the joined heads, where head i attends with its rows of q_proj, k_proj and v_proj.

    Inputs are [..., length, width]: batch first, with any number of batch axes, or none.

    Args:
        dim: the output width.
        query_dim, key_dim, value_dim: the input widths. Each defaults to the one before it, starting from `dim`.
        head_dim, value_head_dim: the size of a head's queries and keys (dim / num_heads), and of its values (the same).
        num_kv_heads: fewer key-value heads than `num_heads` gives grouped-query attention.
        dropout, output_dropout: the share of the weights, and of the output, dropped in training.
        scoring: "dot", or "additive" for the score score_weight . tanh(q + k).
        scale, softcap: as in `attention`.
        alibi: one slope for each head. They are constants unless given as an nn.Parameter.
        rotary: a `Rotary`, or a module called like one, applied to the queries and keys.
        qk_norm: "rms" or "layer" normalises each head's queries and keys, before `rotary`, with q_norm and k_norm.
        gated: multiplies the heads' outputs by sigmoid(gate_proj(query)), feature by feature.
    """

    alibi: nn.Parameter | tuple[float, ...] | None
    score_weight: nn.Parameter | None

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        query_dim: int | None = None,
        key_dim: int | None = None,
        value_dim: int | None = None,
        head_dim: int | None = None,
        value_head_dim: int | None = None,
        num_kv_heads: int | None = None,
        bias: bool = True,
        dropout: float = 0.0,
        output_dropout: float = 0.0,
        scoring: str = "dot",
        scale: float | None = None,
        softcap: float | None = None,
        alibi: Numbers | None = None,
        rotary: nn.Module | None = None,
        qk_norm: str | None = None,
        gated: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._set_widths(dim, num_heads, query_dim, key_dim, value_dim, head_dim, value_head_dim, num_kv_heads)
        self._set_scoring(scoring, scale, softcap, alibi)
        self._set_dropout(dropout, output_dropout)
        self._set_extras(qk_norm, gated)
        # Each query head's key-value head, set where removing heads has left groups of unequal size.
        self.kv_index: tuple[int, ...] | None = None
        self.alibi = None if alibi is None else _slopes(alibi, self.num_heads)
        if rotary is not None and not isinstance(rotary, nn.Module):
            raise TypeError(f"rotary must be a module such as headwise.Rotary(); got {type(rotary).__name__}")
        if isinstance(rotary, Rotary):
            turned_width(rotary.dim, self.head_dim)
        self.rotary = rotary

        self.q_proj = nn.Linear(self.query_dim, self.num_heads * self.head_dim, bias, device, dtype)
        self.k_proj = nn.Linear(self.key_dim, self.num_kv_heads * self.head_dim, bias, device, dtype)
        self.v_proj = nn.Linear(self.value_dim, self.num_kv_heads * self.value_head_dim, bias, device, dtype)
        self.out_proj = nn.Linear(self.num_heads * self.value_head_dim, self.dim, bias, device, dtype)
        self.score_weight = None
        if scoring == "additive":
            self.score_weight = nn.Parameter(torch.empty(self.num_heads, self.head_dim, device=device, dtype=dtype))
        self._reset_score_weight()
        if qk_norm is not None:
            norm = nn.RMSNorm if qk_norm == "rms" else nn.LayerNorm
            self.q_norm, self.k_norm = (norm(self.head_dim, NORM_EPS, device=device, dtype=dtype) for _ in "qk")
        if gated:
            self.gate_proj = nn.Linear(self.query_dim, self.num_heads * self.value_head_dim, bias, device, dtype)

    @classmethod
    def from_torch(cls, module: nn.MultiheadAttention) -> Self:
        """A layer with a copy of the weights of torch's. It is batch first, whatever `module.batch_first` says."""
        if not isinstance(module, nn.MultiheadAttention):
            raise TypeError(f"expected a torch.nn.MultiheadAttention; got {type(module).__name__}")
        if module.bias_k is not None or module.add_zero_attn:
            raise ValueError("this layer has no add_bias_kv or add_zero_attn: use headwise.compat.MultiheadAttention")
        layer = cls(
            module.embed_dim,
            module.num_heads,
            key_dim=module.kdim,
            value_dim=module.vdim,
            head_dim=module.head_dim,
            dropout=module.dropout,
            device="meta",
        )
        with torch.enable_grad():  # so that the thirds of a packed weight say whether it is frozen
            sources = [*in_projections(module), (module.out_proj.weight, module.out_proj.bias)]
        projections = layer.q_proj, layer.k_proj, layer.v_proj, layer.out_proj
        for projection, (weight, bias) in zip(projections, sources, strict=True):
            for name, tensor in (("weight", weight), ("bias", bias)):
                copied = None if tensor is None else nn.Parameter(tensor.detach().clone(), tensor.requires_grad)
                projection.register_parameter(name, copied)
        return layer.train(module.training)

    def reset_parameters(self) -> None:
        for projection in (self.q_proj, self.k_proj, self.v_proj, self.out_proj):
            projection.reset_parameters()
        self._reset_score_weight()
        if self.qk_norm is not None:
            self.q_norm.reset_parameters()
            self.k_norm.reset_parameters()
        if self.gated:
            self.gate_proj.reset_parameters()

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        *,
        mask: Mask | None = None,
        score_bias: Numbers | None = None,
        offset: Offset = None,
        positions: Numbers | None = None,
        cache: KVCache | None = None,
    ) -> Tensor:
        """The output, [..., Q, dim]. `key` defaults to `query`, and `value` to `key`.

        Args:
            mask, score_bias, offset: as in `attention`. With a cache they cover all keys, the cached ones first.
            positions: for rotary, the positions of this call's queries and keys alike, [Q] or [B, Q]. By default key j
                is at j, and query i at i + offset. Tokens that extend a cache follow its last one.
            cache: holds the keys and values of earlier calls, and takes those of this one.
        """
        is_plain = score_bias is offset is positions is cache is None and type(self) is MultiHeadAttention
        is_plain = is_plain and (key is None or key is query) and (value is None or value is query)
        if is_plain and (output := plain_pass.attend(self, query, mask)) is not None:
            return output
        heads = self.head_outputs(
            query, key, value, mask=mask, score_bias=score_bias, offset=offset, positions=positions, cache=cache
        )
        if not heads.is_nested:
            return self._output(heads)
        (texts,) = jagged.unpack(4, heads=heads)
        return jagged.pack(texts.with_rows(self._output(texts.rows)), query)

    def head_outputs(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        *,
        mask: Mask | None = None,
        score_bias: Numbers | None = None,
        offset: Offset = None,
        positions: Numbers | None = None,
        cache: KVCache | None = None,
    ) -> Tensor:
        """`forward` up to `out_proj`: each head's output, [..., H, Q, Dv]."""
        if cache is not None and not isinstance(cache, KVCache):
            raise TypeError(f"cache must be a headwise.KVCache; got {type(cache).__name__}")
        if jagged.any_jagged(query, key, value):
            jagged.check_options(mask, offset, score_bias=score_bias, positions=positions, cache=cache)
            return self._jagged_heads(query, query if key is None else key, value, mask, offset)
        q = self._queries(query)
        contents = None if cache is None else cache._recall(self, key, value)
        appended = None
        if contents is None:
            key = query if key is None else key
            value = key if value is None else value
            k = self._keys(key)
            v = self._heads(self.v_proj, value, "value", self.value_dim, self.num_kv_heads, self.value_head_dim)
            if key is not query or value is not query:
                check_inputs_agree(query.shape, key.shape, value.shape)
            q, k = self._placed(q, k, offset, positions, cache)
            if cache is not None:
                contents = cache._extended(k, v, query, key, value, positions)
                appended = None if contents.memory else k.shape[-2]
                if cache.window is not None:
                    sliding.check_step(q, k, offset, cache._first + cache._count)
                    (mask, score_bias), offset = sliding.narrowed(cache, q, mask, score_bias), None
        else:
            if offset is None:
                self._check_needs_no_offset(mask, positions)
            q = self._placed_queries(q, contents.keys.held.shape[-2], offset, positions)
        if contents is not None:
            k, v = contents.keys.held, contents.values.held
        if self.kv_index is not None:
            k, v = self._for_query_heads(k), self._for_query_heads(v)

        options = self._score_options(score_bias, offset)
        heads = self._attend(q, k, v, mask=mask, **options)
        if is_observed(self):
            seen = Pass(q, k, mask, options, False)
            report(self, seen if cache is None else cache._placed(seen, appended == q.shape[-2]))
        if self.gated:
            heads = heads * self._gates(query)
        if cache is not None and contents is not None:
            cache._store(self, contents)
        return heads

    def attention_weights(
        self,
        query: Tensor,
        key: Tensor | None = None,
        *,
        mask: Mask | None = None,
        score_bias: Numbers | None = None,
        offset: Offset = None,
        positions: Numbers | None = None,
        heads: Selection = None,
        rows: Selection = None,
    ) -> Tensor:
        """The weights [..., H, Q, K] before dropout, or the `heads` and `rows` asked for, as in `attention_weights`."""
        if jagged.any_jagged(query, key):
            jagged.check_options(mask, offset, score_bias=score_bias, positions=positions)
            queries, keys = jagged.unpack(3, query=query, key=query if key is None else key)
            query, key, mask, offset = jagged.as_padded(queries, keys, mask, offset)
        q = self._queries(query)
        key = query if key is None else key
        k = self._keys(key)
        check_inputs_agree(query.shape, key.shape, key.shape)
        q, k = self._placed(q, k, offset, positions, None)
        k = k if self.kv_index is None else self._for_query_heads(k)
        options = self._score_options(score_bias, offset)
        return functional.attention_weights(q, k, mask, heads=heads, rows=rows, **options)

    def __prepare_scriptable__(self) -> None:
        raise not_scriptable(self)

    def extra_repr(self) -> str:
        usual = {"num_kv_heads": self.num_heads, "dropout": 0, "output_dropout": 0, "scoring": "dot", "gated": False}
        names = ("dim", "num_heads", "head_dim", *usual, "scale", "softcap", "qk_norm")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names if getattr(self, name) != usual.get(name))

    def _heads(self, projection: nn.Module, x: Tensor, name: str, width: int, heads: int, head_dim: int) -> Tensor:
        check_tokens(x, name, width)
        return split_heads(project(projection, x, name, projection), heads, head_dim)

    def _queries(self, query: Tensor) -> Tensor:
        q = self._heads(self.q_proj, query, "query", self.query_dim, self.num_heads, self.head_dim)
        return q if self.qk_norm is None else self._normed(self.q_norm, q)

    def _keys(self, key: Tensor) -> Tensor:
        k = self._heads(self.k_proj, key, "key", self.key_dim, self.num_kv_heads, self.head_dim)
        return k if self.qk_norm is None else self._normed(self.k_norm, k)

    def _normed(self, norm: nn.Module, heads: Tensor) -> Tensor:
        """Under autocast the heads are narrower than the norm's weight, and must stay like the values."""
        weight = getattr(norm, "weight", None)
        return norm(heads if weight is None else heads.to(weight.dtype)).to(heads.dtype)

    def _gates(self, query: Tensor) -> Tensor:
        gates = self._heads(self.gate_proj, query, "query", self.query_dim, self.num_heads, self.value_head_dim)
        return gates.sigmoid()

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        attend = functional.attention if self.scoring == "dot" else functional.additive_attention
        return attend(q, k, v, dropout=self.dropout if self.training else 0.0, **options)

    def _output(self, heads: Tensor) -> Tensor:
        output = self.out_proj(merge_heads(heads))
        return dropped(output, self.output_dropout) if self.training else output

    def _jagged_heads(
        self, query: Tensor, key: Tensor, value: Tensor | None, mask: Mask | None, offset: Offset
    ) -> Tensor:
        """The projections take all the texts' tokens at once."""
        queries, keys, values = jagged.unpack(3, query=query, key=key, value=key if value is None else value)
        q = self._queries(queries.rows)
        k = self._keys(keys.rows)
        v = self._heads(self.v_proj, values.rows, "value", self.value_dim, self.num_kv_heads, self.value_head_dim)
        if self.rotary is not None:
            q = self.rotary(q, queries.positions(jagged.offsets_of(queries, keys, offset)))
            k = self.rotary(k, keys.positions([0] * len(keys.lengths)))
        if self.kv_index is not None:
            k, v = self._for_query_heads(k), self._for_query_heads(v)
        gates = self._gates(queries.rows) if self.gated else 1
        queries, keys, values = queries.with_rows(q), keys.with_rows(k), values.with_rows(v)
        heads = jagged.attend_each(self._attend, queries, keys, values, mask=mask, **self._score_options(None, offset))
        if self.gated:
            heads = heads.with_rows(heads.rows * gates)
        if is_observed(self):
            q, k, mask, offset = jagged.as_padded(queries, keys, mask, offset)
            report(self, Pass(q, k, mask, self._score_options(None, offset), False))
        return jagged.pack(heads, query)

    def _placed(
        self, q: Tensor, k: Tensor, offset: Offset, positions: Numbers | None, cache: KVCache | None
    ) -> tuple[Tensor, Tensor]:
        """This call's queries and keys after any rotary embedding."""
        if self.rotary is None:
            return self._placed_queries(q, 0, offset, positions), k
        queries, keys = q.shape[-2], k.shape[-2]
        if positions is not None and keys != queries:
            raise ValueError(
                f"{keys} keys cannot share the positions of {queries} queries: leave out positions, and place the "
                "queries with offset"
            )
        if positions is not None:
            return self.rotary(q, positions), self.rotary(k, positions)
        start = 0 if cache is None else cache._next_position
        if offset is None:
            of_queries = counted(start + keys - queries, queries, q.device)
        else:  # it counts keys, which `keep` and earlier `positions` set apart from the rotary positions
            of_queries = _query_positions(q, keys, offset) + (
                0 if cache is None else start - cache._first - cache._count
            )
        return self.rotary(q, of_queries), self.rotary(k, counted(start, keys, k.device))

    def _placed_queries(self, q: Tensor, keys: int, offset: Offset, positions: Numbers | None) -> Tensor:
        if self.rotary is None:
            if positions is not None:
                raise ValueError("positions are for rotary embedding, and this layer has none; masks use offset")
            return q
        return self.rotary(q, _query_positions(q, keys, offset) if positions is None else positions)

    def _check_needs_no_offset(self, mask: Mask | None, positions: Numbers | None) -> None:
        """The default puts the last query at the last key, so every step over a fixed cache would be at one place."""
        if self.alibi is not None or _depends_on_position(mask) or (self.rotary is not None and positions is None):
            raise ValueError(
                "a fixed cache does not count steps, and rotary, alibi and masks by position need to know where the "
                "queries stand: pass offset, the number of earlier queries, in every call (0 in the first)"
            )

    def _for_query_heads(self, tensor: Tensor) -> Tensor:
        return tensor.index_select(-3, torch.tensor(self.kv_index, dtype=torch.int64, device=tensor.device))

    def _reset_score_weight(self) -> None:
        if self.score_weight is not None:
            nn.init.uniform_(self.score_weight, -(self.head_dim**-0.5), self.head_dim**-0.5)


def _query_positions(q: Tensor, keys: int, offset: Offset) -> Tensor:
    """[Q], or [B, Q] where each sample has an offset."""
    *leading, heads, queries, head_dim = q.shape
    if offset is None:
        return torch.arange(keys - queries, keys, device=q.device)
    sizes = shapes.Sizes(tuple(leading[:1]), heads, heads, queries, keys, head_dim)
    start = shapes.check_offset(offset, sizes, TorchFramework(q))
    return torch.arange(queries, device=q.device) + (start[:, None] if isinstance(start, Tensor) else start)


def _depends_on_position(mask: Mask | None) -> bool:
    return isinstance(mask, Mask) and any(isinstance(leaf, Window | Documents) for leaf in leaves(mask))


def _slopes(alibi: Numbers, heads: int) -> nn.Parameter | tuple[float, ...]:
    return shapes.per_head(alibi, "alibi", heads) if isinstance(alibi, nn.Parameter) else check_slopes(alibi, heads)
