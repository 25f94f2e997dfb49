"""What version 0.1.0 pickled opens whole. Never write these fixtures anew: they stand for what users have."""

import gzip
import io
import pickle
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import headwise as hw
from headwise.support.moved import MOVED
from tests.checkpoints.uses import TRANSFORMERS_MODELS, USES, inputs_of, run

PICKLES = Path(__file__).parent / "fixtures" / "pickles"
pytestmark = pytest.mark.usefixtures("without_gradients")


def stored(name, weights_only=False):
    return torch.load(io.BytesIO(gzip.decompress((PICKLES / f"{name}.pt.gz").read_bytes())), weights_only=weights_only)


def assert_holds(found, expected, where=""):
    """Equal within rounding. A dict may have gained keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_holds(found[key], value, f"{where}/{key}")
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected), where
        for place, value in enumerate(expected):
            assert_holds(found[place], value, f"{where}/{place}")
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5, msg=lambda text: f"{where}: {text}")
    else:
        assert found == expected, where


@pytest.fixture(scope="module")
def expected():
    return stored("expected")


@pytest.mark.parametrize("name", USES)
def test_it_gives_what_it_gave_and_pickles_again(name, expected):
    again = pickle.loads(pickle.dumps(stored(name)))
    for thing in (stored(name), again):
        assert_holds(USES[name](thing), expected[name])


@pytest.mark.parametrize("name", TRANSFORMERS_MODELS)
def test_a_model_saves_and_unpatches(name, expected, tmp_path):
    hw.save(model := stored(name), tmp_path)
    assert_holds(USES[name](hw.load(tmp_path)), expected[name])
    assert hw.unpatch(model).config._attn_implementation == ("eager" if name == "patched_bert" else "sdpa")
    assert_holds(run(model), expected[name]["output"])


@pytest.mark.parametrize("name", ["patched_bert", "patched_whisper", "patched_torch"])
def test_unpatching_leaves_nothing_of_ours(name, expected):
    model = hw.unpatch(hw.patch(stored(name)))
    assert b"headwise" not in pickle.dumps(model)
    assert_holds(run(model), expected[name]["output"])


def test_whisper_stays_patched_when_generate_asks_for_eager_attention():
    model = stored("patched_whisper")
    model.config._attn_implementation = "eager"  # as its generate does for token timestamps
    model(**inputs_of(model), output_attentions=True)
    assert model.config._attn_implementation == "headwise"


def test_heads_open_under_torchs_safe_loader(expected):
    """That loader knows a class by its module's name, so Head cannot move."""
    with torch.serialization.safe_globals([hw.Head]):
        assert_holds(USES["scores"](stored("scores", weights_only=True)), expected["scores"])


@pytest.mark.parametrize("old", MOVED)
def test_each_old_name_leads_to_its_new_one(old):
    module, _, name = old.rpartition(".")
    path = Path(hw.__file__).parents[1].joinpath(*module.split("."))
    assert not path.with_suffix(".py").exists() and not (path / "__init__.py").exists(), "the row hides a real module"
    assert pickle.loads(f"c{module}\n{name}\n.".encode()) is pkgutil.resolve_name(":".join(MOVED[old].rsplit(".", 1)))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks, to import torch only once")
def test_each_opens_in_a_process_that_has_not_imported_headwise():
    script = """
import gzip, io, os, pathlib, sys, torch, transformers.modeling_utils
for name in sys.argv[2:]:
    if not os.fork():
        file = io.BytesIO(gzip.decompress(pathlib.Path(sys.argv[1], f"{name}.pt.gz").read_bytes()))
        thing = torch.load(file, weights_only=False)
        from tests.checkpoints.test_pickles import USES, assert_holds, run, stored
        with torch.no_grad():
            if name.startswith(("patched", "pruned", "repaired")):  # before any of our functions registers a backend
                assert_holds(run(thing), stored("expected")[name]["output"])
            assert_holds(USES[name](thing), stored("expected")[name])
        print(name, flush=True)
        os._exit(0)
    os.wait()
"""
    command = [sys.executable, "-c", script, PICKLES, *USES]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.stdout.split() == list(USES), result.stderr[-3000:]
