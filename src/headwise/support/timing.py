"""The timer behind every speed figure."""

import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from timeit import timeit

import torch


def best_times(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int = 9,
    *,
    round_seconds: float = 0.06,
    pause: float = 0.02,
    device: torch.device | str = "cpu",
) -> dict[str, float]:
    """Seconds a call for each contender, from its best round.

    Contenders take turns, so that a busy spell slows them all, and each is first called once to warm up. A round
    repeats the call for about `round_seconds`. The `pause` before it lets the last contender's threads stop spinning.
    Work queued on `device` is waited for.
    """
    if rounds < 1:
        raise ValueError(f"timing needs at least 1 round; got {rounds}")
    device = torch.device(device)
    for call in contenders.values():
        call()
    best = dict.fromkeys(contenders, math.inf)
    for _ in range(rounds):
        for name, call in contenders.items():
            time.sleep(pause)
            repeats = max(1, round(round_seconds / max(best[name], 1e-7)))
            best[name] = min(best[name], timeit(call, timer=partial(clock, device), number=repeats) / repeats)
    return best


def clock(device: torch.device) -> float:
    """The time in seconds, once `device` has finished its work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()
