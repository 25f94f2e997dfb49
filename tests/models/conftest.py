from types import SimpleNamespace

import pytest


@pytest.fixture
def calls(monkeypatch):
    """Each call that a patched model makes to `hw.attention`."""
    from headwise.models import backend

    seen, attention = [], backend.attention

    def spy(q, k, v, mask, **options):
        seen.append(SimpleNamespace(mask=mask, **options))
        return attention(q, k, v, mask, **options)

    monkeypatch.setattr(backend, "attention", spy)
    return seen
