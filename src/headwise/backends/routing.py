"""Which backend takes a call.

A backend is a module with NAME, LINEAR_MEMORY, `refusal(call)` (why it cannot honour the call, or None) and
`attend(call)`.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from headwise.backends import cpu, flex, reference, sdpa
from headwise.backends.call import Call

_BACKENDS = {backend.NAME: backend for backend in (cpu, sdpa, flex, reference)}
_ON_CPU = (cpu, reference)
_ELSEWHERE = (sdpa, flex, reference)


class _Choice(threading.local):
    name: str | None = None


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


def route(call: Call) -> tuple[ModuleType, str]:
    """The backend for `call`, and the reason for it."""
    if _choice.name is not None:
        backend = _BACKENDS[_choice.name]
        if (refusal := backend.refusal(call)) is not None:
            raise ValueError(f"the {backend.NAME} backend cannot serve this call: {refusal}")
        return backend, "chosen with use_backend"
    passed = []
    for backend in _ON_CPU if call.q.is_cpu else _ELSEWHERE:
        if (refusal := backend.refusal(call)) is None:
            break
        passed.append(f"not {backend.NAME}: {refusal}")
    return backend, "; ".join(passed) or "the fastest backend for this device serves the call"
