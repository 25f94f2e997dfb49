"""The language models, in each contender's formats. Whatever is converted or rounded is kept in a folder."""

import json
import time
from functools import cached_property
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import headwise as hw
from benchmarks import ctranslate, llama
from benchmarks.memory import in_fresh_process, peak_megabytes
from benchmarks.race import flags
from benchmarks.runtimes import cached

MODELS = {
    "GPT-2": "openai-community/gpt2",
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "SmolLM2-1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}
LARGE = "SmolLM2-1.7B"
ROUNDED = ("int8", "int4")
WINDOW = 512
_CALIBRATION_WINDOWS = 16
_MOST_CHARACTERS_A_TOKEN = 8


def decoder_flags(description, rows, peers, precisions=ROUNDED):
    """The large model and the float precisions run only when they are named."""
    parser = flags(description, MODELS, rows, peers, precisions)
    parser.set_defaults(models=[name for name in MODELS if name != LARGE], precisions=ROUNDED)
    return parser


class Decoder:
    def __init__(self, name, corpus, options):
        self.name, self.source, self.corpus = name, MODELS[name], corpus
        self.folder, self.is_calibrated = options.cache / name, not options.uncalibrated
        self.config = AutoConfig.from_pretrained(self.source)
        self.stored_dtype = str(self.config.dtype or torch.float32).removeprefix("torch.")

    @cached_property
    def tokenizer(self):
        return AutoTokenizer.from_pretrained(self.source)

    def tokens(self, count, *, calibration=False):
        """The first so many of WikiText-2."""
        text = self.corpus.running_text(calibration=calibration)[: count * _MOST_CHARACTERS_A_TOKEN]
        return self.tokenizer(text, truncation=True, max_length=count, return_tensors="pt")["input_ids"]

    def stock(self, dtype):
        return AutoModelForCausalLM.from_pretrained(self.source, dtype=dtype)

    def ours(self, precision):
        if precision in ROUNDED:
            return hw.load(self.rounded(precision))
        return hw.accelerate(self.stock(precision))

    def rounded(self, precision):
        """The folder that `hw.save` wrote."""
        path = self.folder / f"headwise-{precision}{'' if self.is_calibrated else '-uncalibrated'}"

        def write(draft):
            windows = self.tokens(_CALIBRATION_WINDOWS * WINDOW, calibration=True).view(-1, 1, WINDOW).tolist()
            in_fresh_process(_round, self.source, precision, windows if self.is_calibrated else None, draft)

        return cached(path, write)

    def rounding_cost(self, precision):
        """The seconds and the process's peak memory, when that folder was made."""
        return json.loads(_cost_file(self.rounded(precision)).read_text())

    def gguf(self, kind):
        """`kind` is one of llama.cpp's formats, such as Q8_0."""
        original = self.folder / f"{llama.FORMATS[self.stored_dtype]}.gguf"
        if kind == original.stem:
            return cached(original, lambda path: llama.write_gguf(self.stock(self.stored_dtype), path))
        return cached(self.folder / f"{kind}.gguf", lambda path: llama.quantize(self.gguf(original.stem), path))

    def ctranslate2(self, precision):
        return ctranslate.Peer("Generator", self.source, self.folder, precision, load_as_float16=self.name == LARGE)


def checkpoint_bytes(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*.safetensors"))


def _round(source, precision, windows, folder):
    batches = windows and [{"input_ids": torch.tensor(window)} for window in windows]
    start = time.perf_counter()
    model = hw.load(source, precision=precision, batches=batches)
    seconds = time.perf_counter() - start
    hw.save(model, folder)
    _cost_file(folder).write_text(json.dumps({"seconds": seconds, "peak_megabytes": peak_megabytes()}))


def _cost_file(folder):
    return folder.with_name(f"{folder.name}.json")
