"""A process that has accelerated or loaded a model can fork, as servers and pools of workers do."""

import json
import os
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
import torch

import headwise as hw
from tests.acceleration.helpers import accelerated, assert_near, encoder

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks a process that has loaded torch")

# The model is large enough for loading, packing and a pass each to use both threads.
SERVICE = """
import json, os, pickle, torch, transformers, headwise as hw

torch.set_num_threads(2)
IDS = torch.arange(160).view(4, 40)

def opened(way):
    if way == "load":
        return hw.load("int8")
    if way == "pickle":
        return pickle.loads(pickle.dumps(hw.load("int8")))
    if way == "auto class":
        return transformers.AutoModel.from_pretrained("int8", trust_remote_code=True)
    return hw.accelerate(transformers.AutoModel.from_pretrained("stock"), precision=way)

model = opened("int8")

@torch.no_grad()
def answer(_=None):
    return model(IDS).pooler_output.tolist()

def app(_, start_response):
    start_response("200 OK", [])
    return [json.dumps([os.getpid(), answer()]).encode()]
"""
POOLS = """
import json, multiprocessing, service
for way in ("float32", "int8", "load", "pickle", "auto class"):
    service.model = service.opened(way)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        print(json.dumps(pool.map_async(service.answer, range(2)).get(100)))
"""


@pytest.fixture
def expected(tmp_path, monkeypatch):
    stock = encoder(hidden_size=256, intermediate_size=512, num_hidden_layers=1, initializer_range=0.02)
    stock.pooler.dense.weight.data /= 4
    stock.save_pretrained(tmp_path / "stock")
    hw.save(model := accelerated(stock, "int8"), tmp_path / "int8")
    Path(tmp_path, "service.py").write_text(SERVICE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    with torch.no_grad():
        return {"float32": stock(ids := torch.arange(160).view(4, 40))[1], "int8": model(ids)[1]}


@pytest.mark.slow
def test_multiprocessing(expected):
    run = subprocess.run([sys.executable, "-c", POOLS], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    first, *others = (torch.tensor(json.loads(line)) for line in run.stdout.splitlines())
    assert (first - expected["float32"]).abs().max() < 1e-3
    assert len(others) == 4
    for answers in others:
        assert_near(answers[1], expected["int8"], "int8")


@pytest.mark.slow
def test_gunicorn_with_preload_and_two_workers(expected):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = ["--preload", "--workers", "2", "--bind", f"fd://{listener.fileno()}", "--no-control-socket"]
        command = [sys.executable, "-m", "gunicorn", *options, "service:app"]
        server = subprocess.Popen(command, pass_fds=[listener.fileno()], start_new_session=True)
        try:
            # A connection that sends nothing holds one worker, so the other must answer.
            answers = {}
            address, opener = listener.getsockname(), urllib.request.build_opener(urllib.request.ProxyHandler({}))
            for _ in range(200):
                with socket.create_connection(address):
                    answers.update([json.load(opener.open(f"http://127.0.0.1:{address[1]}", timeout=200))])
                if len(answers) == 2:
                    break
        finally:
            os.killpg(server.pid, 9)
            server.wait()
    assert len(answers) == 2
    for found in answers.values():
        assert_near(torch.tensor(found), expected["int8"], "int8")
