"""Exported models in ONNX Runtime, whole and pruned: python -m benchmarks.exported

Which heads and units go does not change the time, so they are chosen by magnitude.
"""

import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers

import headwise as hw
from benchmarks.compress import by_magnitude
from benchmarks.encoders import MODELS
from benchmarks.runtimes import onnx_session
from benchmarks.tables import PAUSE, header, machine, row
from headwise.checkpoints.onnx.export import export_onnx
from headwise.support.timing import best_times

SHAPE = 8, 128
CUTS = {
    "Whole": lambda model: model,
    "Half the heads": lambda model: hw.remove_heads(model, hw.list_heads(model)[::2]),
    "Half the heads and units": partial(by_magnitude, keep=0.5),
}


def exported(name, cut, precision, path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = export_onnx(cut(hw.load(name)), path, tokenizer, precision).inputs
    ids = torch.randint(1000, 20000, SHAPE, generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
    return partial(onnx_session(path).run, None, {key: batch[key].numpy() for key in inputs})


@torch.no_grad()
def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(machine())
    header(f"{SHAPE[0]} x {SHAPE[1]} tokens, ms", "Model", "Precision", *CUTS)
    with tempfile.TemporaryDirectory() as folder:
        for model, name in MODELS.items():
            for precision in ("float32", "int8"):
                calls = {label: exported(name, cut, precision, Path(folder, label)) for label, cut in CUTS.items()}
                times = best_times(calls, 9, pause=PAUSE)
                row(model, precision, *(f"{1e3 * times[label]:.0f}" for label in CUTS))


if __name__ == "__main__":
    main()
