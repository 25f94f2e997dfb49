"""What rounded folders of real models cost a process that opens them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.pretrained, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

EXAMPLES = Path(__file__).parents[2] / "examples"
START = """
import re, runpy, sys
def resident(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def printed(code, *arguments):
    run = subprocess.run([sys.executable, "-c", START + code, *arguments], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    return run.stdout.splitlines()


def example(*arguments):
    code = "del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__'); print(resident('VmHWM'))"
    return printed(code, EXAMPLES / "answer_questions.py", *arguments)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    pytest.importorskip("sentence_transformers")
    example("round", folder := tmp_path_factory.mktemp("models"))
    return folder


def test_a_service_of_three_models_answers_in_under_a_gigabyte(models):
    passage, answer, *_, peak = example("ask", models, EXAMPLES / "questions.csv", "Which countries do you deliver to?")
    assert "Europe and to Canada" in passage and re.search("Europe|Canada", answer)
    assert int(peak) < 10**9


@pytest.mark.parametrize("opener", ["hw.load(folder)", "Auto.from_pretrained(folder, trust_remote_code=True)"])
def test_opening_and_saving_never_hold_the_floats(opener, models, tmp_path):
    code = f"""
import torch, headwise as hw
from transformers import AutoModelForCausalLM as Auto, LlamaForCausalLM
folder, _ = sys.argv[1], (hw.load, hw.save)
start = resident("VmRSS")
model = {opener}
with torch.no_grad():
    model(torch.arange(16)[None])
print(resident("VmRSS") - start, resident("VmHWM") - start)
hw.save(model, sys.argv[2])
print(resident("VmHWM") - start)
"""
    size = (models / "writer" / "model-int8.safetensors").stat().st_size
    after, peak, saving = map(int, " ".join(printed(code, models / "writer", tmp_path)).split())
    assert after < 1.25 * size + 60e6 and peak < 1.75 * size + 60e6
    assert saving - after < 2 * size  # its floats are twice that size
