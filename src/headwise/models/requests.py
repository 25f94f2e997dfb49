"""The checks on what is asked of heads, in torch and in MLX. This imports neither."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, Literal, TypeVar, get_args

from headwise.models.names import Head, HeadLike, choose_heads

Value = TypeVar("Value")
What = Literal["weights", "scores", "outputs"]


def check_what(what: str) -> None:
    if what not in get_args(What):
        raise ValueError(f"what must be one of {', '.join(get_args(What))}; got {what!r}")


def by_head(present: Sequence[Head], given: Mapping[HeadLike, Value]) -> dict[Head, Value]:
    return {head: value for name, value in given.items() for head in choose_heads(present, [name])}


def gates_by_head(present: Sequence[Head], gates: Mapping[HeadLike, Any], array: type[Any]) -> dict[Head, Any]:
    """`array` is the framework's type."""
    if not isinstance(gates, Mapping):
        raise TypeError(f'gates must map heads to numbers, as in {{"5.3": 0.0}}, got {type(gates).__name__}')
    chosen = by_head(present, gates)
    for head, gate in chosen.items():
        if isinstance(gate, Real):
            if not math.isfinite(gate):
                raise ValueError(f"the gate of head {head} must be finite, got {gate}")
        elif not (isinstance(gate, array) and (math.prod(gate.shape) == 1 or gate.ndim <= 2)):
            raise TypeError(f"the gate of head {head} must be one number, or a tensor [B] or [B, Q]; got {told(gate)}")
    return chosen


def misfit_gate(head: Head, gate: object, samples: int, queries: int) -> ValueError:
    return ValueError(
        f"the gate of head {head} must be one number, [{samples}] or [{samples}, {queries}], as the pass has "
        f"{samples} samples of {queries} positions; got {told(gate)}"
    )


def told(value: Any) -> str:
    return f"shape {list(value.shape)}" if hasattr(value, "shape") else f"{value!r:.60}"
