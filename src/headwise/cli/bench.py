"""headwise bench"""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

import typer
from rich.table import Table

from headwise.bench import limits
from headwise.cli.columns import Encoding, FileColumn, LabelColumn, PairColumn, TextColumn
from headwise.cli.options import Device, Dtype, Json, print_json
from headwise.running.figures import Figure
from headwise.support.terminal import progress, results

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from headwise.bench.figures import Comparison, Timing
    from headwise.bench.generation import Generation
    from headwise.bench.workloads import MadeUp, OwnData
    from headwise.checkpoints.loading import Pretrained

NO_NETWORK = 3  # an exit status of its own, so that a script can fall back on the layer comparison

Report = dict[str, Any]

_WRITING = (
    "\nTokens a second: {tokens_a_second[headwise]:,.1f}, against {tokens_a_second[stock]:,.1f} in stock, "
    "writing {texts} x {new_tokens}{after}."
)


def bench(
    model: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help="A Hugging Face model name, or a folder. Without one, time the layer."),
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(
            help="Examples as text, CSV, TSV, Excel, JSON, SQuAD, CoNLL or Parquet; or a folder of sounds or images.",
            show_default="sample inputs",
        ),
    ] = None,
    precision: Annotated[
        Literal["float32", "int8", "int4"] | None,
        typer.Option(help="Of the accelerated projections.", show_default="as the model was saved"),
    ] = None,
    batch: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=limits.SAMPLES,
            help="Samples in a batch.",
            show_default="for encoders and classifiers 8, or 32 with --data; else 1",
        ),
    ] = None,
    length: Annotated[
        int | None,
        typer.Option(min=1, max=limits.LENGTH, help="Tokens in each text; with --data, the most.", show_default="512"),
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(max=limits.SECONDS, help="Length of each sound.", show_default="10")
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=limits.TEXTS,
            help="Examples to take from --data.",
            show_default="64 texts, or fewer long ones; 16 images; 4 clips",
        ),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, max=limits.ROUNDS, help="Each time is the best of this many.")] = 9,
    text: TextColumn = None,
    pair: PairColumn = None,
    label: LabelColumn = None,
    file: FileColumn = None,
    encoding: Encoding = None,
    device: Device = "cpu",
    dtype: Dtype = "float32",
    as_json: Json = False,
) -> None:
    """Time a stock model beside its accelerated self and say how far the outputs move; or our layer beside torch's."""
    columns = {"--text": text, "--pair": pair, "--label": label, "--file": file}
    _check_flags(model, data, seconds, {"--limit": limit, **columns, "--encoding": encoding})
    limits.check_size((batch or 1) * (length or 1), limits.BATCH_TOKENS, "tokens")
    if model is None:
        report, show = _time_layers(batch, length, precision, rounds, device, dtype), _show_layers
    else:
        from headwise.data.examples import read_examples

        examples = None if data is None else read_examples(data, text, pair, label, encoding, file, medium=None)

        from headwise.bench.models import stock_twin
        from headwise.bench.workloads import OwnData, made_up

        loaded = _load(model, device, dtype)
        stock = cast("PreTrainedModel", stock_twin(loaded.model))
        work: MadeUp | OwnData
        if examples is None:
            work = made_up(stock, loaded.processor, batch, length, seconds)
        else:
            work = OwnData(stock, loaded.processor, examples, batch, length, limit)
        report = {
            "model": model,
            **_setting(device, dtype),
            **_time_model(stock, loaded.model, work, precision, rounds),
        }
        show = _show_model
    if as_json:
        print_json(report)
    else:
        show(report)


def _check_flags(model: str | None, data: Path | None, seconds: float | None, of_data: dict[str, object]) -> None:
    if model is None and seconds is not None:
        raise ValueError("--seconds is for a MODEL that takes sound: name one, or leave it out")
    if model is None and data is not None:
        raise ValueError("--data is for a MODEL: name one, or leave it out")
    if data is not None and seconds is not None:
        raise ValueError("--seconds is for made-up sound, and --data gives your own: leave one out")
    for flag, value in of_data.items():
        if data is None and value is not None:
            raise ValueError(f"{flag} is for the file that --data names: give one, or leave it out")


