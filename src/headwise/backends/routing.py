"""Which backend takes a call."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor

from headwise.backends import cpu, flex, reference, sdpa
from headwise.backends.call import Call
from headwise.backends.cpu import core
from headwise.backends.torch_kernels import surely
from headwise.masks.terms import diagonal_of, terms_of

_MATRIX_UNITS_PAY_FROM = 128  # queries and keys


class Backend(Protocol):
    """What each backend's module holds."""

    NAME: str

    def refusal(self, call: Call) -> str | None:
        """Why it cannot honour the call, or None."""

    def linear_memory(self, call: Call) -> bool: ...

    def attend(self, call: Call) -> Tensor: ...


_BACKENDS: dict[str, Backend] = {cpu.NAME: cpu, sdpa.NAME: sdpa, flex.NAME: flex, reference.NAME: reference}


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None  # as a class attribute, it would break torch.compile's guards once it is set


_choice = _Choice()


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Send this thread's attention to "cpu", "sdpa", "flex" or "reference". A call that it cannot serve raises."""
    if name not in _BACKENDS:
        raise ValueError(f"expected one of the backends {', '.join(_BACKENDS)}; got {name!r}")
    earlier, _choice.name = _choice.name, name
    try:
        yield
    finally:
        _choice.name = earlier


def allows_core() -> bool:
    """Whether `use_backend` leaves this thread free to use the C++ core."""
    return _choice.name is None or _choice.name == cpu.NAME


def route(call: Call) -> tuple[Backend, str]:
    """The backend for `call`, and the reason for it."""
    backends = _candidates(call.q)
    if _choice.name is not None:
        if (refusal := backends[0].refusal(call)) is not None:
            raise ValueError(f"the {_choice.name} backend cannot serve this call: {refusal}")
        return backends[0], "chosen with use_backend"
    reasons = []
    if call.q.is_cuda and sdpa.refusal(call) is None and sdpa.needs_dense_mask(call):
        backends, reasons = (flex, sdpa, reference), ["sdpa needs a Q x K mask here"]
    elif call.q.is_cpu and backends[0] is sdpa:
        if _suits_matrix_units(call):
            reasons = [f"the core does not use this processor's matrix units for {call.q.dtype}"]
        else:
            backends = backends[1:]
    for backend in backends:
        if (refusal := backend.refusal(call)) is None:
            break
        reasons.append(f"not {backend.NAME}: {refusal}")
    return backend, "; ".join(reasons) or "the fastest backend for this device serves the call"


def goes_to_core(q: Tensor) -> bool:
    """Whether q alone shows that `route` would offer an eager call to the core first, and that the core can read it."""
    return _candidates(q)[0] is cpu and cpu.tensor_refusal(q) is None


def _candidates(q: Tensor) -> tuple[Backend, ...]:
    """The backends to try in turn. `route` may put the first one back, unless that is the core."""
    if _choice.name is not None:
        return (_BACKENDS[_choice.name],)
    if not q.is_cpu:
        return (sdpa, flex, reference) if q.is_cuda else (sdpa, reference)
    if core.absence is not None and q.dtype != torch.float64:
        return cpu, sdpa, reference
    if q.dtype in core.matrix_unit_dtypes and surely(q.shape[-2] >= _MATRIX_UNITS_PAY_FROM):
        return sdpa, cpu, reference
    return cpu, reference


def _suits_matrix_units(call: Call) -> bool:
    """Whether there are many keys too, and PyTorch's kernel takes the call as it is and skips the same work."""
    queries, keys = call.q.shape[2], call.k.shape[2]
    if not surely(keys >= _MATRIX_UNITS_PAY_FROM):
        return False
    if call.dropout or call.softcap or any(extra is not None for extra in call.extras()):
        return False
    terms = terms_of(call.mask, call.offset, queries, keys, surely)
    diagonal = diagonal_of(terms, call.offset)
    return not terms or (diagonal is not None and surely(diagonal == 0))
