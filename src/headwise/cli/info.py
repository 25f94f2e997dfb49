"""headwise info"""

import platform
from importlib import metadata

from rich.table import Table

from headwise import __version__
from headwise.cli.options import Json, print_json
from headwise.support.terminal import results

_EXTRAS = {
    "transformers": "transformers",
    "matplotlib": "matplotlib",
    "mlx": "mlx",
    "onnx": "onnx",
    "pyarrow": "parquet",
}


def info(as_json: Json = False) -> None:
    """Show the versions, the processor, and which kernels will run."""
    import torch

    from headwise.backends.cpu import core
    from headwise.support.machine import processor_name

    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    facts = {
        "headwise": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "processor": processor_name(),
        "threads": torch.get_num_threads(),
        "core": core.absence or "built",
        "instruction_set": core.native and core.native.instruction_set(),
        "instruction_sets": core.native.instruction_sets() if core.native else [],
        "accelerator": accelerator and accelerator.type,
        **{package: _version(package) for package in _EXTRAS},
    }
    if as_json:
        return print_json(facts)
    table = Table(box=None, show_header=False, pad_edge=False)
    for name, value in facts.items():
        missing = f'not installed: pip install "headwise[{_EXTRAS[name]}]"' if name in _EXTRAS else "none"
        table.add_row(name.replace("_", " "), ", ".join(value) if isinstance(value, list) else str(value or missing))
    results.print(table)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
