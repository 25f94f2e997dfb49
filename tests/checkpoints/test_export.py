import json

import pytest
import torch
from typer.testing import CliRunner

import headwise as hw
from headwise.checkpoints import export
from headwise.cli import app
from tests.models.helpers import contents, first_layers
from tests.tiny_models import CAUSAL, FAMILIES, SEQ2SEQ, tiny_inputs, tiny_model

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def run(*arguments):
    return CliRunner().invoke(app, ["export", *map(str, arguments)], catch_exceptions=False)


@pytest.mark.slow
@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in CAUSAL])
def test_a_pruned_encoder_runs_in_onnx_runtime_as_the_gated_one_does(family, tmp_path):
    model = tiny_model(family)
    inputs = tiny_inputs(family, batch=4, length=9)
    inputs.pop("decoder_input_ids", None)
    if family in ("albert", "electra", "bert", "roberta"):
        inputs["token_type_ids"] = inputs["input_ids"] % 2
    with hw.gate_heads(model, dict.fromkeys(first_layers(model), 0.0)), torch.no_grad():
        expected = (model.get_encoder() if family in SEQ2SEQ else model)(**inputs)[0]
    hw.save(hw.remove_heads(model, first_layers(model)), tmp_path / "model")
    file = tmp_path / "model.onnx"
    report = json.loads(run(tmp_path / "model", "-o", file, "--json").stdout)

    assert set(report["inputs"]) == set(inputs)
    assert {node.domain for node in onnx.load(file).graph.node} == {""}
    assert b"site-packages" not in file.read_bytes()
    session = onnxruntime.InferenceSession(file)
    result = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})[0]
    torch.testing.assert_close(torch.from_numpy(result), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_an_export_that_disagrees_is_not_written(tmp_path, monkeypatch):
    model, trace = tiny_model("distilbert", n_layers=1), export._trace

    def trace_without_a_head(wrapper, inputs):
        with hw.gate_heads(model, {"0.0": 0.0}):
            return trace(wrapper, inputs)

    monkeypatch.setattr(export, "_trace", trace_without_a_head)
    (tmp_path / "model.onnx").write_text("earlier")
    with pytest.raises(ValueError, match="differs from PyTorch"):
        export.export_onnx(model, tmp_path / "model.onnx")
    assert contents(tmp_path) == {tmp_path / "model.onnx": b"earlier"}


def test_refusals(tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path)
    before = contents(tmp_path)
    for output, message in [("x.onnx", "is a decoder"), ("model.safetensors", "in .onnx"), ("no/x.onnx", "create the")]:
        with pytest.raises((ValueError, OSError), match=message):
            run(tmp_path, "-o", tmp_path / output)
    with pytest.raises(ValueError, match="float32 or float16"):
        export.export_onnx(tiny_model("bert").bfloat16(), tmp_path / "x.onnx")
    assert contents(tmp_path) == before
