"""headwise bench"""

import math
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.table import Table

from headwise.cli.options import Device, Dtype, Json, print_json, progress, results

if TYPE_CHECKING:
    from headwise.bench.comparison import Comparison, Timing

NO_NETWORK = 3  # an exit status of its own, so that a script can fall back on the layer comparison


def bench(
    model: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help="A Hugging Face model name, or a folder. Without one, time the layer."),
    ] = None,
    batch: Annotated[
        int | None,
        typer.Option(min=1, help="Samples in a pass.", show_default="8 for encoders and classifiers, else 1"),
    ] = None,
    length: Annotated[int | None, typer.Option(min=1, help="Tokens in each text.", show_default="512")] = None,
    seconds: Annotated[float | None, typer.Option(help="Length of each sound.", show_default="10")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Each time is the best of this many.")] = 9,
    device: Device = "cpu",
    dtype: Dtype = "float32",
    as_json: Json = False,
) -> None:
    """Time a model with stock attention and with headwise's, or our layer against PyTorch's."""
    if model is None and seconds is not None:
        raise ValueError("--seconds is for a MODEL that takes sound: name one, or leave it out")
    if model is None:
        report, show = _time_layers(batch, length, rounds, device, dtype), _show_layers
    else:
        report, show = _time_model(model, batch, length, seconds, rounds, device, dtype), _show_model
    if as_json:
        print_json(report)
    else:
        show(report)


def _time_layers(batch: int | None, length: int | None, rounds: int, device: str, dtype: str) -> dict[str, Any]:
    import torch

    from headwise.bench.comparison import LAYER_CASES, compare_layers
    from headwise.checkpoints.loading import parse_device, parse_dtype

    placement: tuple[Any, Any] = parse_device(device), parse_dtype(dtype)
    resized = (case._replace(batch=batch or case.batch, length=length or case.length) for case in LAYER_CASES)
    torch.manual_seed(0)
    rows = []
    for case in dict.fromkeys(resized):
        progress.print(f"Timing the layer: {case.name}, {case.batch} x {case.length} x {case.width}")
        rows.append({**case._asdict(), **_figures(compare_layers(case, *placement, rounds), "layer")})
    return {**_setting(device, dtype), "cases": rows}


def _time_model(
    name: str, batch: int | None, length: int | None, seconds: float | None, rounds: int, device: str, dtype: str
) -> dict[str, Any]:
    from headwise.bench.comparison import compare_models, stock_twin
    from headwise.checkpoints.loading import load_pretrained
    from headwise.data.sample_inputs import sample_inputs
    from headwise.models.tasks import task_of

    try:
        model, processor = load_pretrained(name, device, dtype)
    except ConnectionError as error:
        progress.print(f"headwise: {error}", soft_wrap=True)
        raise typer.Exit(NO_NETWORK) from None
    light = ("embedding", "sequence-classification", "token-classification", "image-classification")
    inputs, description = sample_inputs(
        model, processor, batch or (8 if task_of(model) in light else 1), length, seconds
    )
    stock: Any = stock_twin(model)
    progress.print(f"Timing {name} on {description}: best of {rounds} rounds", soft_wrap=True)
    return {
        "model": name,
        "input": description,
        "stock_attention": stock.config._attn_implementation,
        **_setting(device, dtype),
        **_figures(compare_models(stock, model, inputs, rounds), "whole_model"),
    }


def _setting(device: str, dtype: str) -> dict[str, Any]:
    import torch

    return {"device": device, "dtype": dtype, "threads": torch.get_num_threads(), "torch": torch.__version__}


def _figures(comparison: "Comparison", whole: str) -> dict[str, Any]:
    def times(timing: "Timing") -> dict[str, float]:
        return {"stock_ms": timing.stock * 1e3, "headwise_ms": timing.headwise * 1e3, "speedup": timing.speedup}

    sizes = {"largest_difference": comparison.largest_difference, "largest_output": comparison.largest_output}
    finite = {key: size if math.isfinite(size) else None for key, size in sizes.items()}
    return {**finite, "attention": times(comparison.attention), whole: times(comparison.whole)}


def _show_layers(report: dict[str, Any]) -> None:
    results.print(f"headwise.MultiHeadAttention against torch.nn.MultiheadAttention\n{_where(report)}\n")
    table = _table("case", "batch x length\nx width", "torch\nms", "headwise\nms", "layer\nspeed", "attention\nspeed")
    table.add_column("largest\ndifference", justify="right")
    for case in report["cases"]:
        shape = f"{case['batch']} x {case['length']} x {case['width']}"
        speed = f"{case['attention']['speedup']:.2f}x"
        table.add_row(case["name"], shape, *_cells(case["layer"]), speed, _size(case["largest_difference"]))
    results.print(table)
    results.print("\nAttention is the layer without its projections.")
    results.print("Training is a forward and a backward pass with dropout 0.1.")


def _show_model(report: dict[str, Any]) -> None:
    results.print(f"{report['model']}: {report['input']}\n{_where(report)}\n", soft_wrap=True)
    table = _table("", f"stock ({report['stock_attention']}) ms", "headwise ms", "speed")
    table.add_row("attention", *_cells(report["attention"]))
    table.add_row("whole model", *_cells(report["whole_model"]))
    results.print(table)
    difference, output = _size(report["largest_difference"]), _size(report["largest_output"], ".3g")
    results.print(f"\nLargest difference: {difference}, in outputs as large as {output}")


def _where(report: dict[str, Any]) -> str:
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
