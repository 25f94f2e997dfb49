"""The accelerated models that commit 39e228e stored open whole. Never write these fixtures anew."""

import gzip
import io
import pickle
import pickletools

import pytest
import torch

import headwise as hw
from tests.acceleration.helpers import natively
from tests.checkpoints.fixtures.make_accelerated import FOLDER, SENTENCES
from tests.checkpoints.uses import run
from tests.pipelines import library

pytestmark = [pytest.mark.usefixtures("without_gradients"), pytest.mark.filterwarnings("ignore:The PyTorch API")]
MODELS = ["float32_bert", "int8_roberta", "float32_llama", "int8_gpt2", "int8_torch"]


def stored(name):
    return torch.load(io.BytesIO(gzip.decompress((FOLDER / f"{name}.pt.gz").read_bytes())), weights_only=False)


def assert_as_stored(found, name):
    """On another processor a float may round to the next integer."""
    error = (found - stored("expected")[name]).abs()
    assert error.max() < (0.05 if name.startswith("int8") else 1e-5)
    assert error.median() < 1e-3


@pytest.mark.parametrize("name", MODELS)
def test_a_pickled_model_runs_as_it_did_and_unpatches(name):
    model = stored(name)
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert_as_stored(natively(run, each), name)
    assert name.partition("_")[0] in {part.precision for part in hw.explain_model(model)}
    if "roberta" not in name:  # which stays pruned
        assert b"headwise" not in pickle.dumps(hw.unpatch(model))


@pytest.mark.parametrize("name", MODELS)
def test_a_new_pickle_names_no_engine(name):
    words = {word for _, word, _ in pickletools.genops(pickle.dumps(hw.accelerate(stored(name)))) if type(word) is str}
    assert {word for word in words if word.startswith("headwise.acceleration")} == {"headwise.acceleration.fast_path"}


def test_an_explanation():
    assert stored("explanation") == stored("expected")["explanation"]
    assert "packed" in repr(stored("explanation"))


def test_an_int8_embedders_folder():
    folder = str(FOLDER / "int8_embedder")
    for model in (hw.load(folder), library.SentenceTransformer(folder, trust_remote_code=True, device="cpu")):
        assert_as_stored(natively(model.encode, SENTENCES, convert_to_tensor=True), "int8_embedder")
        assert "skip_padding=True" in hw.explain_model(model)[0].reason
