import pytest

from headwise.compression import speed
from headwise.compression.job import parameter_count
from headwise.models.adapters.sentence import run_pipeline


@pytest.fixture(autouse=True)
def steady_clock(monkeypatch):
    """No test may depend on the machine's speed: here a pass takes a second for each parameter."""

    def times(contenders, **_):
        for call in contenders.values():
            call()
        models = {name: call.args[0] if call.func is run_pipeline else call.func for name, call in contenders.items()}
        return {name: float(parameter_count(model)) for name, model in models.items()}

    monkeypatch.setattr(speed, "best_times", times)
