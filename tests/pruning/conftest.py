import pytest

from headwise.pruning import costs


@pytest.fixture(autouse=True)
def steady_clock(monkeypatch):
    """No test may depend on the machine's speed: here a pass takes a second for each parameter."""

    def times(contenders, **_):
        for call in contenders.values():
            call()
        return {name: float(costs.parameter_count(call.func)) for name, call in contenders.items()}

    monkeypatch.setattr(costs, "best_times", times)
