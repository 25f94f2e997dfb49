"""Attention across processes, on `torch.distributed`: split the heads, or split the sequence."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from headwise.backends.call import TorchFramework, check_call
from headwise.functional import attention
from headwise.masks import shapes
from headwise.masks.kinds import Both, Dense, Either, Mask
from headwise.masks.shapes import Numbers, Offset
from headwise.nn.layer import MultiHeadAttention
from headwise.nn.projections import check_tokens, merge_heads, project, split_heads

__all__ = ["sequence_parallel_attention", "shard_heads"]


def shard_heads(layer: MultiHeadAttention, mesh: DeviceMesh) -> MultiHeadAttention:
    """Give each rank of a one-dimensional `mesh` an equal run of the layer's heads. In place; returns the layer.

    The weights are those of the first rank, and become DTensors. Every rank then makes the same calls, with masks and
    biases for all heads, and gets the whole output. `head_outputs` and `attention_weights` give the rank's own heads.
    """
    _check_shardable(layer, mesh)
    plan = {name: ColwiseParallel() for name in ("q_proj", "k_proj", "v_proj", *["gate_proj"] * layer.gated)}
    parallelize_module(layer, mesh, {**plan, "out_proj": RowwiseParallel()})
    for name, parameter in list(layer.named_parameters(recurse=False)):  # score_weight and alibi: a row for each head
        setattr(layer, name, nn.Parameter(distribute_tensor(parameter, mesh, [Shard(0)]), parameter.requires_grad))
    for norm in (layer.q_norm, layer.k_norm) if layer.qk_norm else ():  # all heads share these
        distribute_module(norm, mesh)
    if isinstance(layer.alibi, tuple):
        layer.alibi = layer.alibi[_own(layer.num_heads, mesh.get_group())]
    kept = getattr(layer, "kept_heads", range(layer.num_heads))  # heads keep their names, as they do in pruning
    layer.kept_heads = tuple(kept[_own(layer.num_heads, mesh.get_group())])  # type: ignore[assignment]
    layer.num_heads //= mesh.size()
    layer.num_kv_heads //= mesh.size()
    base: type = type(layer)
    layer.__class__ = _sharded(base)
    return layer


def sequence_parallel_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None = None,
    *,
    group: dist.ProcessGroup | None = None,
    offset: Offset = None,
    scale: float | None = None,
    softcap: float | None = None,
    score_bias: Numbers | None = None,
    alibi: Numbers | None = None,
    sink_logits: Numbers | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """`attention` over a sequence whose consecutive parts, of any lengths, lie on the ranks of `group` in order.

    q, k, v and the result hold all heads of this rank's tokens. Every other argument describes the whole sequence and
    all heads, and is the same on each rank. The gradients of `score_bias`, `alibi` and `sink_logits` are this rank's
    share: sum them over the ranks, like those of any weight that every rank holds.
    """
    query_counts, key_counts = _token_counts(q, k, v, group)
    ranks, heads, kv_heads = len(query_counts), q.shape[-3], k.shape[-3]
    if heads % ranks or not heads:
        raise ValueError(f"cannot split {heads} heads across {ranks} ranks: use a number of ranks that divides {heads}")
    if kv_heads % ranks:  # ranks whose query heads share a key-value head each get a copy of it
        k, v = (tensor.repeat_interleave(math.lcm(kv_heads, ranks) // kv_heads, -3) for tensor in (k, v))
    options = {
        name: shapes.per_head(TorchFramework(q).floats(value, name), name, heads)[_own(heads, group)]
        for name, value in (("alibi", alibi), ("sink_logits", sink_logits))
        if value is not None
    }
    mask = None if mask is None else _own_mask(mask, heads, q, group)
    score_bias = _own_bias(score_bias, heads, q, group)
    q, k, v = (
        _Exchange.apply(tensor, -3, [tensor.shape[-3] // ranks] * ranks, -2, counts, group)
        for tensor, counts in ((q, query_counts), (k, key_counts), (v, key_counts))
    )
    with _own_dropout(bool(dropout), q.device, group):
        output = attention(
            q,
            k,
            v,
            mask,
            offset=offset,
            scale=scale,
            softcap=softcap,
            score_bias=score_bias,
            dropout=dropout,
            **options,
        )
    return _Exchange.apply(output, -2, query_counts, -3, [heads // ranks] * ranks, group)


def _check_shardable(layer: MultiHeadAttention, mesh: DeviceMesh) -> None:
    if not isinstance(layer, MultiHeadAttention):
        raise TypeError(f"expected a headwise.MultiHeadAttention (see its from_torch); got {type(layer).__name__}")
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"expected a DeviceMesh, from init_device_mesh; got {type(mesh).__name__}")
    if mesh.ndim != 1:
        raise ValueError(f'expected a mesh of one dimension, such as mesh["tp"]; got {mesh.ndim}')
    if mesh.get_coordinate() is None:
        raise ValueError(f"rank {dist.get_rank()} is not in the mesh: call shard_heads only on the mesh's ranks")
    if isinstance(layer, _ShardedHeads):
        raise ValueError("this layer's heads are already sharded")
    if layer.kv_index is not None:
        raise ValueError("cannot shard a layer whose key-value heads serve unequal groups, as pruning can leave them")
    if layer.num_kv_heads % mesh.size() or not layer.num_heads:
        raise ValueError(
            f"cannot split {layer.num_heads} heads with {layer.num_kv_heads} key-value heads across {mesh.size()} "
            f"ranks: use a number of ranks that divides {layer.num_kv_heads}"
        )
    if layer.rotary is not None and any(parameter.requires_grad for parameter in layer.rotary.parameters()):
        raise ValueError("cannot shard a layer whose rotary module is trained: each rank would train its own")


class _ShardedHeads(MultiHeadAttention):
    """Narrows what a call says about all heads to this rank's."""

    is_sharded = True

    @property
    def _mesh(self) -> DeviceMesh:
        return next(weight.device_mesh for weight in self.q_proj.parameters() if isinstance(weight, DTensor))

    def forward(self, query: Tensor, *inputs: Any, **options: Any) -> Tensor:
        if isinstance(query, Tensor) and not query.is_nested and not query.numel():
            return _by_rows(self.out_proj, merge_heads(self.head_outputs(query, *inputs, **options))).clone()
        if not (self.training and self.output_dropout):
            # The copy waits for the all-reduce, and is a plain tensor that can be saved or sent.
            return super().forward(query, *inputs, **options).clone()
        # The ranks hold copies of one output, so they must drop the same elements.
        seed = _new_seed().to(self._mesh.device_type)
        dist.broadcast(seed, group=self._mesh.get_group(), group_src=0)
        with _seeded(int(seed), seed.device):
            return super().forward(query, *inputs, **options)

    def head_outputs(self, query: Tensor, *inputs: Any, **options: Any) -> Tensor:
        with _own_dropout(self.training and self.dropout > 0, self.q_proj.weight.device, self._mesh.get_group()):
            return super().head_outputs(query, *inputs, **self._narrowed(options))

    def attention_weights(self, query: Tensor, *inputs: Any, **options: Any) -> Tensor:
        return super().attention_weights(query, *inputs, **self._narrowed(options))

    def _heads(self, projection: nn.Module, x: Tensor, name: str, width: int, heads: int, head_dim: int) -> Tensor:
        check_tokens(x, name, width)
        return split_heads(project(functools.partial(_by_rows, projection), x, name, projection), heads, head_dim)

    def _normed(self, norm: nn.Module, heads: Tensor) -> Tensor:
        own = {
            name: _summing_gradient(cast(DTensor, whole).to_local(), self._mesh)
            for name, whole in norm.named_parameters()
        }
        dtype = own.get("weight", heads).dtype
        return torch.func.functional_call(norm, own, heads.to(dtype)).to(heads.dtype)

    def _score_options(self, score_bias: Numbers | None, offset: Offset) -> dict[str, Any]:
        options = super()._score_options(score_bias, offset)
        return {name: value.to_local() if isinstance(value, DTensor) else value for name, value in options.items()}

    def _narrowed(self, options: dict[str, Any]) -> dict[str, Any]:
        mesh, bias, like = self._mesh, options.get("score_bias"), self.q_proj.weight
        if isinstance(bias, Tensor) and bias.requires_grad:
            bias = _summing_gradient(bias, mesh)
        heads, group = self.num_heads * mesh.size(), mesh.get_group()
        mask = None if options.get("mask") is None else _own_mask(options["mask"], heads, like, group)
        return {**options, "mask": mask, "score_bias": _own_bias(bias, heads, like, group)}


