"""What accelerating costs in time and memory, and the size of the checkpoint."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch
import transformers

import headwise as hw
from headwise.checkpoints.loading import load_model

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


def _warm(name):
    """Weights are mapped from their file, and count as memory only once they have been read."""
    model = hw.unpatch(load_model(name).base_model)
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