def _load(name: str, device: str, dtype: str) -> "Pretrained":
    from headwise.checkpoints.loading import load_pretrained

    try:
        return load_pretrained(name, device, dtype)
    except ConnectionError as error:
        progress.print(f"headwise: {error}", soft_wrap=True)
        raise typer.Exit(NO_NETWORK) from None


def _time_layers(
    batch: int | None, length: int | None, precision: str | None, rounds: int, device: str, dtype: str
) -> Report:
    import torch

    from headwise.bench.layers import compare_layers, layer_cases
    from headwise.checkpoints.networks import parse_device, parse_dtype

    placement: tuple[Any, Any] = parse_device(device), parse_dtype(dtype)
    torch.manual_seed(0)
    rows = []
    for case in layer_cases(batch, length, training=precision is None):
        progress.print(f"Timing the layer: {case.name}, {case.batch} x {case.length} x {case.width}")
        rows.append({**case._asdict(), **_figures(compare_layers(case, *placement, rounds, precision), "layer")})
    return {**_setting(device, dtype), "precision": precision, "cases": rows}


def _time_model(
    stock: "PreTrainedModel",
    ours: "PreTrainedModel",
    work: "MadeUp | OwnData",
    precision: str | None,
    rounds: int,
) -> Report:
    from headwise.bench.generation import compare_generation
    from headwise.bench.models import accelerate_unless_stored, compare_models
    from headwise.bench.workloads import OwnData, generates
    from headwise.models.adapters.sentence import network_of

    for note in work.notes if isinstance(work, OwnData) else ():
        progress.print(note, soft_wrap=True)
    precision = accelerate_unless_stored(ours, precision)
    progress.print(f"Timing {work.description}: best of {rounds} rounds", soft_wrap=True)
    comparison = compare_models(network_of(stock), network_of(ours), work.batches, rounds)
    generation = compare_generation(stock, ours, work.batches, rounds) if generates(stock) else None
    quality = work.quality if math.isfinite(comparison.drift.largest_difference) else None
    written = quality and quality.of_text(ours)
    agreement = quality and quality.agreement(ours)
    return {
        "input": work.description,
        "unit": work.unit,
        "precision": precision,
        "stock_attention": stock.config._attn_implementation,
        **_figures(comparison, "whole_model"),
        "generation": generation and _generation(generation),
        "agreement": agreement and agreement._asdict(),
        "divergence": quality.divergence(ours)._asdict() if quality and generates(stock) else None,
        "quality": written and written.to_dict(),
    }


def _setting(device: str, dtype: str) -> Report:
    import torch

    return {"device": device, "dtype": dtype, "threads": torch.get_num_threads(), "torch": torch.__version__}


def _figures(comparison: "Comparison", whole: str) -> Report:
    finite = {key: size if math.isfinite(size) else None for key, size in comparison.drift._asdict().items()}
    return {**finite, "attention": _times(comparison.attention), whole: _times(comparison.whole)}


def _generation(generation: "Generation") -> Report:
    later = generation.later_token
    return {
        **generation._asdict(),
        "first_token": _times(generation.first_token),
        "later_token": _times(later),
        "tokens_a_second": {"stock": 1 / later.stock, "headwise": 1 / later.headwise},
    }


def _times(timing: "Timing") -> dict[str, float]:
    return {"stock_ms": timing.stock * 1e3, "headwise_ms": timing.headwise * 1e3, "speedup": timing.speedup}