@functools.cache
def _sharded(base: type) -> type[MultiHeadAttention]:
    return type(f"Sharded{base.__name__}", (_ShardedHeads, base), {})


def _summing_gradient(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    """`tensor`, of which each rank has a copy, with its gradient summed over the ranks."""
    return DTensor.from_local(tensor, mesh, [Replicate()]).to_local(grad_placements=[Partial()])


def _by_rows(projection: nn.Module, x: Tensor) -> Tensor:
    """`projection(x)`, with the leading axes kept from DTensor, which cannot reshape empty ones."""
    return projection(x.flatten(0, -2)).unflatten(0, x.shape[:-1])


def _own(heads: int, group: dist.ProcessGroup | None) -> slice:
    share, rank = heads // dist.get_world_size(group), dist.get_rank(group)
    return slice(rank * share, (rank + 1) * share)


def _own_mask(mask: Mask, heads: int, like: Tensor, group: dist.ProcessGroup | None) -> Mask:
    if isinstance(mask, Both | Either):
        return type(mask)(_own_mask(mask.left, heads, like, group), _own_mask(mask.right, heads, like, group))
    if isinstance(mask, Dense):
        name = f"the argument of {mask.name}"
        return Dense(_own_scores(TorchFramework(like).convert(mask.flags, name), name, heads, group), mask.true_blocks)
    return mask


def _own_bias(bias: Numbers | None, heads: int, like: Tensor, group: dist.ProcessGroup | None) -> Tensor | None:
    if bias is None:
        return None
    return _own_scores(TorchFramework(like).floats(bias, "score_bias"), "score_bias", heads, group)


def _own_scores(tensor: Tensor, name: str, heads: int, group: dist.ProcessGroup | None) -> Tensor:
    if tensor.ndim < 3 or tensor.shape[-3] == 1:
        return tensor
    if tensor.shape[-3] != heads:
        raise ValueError(
            f"expected {name} with all {heads} heads, or 1, on its third-last axis; got {list(tensor.shape)}"
        )
    return tensor[..., _own(heads, group), :, :]


def _token_counts(q: Tensor, k: Tensor, v: Tensor, group: dist.ProcessGroup | None) -> tuple[list[int], list[int]]:
    """Each rank's numbers of queries and keys. A mistake on any rank raises on all, so that none is left waiting."""
    if not dist.is_initialized():
        raise ValueError("there is no process group: call torch.distributed.init_process_group first")
    if isinstance(group, DeviceMesh):
        raise TypeError("group takes a process group, such as mesh.get_group(); got a DeviceMesh")
    if dist.get_rank(group) < 0:
        raise ValueError(f"rank {dist.get_rank()} is not in the group: make this call only on the group's ranks")
    mine: tuple[int, int, str] | Exception
    try:
        check_call(q, k, v, None, None)
        mine = q.shape[-2], k.shape[-2], ", ".join(map(_described, "qkv", (q, k, v)))
    except (TypeError, ValueError) as error:
        mine = error
    reports: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(reports, mine, group)
    for rank, report in enumerate(reports):
        if isinstance(report, Exception):
            raise type(report)(f"on rank {rank}: {report}")
        if report[2] != reports[0][2]:
            raise ValueError(
                "ranks may differ only in their numbers of tokens; "
                f"rank 0 has {reports[0][2]}, and rank {rank} {report[2]}"
            )
    return [report[0] for report in reports], [report[1] for report in reports]


def _described(name: str, tensor: Tensor) -> str:
    if tensor is None:
        raise TypeError(f"{name} must be a torch.Tensor; got None")
    sizes = ", ".join(map(str, [*tensor.shape[:-2], "tokens", tensor.shape[-1]]))
    return f"{name} [{sizes}] in {tensor.dtype}" + " with gradient" * (tensor.requires_grad and torch.is_grad_enabled())


class _Exchange(torch.autograd.Function):
    """All-to-all: cut one axis into a part for each rank, and join the parts that arrive along another."""

    @staticmethod
    def forward(
        ctx: Any,
        tensor: Tensor,
        cut: int,
        sent: Sequence[int],
        join: int,
        arriving: Sequence[int],
        group: dist.ProcessGroup | None,
    ) -> Tensor:
        ctx.inverse = join, arriving, cut, sent, group
        parts = tensor.split(list(sent), cut)
        sent_sizes = [part.numel() for part in parts]
        outgoing = tensor.new_empty(tensor.numel())
        for part, slot in zip(parts, outgoing.split(sent_sizes), strict=True):
            slot.view(part.shape).copy_(part)
        kept = list(parts[dist.get_rank(group)].shape)
        layouts = [[*kept[:join], count, *kept[join:][1:]] for count in arriving]
        sizes = [math.prod(layout) for layout in layouts]
        incoming = tensor.new_empty(sum(sizes))
        dist.all_to_all_single(incoming, outgoing, sizes, sent_sizes, group)
        return torch.cat([part.view(layout) for part, layout in zip(incoming.split(sizes), layouts, strict=True)], join)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _Exchange.apply(upstream, *ctx.inverse), *[None] * 5


def _new_seed() -> Tensor:
    return torch.randint(2**62, (1,), device="cpu")


def _own_dropout(active: bool, device: torch.device, group: dist.ProcessGroup | None) -> AbstractContextManager[None]:
    """Ranks that share a seed would otherwise drop the same weights in different heads."""
    return _seeded(int(_new_seed()) + dist.get_rank(group), device) if active else nullcontext()


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
        yield
