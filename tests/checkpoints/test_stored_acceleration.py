"""The accelerated models that commits 39e228e and 1c4bb27 stored open whole. Never write these fixtures anew."""

import gzip
import io
import pickle
import pickletools

import pytest
import torch

import headwise as hw
from headwise.acceleration.storage import quantized_weights
from tests.acceleration.helpers import assert_near, natively
from tests.checkpoints.fixtures.make_accelerated import FOLDER, SENTENCES
from tests.checkpoints.fixtures.make_marked import FOLDER as MARKED
from tests.checkpoints.uses import run
from tests.pipelines import library

pytestmark = [pytest.mark.usefixtures("without_gradients"), pytest.mark.filterwarnings("ignore:The PyTorch API")]
MODELS = [FOLDER / name for name in ("float32_bert", "int8_roberta", "float32_llama", "int8_gpt2", "int8_torch")]
MODELS += [MARKED / name for name in ("float32_bert", "int8_llama", "int8_loaded_gpt2", "int8_torch")]
PRUNED = [FOLDER / "int8_roberta", MARKED / "float32_bert", MARKED / "int8_llama"]
every_model = pytest.mark.parametrize("path", MODELS, ids=lambda path: f"{path.parent.name}/{path.name}")


def stored(path):
    return torch.load(io.BytesIO(gzip.decompress(path.with_suffix(".pt.gz").read_bytes())), weights_only=False)


def assert_as_stored(found, path):
    """On another processor a float may round to the next integer."""
    error = (found - stored(path.with_name("expected"))[path.name]).abs()
    assert error.max() < (0.05 if path.name.startswith("int8") else 1e-5)
    assert error.median() < 1e-3


@every_model
def test_a_pickled_model_runs_as_it_did_and_unpatches(path):
    model = stored(path)
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert_as_stored(natively(run, each), path)
    assert path.name.partition("_")[0] in {part.precision for part in hw.explain_model(model)}
    if path not in PRUNED:
        assert b"headwise." not in pickle.dumps(hw.unpatch(model))


@every_model
def test_a_pickled_model_stays_rounded_when_it_loses_a_head(path):
    model = stored(path)
    rounded, head = set(quantized_weights(model)), hw.list_heads(model)[0]
    with hw.gate_heads(model, {head: 0.0}):
        expected = run(model)[:, 0]  # padding may be skipped
    assert set(quantized_weights(hw.remove_heads(model, [head]))) == rounded
    assert_near(run(model)[:, 0], expected, "int8")


@every_model
def test_a_new_pickle_names_no_engine(path):
    words = {word for _, word, _ in pickletools.genops(pickle.dumps(hw.accelerate(stored(path)))) if type(word) is str}
    named = {word for word in words if word.startswith("headwise.acceleration")}
    assert named - {"headwise.acceleration.generate"} == {"headwise.acceleration.fast_path"}


def test_an_explanation():
    assert stored(FOLDER / "explanation") == stored(FOLDER / "expected")["explanation"]
    assert "packed" in repr(stored(FOLDER / "explanation"))


def test_an_int8_embedders_folder():
    folder = str(FOLDER / "int8_embedder")
    for model in (hw.load(folder), library.SentenceTransformer(folder, trust_remote_code=True, device="cpu")):
        assert_as_stored(natively(model.encode, SENTENCES, convert_to_tensor=True), FOLDER / "int8_embedder")
        assert "skip_padding=True" in hw.explain_model(model)[0].reason


def test_a_pickled_int8_pipeline():
    model = stored(path := MARKED / "int8_pipeline")
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert_as_stored(natively(each.encode, SENTENCES, convert_to_tensor=True), path)
        assert hw.explain_model(each)[0][1:3] == ("fused", "int8")
        assert "skips padded" in hw.explain_model(each)[0].reason
