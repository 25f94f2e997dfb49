"""What `score_heads` checks and reports in torch and in MLX. This imports neither."""

import math
from collections.abc import Sequence
from typing import Literal, get_args

from headwise.models.names import Head

Method = Literal["sensitivity", "gradient", "ablation"]


def choose_method(method: Method | None, *, has_loss: bool) -> Method:
    method = method or ("gradient" if has_loss else "sensitivity")
    if method not in get_args(Method):
        raise ValueError(f"method must be one of {', '.join(get_args(Method))}; got {method!r}")
    if has_loss and method == "sensitivity":
        raise ValueError('the "sensitivity" method uses no loss: leave it out, or choose "gradient" or "ablation"')
    return method


def needs_labels() -> ValueError:
    return ValueError(
        'the "gradient" method needs labels that fit the model\'s output, or a loss: give them, or use the '
        'label-free method, "sensitivity"'
    )


def check_losses(losses: object, kind: type, examples: int) -> None:
    """Of what the user's `loss` returned. `kind` is the framework's array."""
    shape = tuple(getattr(losses, "shape", ())) if isinstance(losses, kind) else None
    if shape not in ((), (examples,)):
        got = type(losses).__name__ if shape is None else f"shape {shape}"
        raise ValueError(f"loss must return a tensor of {examples} losses, one an example, or their mean; got {got}")


def mean_scores(heads: Sequence[Head], sums: Sequence[float], examples: float) -> dict[Head, float]:
    if not examples:
        raise ValueError(
            "there are no examples to score: batches is empty, is an iterator that was used up, or every label is -100"
        )
    if not all(map(math.isfinite, sums)):
        raise ValueError("the scores are not finite: look for NaN in the batches or the loss, and try float32")
    return {head: total / examples for head, total in zip(heads, sums, strict=True)}
