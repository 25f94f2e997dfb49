"""`load` with a precision."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import headwise as hw
from headwise.models.mapped import done_reading, unwritten
from headwise.models.quantized import is_quantized
from tests.pipelines import answers, batches, embedder, reranker
from tests.tiny_models import tiny_inputs, tiny_model

pytestmark = pytest.mark.usefixtures("without_gradients")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.mark.parametrize(
    ("family", "precision", "stored", "dtype"),
    [
        ("llama", "int8", torch.bfloat16, None),
        ("llama", "int4", torch.bfloat16, torch.float32),
        ("bert", "int8", torch.float16, "float32"),
        ("gpt2", "int4", torch.float32, None),
        ("t5", "int8", torch.bfloat16, torch.float32),
        ("whisper", "int8", torch.float16, torch.float32),
        ("bert", "float32", torch.bfloat16, torch.float32),
    ],
)
def test_it_gives_what_accelerate_gives(family, precision, stored, dtype, tmp_path):
    tiny_model(family).to(stored).save_pretrained(tmp_path)
    batch, given = tiny_inputs(family), None if precision == "float32" else [tiny_inputs(family, seed=1, length=30)]
    model = hw.load(tmp_path, precision=precision, batches=given, dtype=dtype)
    expected = hw.accelerate(hw.load(tmp_path, dtype=dtype), precision=precision, batches=given, keep_float=False)
    assert torch.equal(model(**batch)[0], expected(**batch)[0])
    assert hw.explain_model(model) == hw.explain_model(expected)
    assert list(map(is_quantized, model.parameters())) == list(map(is_quantized, expected.parameters()))
    assert {weight.dtype for weight in model.parameters()} == {expected.dtype} == {model.config.dtype}
    assert any(map(is_quantized, model.parameters()))


def test_a_narrower_dtype_leaves_the_rotary_frequencies_alone(tmp_path):
    (stock := tiny_model("llama")).save_pretrained(tmp_path)
    model, batch = hw.load(tmp_path, precision="int8", dtype="bfloat16"), tiny_inputs("llama", padded=False)
    assert torch.equal(model.model.rotary_emb.inv_freq, stock.model.rotary_emb.inv_freq)
    logits, expected = model(**batch).logits, stock(**batch).logits
    assert logits.dtype == torch.bfloat16 and (logits - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("make", [embedder, reranker])
def test_a_pipeline_is_rounded_whole(make, tmp_path):
    (stock := make(tmp_path)).save(str(tmp_path / "stock"), create_model_card=False)
    model = hw.load(tmp_path / "stock", precision="int8", batches=batches(stock), library="sentence-transformers")
    assert type(model) is type(stock) and any(map(is_quantized, model.parameters()))
    hw.accelerate(stock, precision="int8", batches=batches(stock))
    torch.testing.assert_close(answers(model), answers(stock), rtol=0, atol=0)
    assert hw.explain_model(model) == hw.explain_model(stock)


def test_a_rounded_folder_takes_only_its_own_precision(tmp_path):
    model, batch = hw.accelerate(tiny_model("bert"), precision="int8"), tiny_inputs("bert")
    hw.save(model, tmp_path)
    assert torch.equal(hw.load(tmp_path, precision="int8")(**batch)[0], model(**batch)[0])
    assert hw.load(tmp_path, precision="int8", dtype="bfloat16").dtype == torch.bfloat16
    for options in ({"precision": "int4"}, {"precision": "float32"}, {"precision": "int8", "batches": [batch]}):
        with pytest.raises(ValueError, match="already rounded to int8"):
            hw.load(tmp_path, **options)


def test_mistakes_are_refused_before_anything_is_read(tmp_path):
    for options, message in [
        ({"precision": "int2"}, "precision must be"),
        ({"batches": []}, "give precision"),
        ({"precision": "float32", "batches": []}, "give precision"),
        ({"precision": "int8", "dtype": "float64"}, "32 or 16 bits"),
    ]:
        with pytest.raises(ValueError, match=message):
            hw.load(tmp_path / "absent", **options)


def mapped_bytes(file):
    found = re.findall(re.escape(str(file)) + r"\n.*?Rss:\s*(\d+)", Path("/proc/self/smaps").read_text(), re.DOTALL)
    return 1024 * sum(map(int, found))


@pytest.mark.slow
@on_linux
@pytest.mark.parametrize("precision", ["int8", pytest.param("int4", marks=pytest.mark.slow)])
def test_the_file_is_never_in_memory_whole(precision, tmp_path, monkeypatch):
    from headwise.acceleration import calibration

    tiny_model("llama", hidden_size=96, intermediate_size=2048, num_hidden_layers=12).save_pretrained(tmp_path)
    file, seen, smoothing = tmp_path / "model.safetensors", [], calibration._Calibration.smoothing
    monkeypatch.setattr(
        calibration._Calibration, "smoothing", lambda *args: seen.append(mapped_bytes(file)) or smoothing(*args)
    )
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.inference_mode():
            model = hw.load(tmp_path, precision=precision, batches=[tiny_inputs("llama")], dtype="bfloat16")
    finally:
        torch.set_num_threads(threads)
    assert model.dtype == torch.bfloat16 and len(seen) > 48 and 0 < max(seen) < 0.6 * file.stat().st_size


@on_linux
def test_a_write_to_a_mapped_weight_is_never_given_back(tmp_path):
    tiny_model("llama", intermediate_size=512).save_pretrained(tmp_path)
    with unwritten(model := hw.load(tmp_path)):
        weight = model.model.layers[0].mlp.up_proj.weight
    expected = copy.deepcopy(weight.mul_(2))
    done_reading(weight)
    hw.accelerate(model, precision="int4", batches=[tiny_inputs("llama")])
    assert torch.equal(weight, expected)


@on_linux
@pytest.mark.pretrained
def test_a_real_model_never_takes_the_memory_of_its_floats():
    code = """
import re, torch, headwise as hw
from transformers import LlamaForCausalLM
def resident(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
torch.set_num_threads(2)
load, start = hw.load, resident("VmRSS")
model = load("HuggingFaceTB/SmolLM2-135M-Instruct", precision="int8", dtype=torch.float32)
with torch.no_grad():
    model(torch.arange(16)[None])
print(resident("VmRSS") - start, resident("VmHWM") - start, model.num_parameters())
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    after, peak, weights = map(int, run.stdout.split())
    assert after < 2 * weights and peak < 3 * weights