def _show_layers(report: Report) -> None:
    ours = "headwise.MultiHeadAttention" + (f", accelerated in {report['precision']}," if report["precision"] else "")
    results.print(f"{ours} against torch.nn.MultiheadAttention\n{_where(report)}\n", soft_wrap=True)
    table = _table("case", "batch x length\nx width", "torch\nms", "headwise\nms", "layer\nspeed", "attention\nspeed")
    table.add_column("largest\ndifference", justify="right")
    for case in report["cases"]:
        shape = f"{case['batch']} x {case['length']} x {case['width']}"
        speed = f"{case['attention']['speedup']:.2f}x"
        table.add_row(case["name"], shape, *_cells(case["layer"]), speed, _size(case["largest_difference"]))
    results.print(table)
    results.print("\nAttention is the layer without its projections.")
    if not report["precision"]:
        results.print("Training is a forward and a backward pass with dropout 0.1.")


def _show_model(report: Report) -> None:
    results.print(f"{report['model']}: {report['input']}\n{_where(report)}\n", soft_wrap=True)
    # What is not rounded runs on weights of the model's own dtype.
    ours = f"headwise ({report['dtype' if report['precision'] == 'float32' else 'precision']}) ms"
    table = _table("", f"stock ({report['stock_attention']}) ms", ours, "speed")
    table.add_row("whole model", *_cells(report["whole_model"]))
    table.add_row("attention alone", *_cells(report["attention"]))
    if generation := report["generation"]:
        table.add_row("first token", *_cells(generation["first_token"]))
        table.add_row("each later token", *_cells(generation["later_token"]))
    results.print(table)
    if generation:
        after = "" if generation["prompt_tokens"] is None else f" after a prompt of {generation['prompt_tokens']}"
        results.print(_WRITING.format(**generation, after=after), soft_wrap=True)
    difference, output = _size(report["largest_difference"]), _size(report["largest_output"], ".3g")
    error = _size(report["relative_error"])
    results.print(f"\nLargest difference: {difference}, in outputs as large as {output}.\nRelative error: {error}")
    if agreement := report["agreement"]:
        results.print(
            _estimate(".1%" if agreement["least"] is None else ".5f", report["unit"], **agreement), soft_wrap=True
        )
    if report["divergence"]:
        results.print(_estimate(".2g", report["unit"], **report["divergence"]), soft_wrap=True)
    if report["quality"]:
        results.print(_written(Figure(**report["quality"]), report["unit"]), soft_wrap=True)


def _written(figure: Figure, unit: str) -> str:
    name = figure.measure if figure.measure == "chrF" else figure.measure.capitalize()
    over = f"over {figure.examples:,} {unit}{'s' * (figure.examples != 1)}"
    if figure.against == "original":
        return f"{name} against stock's own text: {figure.after:.2f} {over}, a change of {figure.change}"
    return f"{name}: {figure.after:.2f}, against {figure.before:.2f} in stock, {over}: {figure.change}"


def _estimate(
    style: str,
    unit: str,
    measure: str,
    mean: float,
    interval: tuple[float, float] | None,
    least: float | None,
    examples: int,
) -> str:
    lowest = "" if least is None else f"; the least is {least:{style}}"
    spread = "no interval" if interval is None else f"95% interval {interval[0]:{style}} to {interval[1]:{style}}"
    name = measure[0].upper() + measure[1:]
    return f"{name}: {mean:{style}} over {examples:,} {unit}{'s' * (examples > 1)} ({spread}){lowest}"


def _where(report: Report) -> str:
    return f"{report['dtype']} on {report['device']}, threads: {report['threads']}, torch {report['torch']}"


def _table(first: str, *figures: str) -> Table:
    table = Table(first, box=None, pad_edge=False)
    for heading in figures:
        table.add_column(heading, justify="right")
    return table


def _cells(times: dict[str, float]) -> tuple[str, str, str]:
    return f"{times['stock_ms']:.2f}", f"{times['headwise_ms']:.2f}", f"{times['speedup']:.2f}x"


def _size(value: float | None, style: str = ".1e") -> str:
    return "not finite" if value is None else format(value, style)
