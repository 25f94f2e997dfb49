import random
import signal
import sys

import pytest

from headwise.cli import main
from headwise.data.samples import PASSAGES
from tests.compression.conftest import steady_clock
from tests.data.tokenizer import tokenizer_for
from tests.tiny_models import tiny_model

__all__ = ["steady_clock"]


@pytest.fixture
def data(tmp_path):
    """Its 77 rows make five batches, which two processes cannot share evenly."""
    choose, words = random.Random(0), " ".join(PASSAGES[:3]).split()
    rows = [f"{' '.join(choose.sample(words, choose.randint(2, 6)))}\t{row % 2}\n" for row in range(77)]
    (tmp_path / "data.tsv").write_text("text\tlabel\n" + "".join(rows))
    return tmp_path / "data.tsv"


@pytest.fixture
def saved(tmp_path):
    def save(family="bert", architecture=None, **config):
        tiny_model(family, architecture=architecture, **config).save_pretrained(tmp_path / "model")
        tokenizer = tokenizer_for()
        if family != "bert":
            tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names = ["input_ids", "attention_mask"]
        tokenizer.save_pretrained(tmp_path / "model")
        return tmp_path / "model"

    return save


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        handler = signal.getsignal(signal.SIGTERM)
        monkeypatch.setattr(sys, "argv", ["headwise", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as end:
            main()
        signal.signal(signal.SIGTERM, handler)
        return end.value.code or 0, *capsys.readouterr()

    return run
