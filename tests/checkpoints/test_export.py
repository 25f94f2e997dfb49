import json

import pytest
import torch
from transformers import AutoTokenizer
from typer.testing import CliRunner

import headwise as hw
from headwise.checkpoints.onnx import export
from headwise.cli import app
from headwise.models.quantized import is_quantized
from tests import pipelines
from tests.compression.helpers import family_batches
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
    if family in ("albert", "electra", "bert", "nomic_bert", "roberta"):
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

    def trace_without_a_head(wrapper, inputs, outputs):
        hw.remove_heads(wrapper.model, ["0.0"])
        return trace(wrapper, inputs, outputs)

    monkeypatch.setattr(export, "_trace", trace_without_a_head)
    (tmp_path / "model.onnx").write_text("earlier")
    with pytest.raises(ValueError, match="differs from PyTorch"):
        export.export_onnx(model, tmp_path / "model.onnx")
    assert contents(tmp_path) == {tmp_path / "model.onnx": b"earlier"}


def served(file, inputs):
    """The outputs by name, and the operators that ONNX Runtime runs once it has optimised the graph."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = f"{file}.optimised", 3
    session = onnxruntime.InferenceSession(file, options)
    results = session.run(None, {each.name: inputs[each.name].numpy() for each in session.get_inputs()})
    outputs = {each.name: torch.from_numpy(value) for each, value in zip(session.get_outputs(), results, strict=True)}
    return outputs, list(onnx.load(options.optimized_model_filepath).graph.node)


@pytest.mark.slow
@pytest.mark.parametrize("pooling", ["cls", "mean", ("max", "weightedmean", "lasttoken")])
def test_an_embedder_gives_its_own_embedding_from_fused_attention(pooling, tmp_path):
    model = hw.remove_heads(pipelines.embedder(tmp_path, pooling), ["0.1", "1.0", "1.2"])
    hw.save(model, tmp_path / "pruned")
    run(tmp_path / "pruned", "-o", tmp_path / "model.onnx")
    outputs, nodes = served(tmp_path / "model.onnx", model.preprocess(pipelines.texts()))

    assert set(outputs) == {"last_hidden_state", "sentence_embedding"}
    expected = model.encode(pipelines.texts(), convert_to_tensor=True)
    torch.testing.assert_close(outputs["sentence_embedding"], expected, atol=1e-4, rtol=1e-4)
    fused = [each for node in nodes if node.op_type == "Attention" for each in node.attribute]
    assert [each.i for each in fused if each.name == "q_num_heads"] == [3, 2]
    assert "Softmax" not in {node.op_type for node in nodes}


@pytest.mark.slow
def test_a_prompt_that_pooling_skips_is_an_input(tmp_path):
    model = pipelines.embedder(tmp_path, "mean", include_prompt=False)
    export.export_onnx(model, tmp_path / "model.onnx")
    inputs = model.preprocess(pipelines.texts(), prompt=pipelines.PROMPTS["query"])
    inputs["prompt_length"] = torch.tensor([int(inputs["prompt_length"])])
    expected = model.encode_query(pipelines.texts(), convert_to_tensor=True)
    torch.testing.assert_close(served(tmp_path / "model.onnx", inputs)[0]["sentence_embedding"], expected)


@pytest.mark.slow
def test_a_reranker_gives_its_scores(tmp_path):
    model = pipelines.reranker(tmp_path)
    export.export_onnx(model, tmp_path / "model.onnx")
    scores = served(tmp_path / "model.onnx", model.preprocess(pipelines.pairs()))[0]["scores"]
    torch.testing.assert_close(scores.flatten(), pipelines.answers(model), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_a_pooler_that_the_checkpoint_lacks_is_no_output(tmp_path):
    model = tiny_model("bert", architecture="BertModel")
    model.pooler = None
    model.save_pretrained(tmp_path / "model")
    report = json.loads(run(tmp_path / "model", "-o", tmp_path / "model.onnx", "--json").stdout)
    assert report["outputs"] == ["last_hidden_state"]


@pytest.mark.slow
@pytest.mark.parametrize(("keep", "precision"), [(0.15, "float32"), (0.6, "int8")])
def test_a_compressed_model_exports_in_either_precision(keep, precision, tmp_path):
    model, inputs = tiny_model("bert"), tiny_inputs("bert", batch=8)
    hw.compress(model, family_batches("bert"), keep=keep, precision=precision, curves=False, progress=False)
    hw.save(model, tmp_path / "model")
    run(tmp_path / "model", "-o", tmp_path / "model.onnx", "--precision", precision)
    outputs, nodes = served(tmp_path / "model.onnx", inputs | {"token_type_ids": 0 * inputs["input_ids"]})

    with torch.no_grad():
        expected = model(**inputs).logits
    assert (outputs["logits"] - expected).norm() < (0.1 if precision == "int8" else 1e-4) * expected.norm()
    assert any(node.op_type.startswith("MatMulInteger") for node in nodes) == (precision == "int8")


@pytest.mark.slow
@pytest.mark.parametrize(("rounded", "precision"), [("int8", "int8"), ("int4", "int8"), ("int8", "float32")])
def test_a_model_that_holds_only_integers_exports(rounded, precision, tmp_path):
    model, inputs = tiny_model("distilbert", n_layers=1), tiny_inputs("distilbert", batch=8)
    hw.accelerate(model, precision=rounded, batches=[inputs], keep_float=False)
    held = list(map(is_quantized, model.parameters()))
    export.export_onnx(model, tmp_path / "model.onnx", precision=precision)
    outputs, nodes = served(tmp_path / "model.onnx", inputs)
    assert any(held) and list(map(is_quantized, model.parameters())) == held

    with torch.no_grad():
        expected = hw.unpatch(model).double()(**inputs).logits
    assert (outputs["logits"] - expected).norm() < (0.06 if precision == "int8" else 1e-4) * expected.norm()
    assert any(node.op_type.startswith("MatMulInteger") for node in nodes) == (precision == "int8")


@pytest.mark.pretrained
def test_int8_keeps_a_real_classifiers_answers_whatever_shares_their_batch(tmp_path):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"  # its outliers lie in a few tokens
    model, tokenizer = hw.load(name), AutoTokenizer.from_pretrained(name)
    export.export_onnx(model, tmp_path / "model.onnx", tokenizer, "int8")
    texts = ["A warm and funny film.", "It drags, and the ending makes no sense at all.", "Fine, if a little long."]
    inputs = dict(tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False))
    together, first = (
        served(tmp_path / "model.onnx", {key: value[:count] for key, value in inputs.items()})[0]["logits"]
        for count in (3, 1)
    )
    with torch.no_grad():
        expected = model(**inputs).logits
    assert (together - expected).norm() < 0.05 * expected.norm()
    torch.testing.assert_close(first, together[:1], atol=1e-4, rtol=0)


@pytest.mark.pretrained
def test_int8_keeps_a_real_embedders_vectors(tmp_path):
    model = hw.load("sentence-transformers/all-MiniLM-L6-v2", library="sentence-transformers")
    export.export_onnx(model, tmp_path / "model.onnx", model.tokenizer, "int8")
    texts = ["How do I reset my password?", "The parcel never arrived.", "Rain is expected in the north on Monday."]
    found = served(tmp_path / "model.onnx", model.preprocess(texts))[0]["sentence_embedding"]
    assert torch.cosine_similarity(found, model.encode(texts, convert_to_tensor=True)).min() > 0.995


@pytest.mark.slow
def test_an_int8_export_that_is_a_fifth_off_is_not_written(tmp_path, monkeypatch):
    model, round_to_int8 = tiny_model("distilbert", n_layers=1), export.trace_as_int8

    def round_badly(twin):
        round_to_int8(twin)
        twin.classifier.register_forward_hook(lambda _, __, logits: 0.8 * logits)

    monkeypatch.setattr(export, "trace_as_int8", round_badly)
    with pytest.raises(ValueError, match="export it in float32"):
        export.export_onnx(model, tmp_path / "model.onnx", precision="int8")
    assert not contents(tmp_path)


def test_refusals(tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path)
    before = contents(tmp_path)
    for output, message in [("x.onnx", "is a decoder"), ("model.safetensors", "in .onnx"), ("no/x.onnx", "create the")]:
        with pytest.raises((ValueError, OSError), match=message):
            run(tmp_path, "-o", tmp_path / output)
    with pytest.raises(ValueError, match="float32 or float16"):
        export.export_onnx(tiny_model("bert").bfloat16(), tmp_path / "x.onnx")
    assert contents(tmp_path) == before


def test_a_router_is_refused_since_a_file_would_hold_one_route(tmp_path):
    first, pooling, dense, _ = pipelines.embedder(tmp_path)
    router = pipelines.modules.Router.for_query_document([dense], [pipelines.modules.Normalize()])
    model = pipelines.library.SentenceTransformer(modules=[first, pooling, router], device="cpu")
    with pytest.raises(ValueError, match="Router"):
        export.export_onnx(model, tmp_path / "model.onnx")
