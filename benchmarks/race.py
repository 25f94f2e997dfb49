"""What the whole-model benchmarks share: their flags, the check and timing of a row, and the figures."""

import argparse
import copy
import json
import math
from collections import defaultdict
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
import transformers

import headwise as hw
from benchmarks.tables import PAUSE, PEAK_ROUNDS, header, machine, row
from headwise.backends.cpu import core
from headwise.support.timing import best_times

PRECISIONS = ("float32", "int8")
# These catch a contender that computes something else. How well int8 does has tables of its own.
_MOST_ERROR = {"float32": 5e-3, "int8": 0.4}
_PACKAGES = {
    "ONNX Runtime": "onnxruntime",
    "OpenVINO": "openvino",
    "llama.cpp": "llama-cpp-python",
    "CTranslate2": "ctranslate2",
}


def flags(description, models, rows, peers, precisions=PRECISIONS):
    """A benchmark with no `rows` reads no data."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if rows:
        parser.add_argument("--data", type=Path, required=True, metavar="FOLDER", help="holds the data sets")
        parser.add_argument("--rows", nargs="+", choices=rows, default=list(rows))
    parser.add_argument("--cache", type=Path, default=Path("build/peers"), help="keeps converted and rounded models")
    for flag, choices in (("--models", models), ("--precisions", precisions)):
        parser.add_argument(flag, nargs="+", choices=choices, default=list(choices))
    runners = ["stock", *peers, "headwise"]
    spelled = {runner.lower().replace(" ", ""): runner for runner in runners}
    parser.add_argument("--only", nargs="+", type=spelled.get, choices=runners, default=runners, metavar="RUNNER",
                        help=f"time only these, of {', '.join(spelled)}")  # fmt: skip
    parser.add_argument("--uncalibrated", action="store_true", help="give headwise no calibration batches")
    parser.add_argument("--rounds", type=int, default=9, help="more give steadier figures on a shared machine")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here as well")
    return parser


def _error(found, expected):
    return float((torch.as_tensor(found) - expected).norm() / expected.norm())


class Race:
    """Prints each row as it is measured, and keeps the figures."""

    def __init__(self, options, peers):
        self.options, self.runners = options, ["stock", *peers, "headwise"]
        packages = ["torch", "transformers", *(_PACKAGES[name] for name in options.only if name in _PACKAGES)]
        self.setting = {"machine": machine(), "versions": {name: version(name) for name in packages}}
        self.tables, self._title = defaultdict(list), None
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        print(f"{machine()}; " + ", ".join(map(" ".join, self.setting["versions"].items())))

    def accelerated(self, model, precision, calibration=None, **options):
        """An accelerated copy. Its weights are its own, as the peers' converters keep views of the original's."""
        batches = calibration if precision == "int8" and not self.options.uncalibrated else None
        return hw.accelerate(copy.deepcopy(model), precision=precision, batches=batches, **options)

    def time(self, model, work, makers, flops, batches=1):
        """`makers[runner](precision)` gives a call, or a list of them of which the fastest counts.

        Stock runs in float32 alone, and each output's error is measured against its output. A call covers so many
        `batches`, and the figures are for one.
        """
        options, calls = self.options, {}
        for runner in filter(makers.__contains__, options.only):
            for precision in ["float32"] if runner == "stock" else options.precisions:
                calls[runner, precision] = _listed(makers[runner](precision))
        expected = torch.as_tensor(_listed(makers["stock"]("float32"))[0]())
        errors = {key: [_error(call(), expected) for call in ways] for key, ways in calls.items() if key[0] != "stock"}
        for (runner, precision), found in errors.items():
            if not all(size < _MOST_ERROR[precision] for size in found):
                raise SystemExit(f"{model}, {work}: {runner} in {precision} is off by {found}")
        contenders = {(key, way): call for key, ways in calls.items() for way, call in enumerate(ways)}
        contenders["peak"] = partial(core.native.multiply_adds, PEAK_ROUNDS)
        best = best_times(contenders, options.rounds, pause=PAUSE)
        times = {key: min(best[key, way] for way in range(len(ways))) / batches for key, ways in calls.items()}
        peak = 2 * contenders["peak"]() / best["peak"]
        for precision in options.precisions:
            ms = {
                runner: 1e3 * time for (runner, used), time in times.items() if used == precision or runner == "stock"
            }
            off = {runner: max(found) for (runner, used), found in errors.items() if used == precision}
            figures = {"model": model, "work": work, "precision": precision, "ms": ms, "error": off}
            self._add_speed(figures, flops / batches, peak)

    def add(self, title, figures, cells=None):
        """One row of the table with this title. `cells` are shown in place of `figures`."""
        cells = cells or figures
        if title != self._title:
            header(title, *cells)
            self._title = title
        row(*cells.values())
        self.tables[title].append(figures)
        if self.options.json:
            self.options.json.write_text(json.dumps({**self.setting, **self.tables}, indent=1) + "\n")

    def _add_speed(self, figures, flops, peak):
        ms = figures["ms"]
        ours = ms.get("headwise", math.nan)
        fastest = min((time for runner, time in ms.items() if runner != "headwise"), default=math.nan)
        rate = 1e3 * flops / ours
        derived = {
            "Over stock": (ms.get("stock", math.nan) / ours, ".2f"),
            "Over the fastest peer": (fastest / ours, ".2f"),
            "GFLOP/s": (rate / 1e9, ".0f"),
            "Of peak": (rate / peak, ".0%"),
        }
        cells = {name.capitalize(): figures[name] for name in ("model", "work", "precision")}
        cells |= {runner: milliseconds(ms[runner]) if runner in ms else "" for runner in self.runners}
        cells |= {name: "" if math.isnan(value) else format(value, style) for name, (value, style) in derived.items()}
        self.add("Speed, ms", {**figures, "flops": flops, "peak_flops_a_second": peak}, cells)


def forward_flops(model, lengths, causal=False):
    """Of the blocks' matrices and attention, on texts of these lengths. Padding counts for nothing."""
    config, blocks = model.config, next(part for part in model.modules() if isinstance(part, torch.nn.ModuleList))
    weights = sum(weight.numel() for weight in blocks.parameters() if weight.ndim == 2)
    pairs = sum(length * (length + 1) // 2 if causal else length**2 for length in lengths)
    return 2 * weights * sum(lengths) + 4 * config.num_hidden_layers * config.hidden_size * pairs


def _listed(calls):
    return calls if isinstance(calls, list) else [calls]


def milliseconds(time):
    return f"{time:,.0f}" if time >= 100 else f"{time:#.3g}"
