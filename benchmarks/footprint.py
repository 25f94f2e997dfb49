"""What accelerating costs in time and memory, and the size of the checkpoint."""

import random
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch
import transformers

import headwise as hw

BASE_SIZE = "google-bert/bert-base-uncased"


@torch.no_grad()
def measure(names, precisions):
    """Every model lives to the end, so that none is packed into memory that another has freed."""
    transformers.logging.disable_progress_bar()
    models = [(name, precision, _warm(name)) for name in names for precision in precisions]
    rows = [_accelerate(*entry) for entry in models]
    for figures, (*_, model) in zip(rows, models, strict=True):
        with TemporaryDirectory() as folder:
            hw.save(model, Path(folder, "model"))
            stored = sum(file.stat().st_size for file in Path(folder).rglob("*.safetensors"))
        figures["Checkpoint, MB"] = round(stored / 1e6)
        figures["Of float32"] = stored / (4 * model.num_parameters())
    return rows


@torch.no_grad()
def over_time(name):
    """Memory added to an int8 model's, through many calls of changing shapes and after one very large call."""
    model, process, draw = hw.accelerate(_warm(name), precision="int8"), psutil.Process(), random.Random(0).randint
    _one_pass(model)
    before, figures = process.memory_info().rss, {"Model": name.partition("/")[2]}
    stages = {"1,000 calls": 1000, "10,000": 9000, "One of 64 x 512": 0, "1,000 more": 1000}
    for stage, calls in stages.items():
        for shape in [(draw(1, 2), draw(1, 24)) for _ in range(calls)] or [(64, 512)]:
            model(input_ids=torch.full(shape, 1000))
        figures[stage] = round((process.memory_info().rss - before) / 1e6)
    return figures


def _warm(name):
    """Weights are mapped from their file, and count as memory only once they have been read."""
    model = transformers.AutoModel.from_pretrained(name)
    for weight in model.parameters():
        weight.sum()
    _one_pass(model)
    return model


def _one_pass(model):
    model(input_ids=torch.arange(1000, 1016)[None])


def _accelerate(name, precision, model):
    process = psutil.Process()
    before, start = process.memory_info().rss, time.perf_counter()
    _one_pass(hw.accelerate(model, precision=precision))  # so that work left to the first call counts
    seconds, added = time.perf_counter() - start, process.memory_info().rss - before
    projections = sum(part.weight.numel() for part in model.modules() if isinstance(part, torch.nn.Linear))
    return {
        "Model": name.partition("/")[2],
        "Precision": precision,
        "Seconds": seconds,
        "Added memory, MB": round(added / 1e6),
        "One copy of the projections, MB": round(projections * getattr(torch, precision).itemsize / 1e6),
    }
