"""Which backend takes a call.

A backend is a module with NAME, `refusal(call)` (why it cannot honour the call, or None), `linear_memory(call)` and
`attend(call)`.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import torch

from headwise.backends import cpu, flex, reference, sdpa
from headwise.backends.call import Call
from headwise.backends.cpu import core
from headwise.backends.torch_kernels import surely
from headwise.masks import terms as mask_terms

_BACKENDS = {backend.NAME: backend for backend in (cpu, sdpa, flex, reference)}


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
    return _choice.name is None or _choice.name == cpu.NAME


def route(call: Call) -> tuple[ModuleType, str]:
    """The backend for `call`, and the reason for it."""
    if _choice.name is not None:
        backend = _BACKENDS[_choice.name]
        if (refusal := backend.refusal(call)) is not None:
            raise ValueError(f"the {backend.NAME} backend cannot serve this call: {refusal}")
        return backend, "chosen with use_backend"
    backends, passed = _on_cpu(call) if call.q.is_cpu else _on_accelerator(call)
    for backend in backends:
        if (refusal := backend.refusal(call)) is None:
            break
        passed.append(f"not {backend.NAME}: {refusal}")
    return backend, "; ".join(passed) or "the fastest backend for this device serves the call"


def _on_cpu(call: Call) -> tuple[tuple[ModuleType, ...], list[str]]:
    """The backends to try in turn, and why any was put back."""
    if core.absence is not None and call.q.dtype != torch.float64:
        return (cpu, sdpa, reference), []
    if call.q.dtype in core.matrix_unit_dtypes and _suits_matrix_units(call):
        return (sdpa, cpu, reference), [f"the core does not use this processor's matrix units for {call.q.dtype}"]
    return (cpu, reference), []


def _suits_matrix_units(call: Call) -> bool:
    """Whether the call is long, and PyTorch's kernel takes it as it is and skips the same work."""
    queries, keys = call.q.shape[2], call.k.shape[2]
    if not (surely(queries >= core.MATRIX_UNITS_PAY_FROM) and surely(keys >= core.MATRIX_UNITS_PAY_FROM)):
        return False
    if call.dropout or call.softcap or any(extra is not None for extra in call.extras()):
        return False
    terms = mask_terms.terms_of(call.mask, call.offset, queries, keys, surely)
    diagonal = mask_terms.diagonal_of(terms, call.offset)
    return not terms or (diagonal is not None and surely(diagonal == 0))


def _on_accelerator(call: Call) -> tuple[tuple[ModuleType, ...], list[str]]:
    if not call.q.is_cuda:
        return (sdpa, reference), []
    if sdpa.refusal(call) is None and sdpa.needs_dense_mask(call):
        return (flex, sdpa, reference), ["sdpa needs a Q x K mask here"]
    return (sdpa, flex, reference), []
