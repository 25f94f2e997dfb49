import pytest
import torch


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    """The mask and options of each call that a patched model makes to `attention`."""
    from headwise.models import backend

    seen, attention = [], backend.attention

    def spy(q, k, v, mask, **options):
        seen.append((mask, options))
        return attention(q, k, v, mask, **options)

    monkeypatch.setattr(backend, "attention", spy)
    return seen
