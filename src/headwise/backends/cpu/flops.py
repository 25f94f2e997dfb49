"""What torch's FlopCounterMode counts for the core's operators: as for SDPA, every pair, whatever the mask."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.flop_counter import FlopCounterMode, register_flop_formula

_formulas: dict[object, Callable[..., int]] = {}


def register(operator: torch._ops.OpOverload, key_products: int, value_products: int) -> None:
    """The operator does this many matrix products of the size of q . k, and this many of weights . v."""

    def count(q: Tensor, k: Tensor, v: Tensor, *others: object, out_val: object = None) -> int:
        pairs = q.shape[0] * q.shape[1] * q.shape[2] * k.shape[2]
        return 2 * pairs * (key_products * q.shape[3] + value_products * v.shape[3])

    _formulas[operator.overloadpacket] = count
    register_flop_formula(operator.overloadpacket, get_raw=True)(count)


def tell_open_counters() -> None:
    """A counter copies the formulas when it is made, which may be before the first call has loaded this module."""
    if torch.compiler.is_compiling():
        return
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(counter := getattr(mode, "counter", None), FlopCounterMode):
            counter.flop_registry = _formulas | counter.flop_registry
