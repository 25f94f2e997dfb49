"""What a user can ask of pruning. This file imports no torch, so commands check them at once."""

import math
from numbers import Integral, Real

DEFAULT_TOKENS = 16_000
COMPRESS_TOKENS = 24_000  # for a model that makes few predictions from them: a wide sublayer needs more rows


def check_count(name: str, value: object, *, least: int = 1) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least):
        raise ValueError(f"{name} must be a whole number, {least} or more; got {value!r}")


def check_target(
    keep: float | None, max_drop: float | None, speedup: float | None, *, of: str = "the heads", as_flags: bool = False
) -> None:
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
