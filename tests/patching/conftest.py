import pytest
import torch


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    """Each call that a patched model sends to a backend."""
    from headwise.models import backend

    seen, route = [], backend.route

    def spy(call):
        seen.append(call)
        return route(call)

    monkeypatch.setattr(backend, "route", spy)
    return seen
