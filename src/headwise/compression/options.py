"""What a user can ask of `prune` and `compress`. This file imports no torch, so commands check them at once."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING

from headwise.running.metrics import Metric, check_metric

if TYPE_CHECKING:
    import torch

    from headwise.running.inputs import AnyBatch
    from headwise.running.predictions import Output

DEFAULT_TOKENS = 16_000
COMPRESS_TOKENS = 24_000  # a feed-forward layer is wide, so a classifier or embedder needs more rows to fit it
CACHE_WINDOW = 256  # the last tokens that a short head holds
EVAL_TEXTS, EVAL_LENGTH = 8, 2048  # on which `prune_cache` judges


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `compress`, and the settings by which `prune` differs from it."""

    keep: float | None
    max_drop: float | None
    speedup: float | None
    metric: Metric | None
    eval_batches: "Iterable[AnyBatch] | None"
    tokens: int | None
    output: "Output | None"
    group: "torch.distributed.ProcessGroup | None"
    timing_batch: "AnyBatch | None" = None
    curves: bool = True
    progress: bool = True
    precision: str | None = None  # None leaves the model accelerated or not, as it came
    distill: int = 0
    portable: bool = False
    heads_only: bool = False
    repair: bool = True
    saved_dtype: "torch.dtype | None" = None  # the dtype of the checkpoint, if that is narrower than the model's

    def __post_init__(self) -> None:
        check_target(self.keep, self.max_drop, self.speedup, heads_only=self.heads_only)
        check_metric(self.metric)
        _check_count("distill", self.distill, least=0)
        _check_count("tokens", self.tokens)
        if not isinstance(self.portable, bool):
            raise TypeError(f"portable must be True or False; got {self.portable!r}")


def _check_count(name: str, value: object, *, least: int = 1) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least):
        raise ValueError(f"{name} must be a whole number, {least} or more; got {value!r}")


def check_cache_share(share: float, name: str = "keep") -> None:
    if isinstance(share, bool) or not isinstance(share, Real):
        raise TypeError(f"{name} must be a number, got {type(share).__name__}")
    if not 0 <= share <= 1:
        raise ValueError(f"{name} must be a share of the key-value heads, from 0 to 1, such as 0.5; got {share}")


def check_cache_options(keep: float, window: int, eval_texts: int, eval_length: int | None) -> None:
    check_cache_share(keep)
    if window is None or eval_texts is None:
        raise TypeError("window and eval_texts must be whole numbers; got None")
    _check_count("window", window)
    _check_count("eval_texts", eval_texts, least=0)
    _check_count("eval_length", eval_length)


def check_target(
    keep: float | None, max_drop: float | None, speedup: float | None, *, heads_only: bool, as_flags: bool = False
) -> None:
    of = "the heads" if heads_only else "the layers' weights"
    rules = {
        "keep": (keep, lambda value: 0 < value <= 1, f"a share of {of}, above 0 and at most 1, such as 0.5"),
        "max_drop": (max_drop, lambda value: value >= 0, "0 or more, such as 1 for one point of accuracy"),
        "speedup": (speedup, lambda value: value > 1, "a ratio above 1, such as 1.2"),
    }
    named = {"--" + name.replace("_", "-") if as_flags else name: rule for name, rule in rules.items()}
    given = [name for name, (value, _, _) in named.items() if value is not None]
    if len(given) != 1:
        raise ValueError(f"give exactly one of {', '.join(named)}; got {' and '.join(given) or 'none'}")
    value, holds, meaning = named[given[0]]
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{given[0]} must be a number, got {type(value).__name__}")
    if not (math.isfinite(value) and holds(value)):
        raise ValueError(f"{given[0]} must be {meaning}; got {value}")
