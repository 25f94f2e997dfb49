from functools import partial

import pytest
from typer.testing import CliRunner

from headwise.bench import figures, layers
from headwise.cli import app
from headwise.support import timing
from tests.bench.helpers import TEXTS


@pytest.fixture
def bench(monkeypatch):
    for module in (figures, layers):
        monkeypatch.setattr(module, "best_times", partial(timing.best_times, pause=0))

    def run(*arguments):
        result = CliRunner().invoke(app, ["bench", "--rounds", "1", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    return run


@pytest.fixture
def texts(tmp_path):
    (path := tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    return path
