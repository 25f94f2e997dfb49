"""One checked attention call, in the form that every backend of every framework takes."""

import math
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from headwise.masks import shapes
from headwise.masks.kinds import Mask, check_mask
from headwise.masks.shapes import Array, Framework, Numbers, Offset

A = TypeVar("A")  # the framework's array


class Call(NamedTuple, Generic[A]):
    q: A  # [B, H, Q, D]
    k: A  # [B, G, K, D]
    v: A  # [B, G, K, Dv]; k again where only weights are wanted
    mask: Mask | None  # bound to this call
    offset: int | A  # an array is integers [B or 1]
    scale: float
    softcap: float | None
    score_bias: A | None  # [B or 1, H or 1, Q or 1, K or 1]
    alibi: A | None  # [H], in the type that sums run in, like the next two
    sink_logits: A | None  # [H]
    score_weight: A | None  # [H, D]; its presence makes the scoring additive
    dropout: float
    leading: tuple[int, ...]  # the caller's axes that B stands for

    @property
    def inputs(self) -> tuple[A | None, ...]:
        """Everything that can have a gradient."""
        return self.q, self.k, self.v, *self.extras()

    def extras(self) -> tuple[A | None, ...]:
        return self.score_bias, self.alibi, self.sink_logits, self.score_weight

    def with_inputs(self, inputs: Sequence[Array]) -> "Call[A]":
        q, k, v, score_bias, alibi, sink_logits, score_weight = inputs
        return self._replace(
            q=q, k=k, v=v, score_bias=score_bias, alibi=alibi, sink_logits=sink_logits, score_weight=score_weight
        )

    def unflatten(self, result: Array) -> A:
        return result if len(self.leading) == 1 else result.reshape((*self.leading, *result.shape[1:]))


def bind_call(
    check_arrays: Callable[[A, A, A | None], tuple[Framework, Array, Array, Array]],
    q: Array,
    k: Array,
    v: Array | None,
    mask: Mask | None,
    offset: Offset,
    scale: float | None = None,
    softcap: float | None = None,
    score_bias: Numbers | None = None,
    alibi: Numbers | None = None,
    sink_logits: Numbers | None = None,
    dropout: float = 0.0,
    score_weight: Numbers | None = None,
) -> Call[A]:
    """Check a call. `check_arrays` holds q, k and v to one device and dtype, and gives their framework with them."""
    framework, q, k, values = check_arrays(q, k, v)
    q_shape, k_shape, v_shape = q.shape, k.shape, values.shape
    sizes = shapes.check_sizes(q_shape, k_shape, None if v is None else v_shape)
    if len(sizes.leading) != 1 or not q_shape[0] == k_shape[0] == v_shape[0]:
        q, k, values = (_with_one_batch_axis(array, sizes.leading, framework) for array in (q, k, values))
    bias = None
    if score_bias is not None:
        bias = shapes.per_score(framework.floats(score_bias, "score_bias"), "score_bias", sizes, framework)
        if framework.is_float64(bias) and not framework.is_float64(q):  # narrowed, a finite bias could become a mask
            raise TypeError(f"score_bias must be float32 or narrower when q is {q.dtype}; got {bias.dtype}")
    return Call(
        q,
        k,
        values,
        None if mask is None else check_mask(mask)._bind(sizes, framework),
        shapes.check_offset(offset, sizes, framework),
        shapes.check_scale(scale, sizes.head_dim),
        None if softcap is None else shapes.check_softcap(softcap),
        bias,
        None if alibi is None else _per_head(alibi, "alibi", framework, sizes.heads),
        None if sink_logits is None else _per_head(sink_logits, "sink_logits", framework, sizes.heads),
        None if score_weight is None else _per_head(score_weight, "w", framework, sizes.heads, sizes.head_dim),
        0.0 if type(dropout) is float and dropout == 0.0 else shapes.check_probability(dropout, "dropout"),
        sizes.leading,
    )


def _with_one_batch_axis(array: Array, leading: tuple[int, ...], framework: Framework) -> Array:
    trailing = array.shape[-3:]
    return framework.broadcast_to(array, (*leading, *trailing)).reshape((math.prod(leading), *trailing))


def _per_head(value: Numbers, name: str, framework: Framework, *shape: int) -> Array:
    return framework.for_sums(shapes.per_head(framework.floats(value, name), name, *shape))
