"""headwise export"""

from pathlib import Path
from typing import Annotated, Literal

import typer

from headwise.cli.options import Device, Dtype, Json, Model, print_json
from headwise.support.files import check_output_file
from headwise.support.terminal import progress, results


def export(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The ONNX file to write.")],
    precision: Annotated[Literal["float32", "int8"], typer.Option(help="Of the projections and tables.")] = "float32",
    device: Device = "cpu",
    dtype: Dtype = "float32",
    as_json: Json = False,
) -> None:
    """Write an encoder or its whole pipeline as ONNX that runs without headwise, and check it in ONNX Runtime."""
    target = check_output_file(output)
    if target.suffix.lower() != ".onnx":  # so that no slip replaces a model's or a user's own files
        raise ValueError(f"{target.name!r} is not the name of an ONNX file: end it in .onnx")

    from headwise.checkpoints.loading import load_processor, load_served
    from headwise.checkpoints.onnx.export import export_onnx
    from headwise.models.adapters.sentence import network_of

    loaded = load_served(model, device, dtype)
    tokenizer = load_processor(loaded) if network_of(loaded).main_input_name == "input_ids" else None
    with progress.status(f"Exporting {type(loaded).__name__}"):
        exported = export_onnx(loaded, target, tokenizer, precision)
    size = target.stat().st_size
    if as_json:
        print_json({"file": str(target), "bytes": size, **exported._asdict()})
        return
    whole = exported.part == type(loaded).__name__
    part = exported.part if whole else f"the encoder of {type(loaded).__name__}"
    results.print(f"Wrote {part} to {target} ({size / 1e6:.1f} MB).", soft_wrap=True)
    results.print(f"Inputs: {', '.join(exported.inputs)}. Outputs: {', '.join(exported.outputs)}.", soft_wrap=True)
    if exported.settings:
        results.print(f"Cut texts to {loaded.max_seq_length} tokens.", soft_wrap=True)
        for name, prompt in loaded.prompts.items():
            if prompt:
                results.print(f"Put {prompt!r} before each {name}.", soft_wrap=True)
    if precision == "int8":
        results.print(f"In ONNX Runtime, int8 moves the outputs by up to {exported.error:.1%} of their length.")
    else:
        results.print(f"ONNX Runtime matches PyTorch within {exported.error:.0e} of the largest output.")
