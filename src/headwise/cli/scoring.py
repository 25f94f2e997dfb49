"""What `score`, `prune` and `compress` share: flags, and running under torchrun."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from headwise.running.metrics import NAMES
from headwise.support.terminal import progress

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from headwise.running.ranks import Ranks

Data = Annotated[
    Path,
    typer.Option(
        help="Examples as text, CSV, TSV, Excel, JSON, SQuAD, CoNLL or Parquet; or a folder of sounds or images.",
        show_default=False,
    ),
]
MaxLength = Annotated[
    int | None, typer.Option(min=4, help="Truncate texts to this many tokens (512), or cut windows of as many (256).")
]
MetricName = Annotated[
    str | None, typer.Option("--metric", metavar="NAME", help=f"How to measure quality: {', '.join(NAMES)}.")
]
Pooling = Annotated[
    Literal["mean", "first", "last"] | None,
    typer.Option(help="Which tokens make an embedder's vector. Found if not given."),
]


def is_first_process() -> bool:
    return not _under_torchrun() or os.environ["RANK"] == "0"


def tell(notes: Iterable[str]) -> None:
    for note in notes if is_first_process() else ():
        progress.print(note, soft_wrap=True)


def chosen_pooling(model: "PreTrainedModel", asked: Pooling) -> Pooling:
    from headwise.checkpoints.pipeline_files import pooling_of
    from headwise.models.tasks import task_of

    if asked is not None and task_of(model) != "embedding":
        raise ValueError(f"--pooling is for embedders, and this is {type(model).__name__}: leave it out")
    return asked or pooling_of(model)


@contextmanager
def processes(device: str) -> Iterator["Ranks"]:
    """The process group, which is None outside torchrun, and this process's device. All must finish the block."""
    import torch
    import torch.distributed as dist

    from headwise.checkpoints.networks import parse_device
    from headwise.running.ranks import Ranks

    # torchrun and job schedulers stop a process by this signal. As an exception, it clears away any draft output.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if not _under_torchrun():
        yield Ranks(None, parse_device(device))
        return
    place = parse_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if device == "cuda" else device)
    if place.type == "cuda":
        torch.cuda.set_device(place)
    dist.init_process_group("nccl" if place.type == "cuda" else "gloo")
    # gloo's threads take the GIL to free a finished exchange, which aborts the process if Python is exiting. Only
    # freeing their group joins them, and the world group is never freed: modules of torch that are imported from now
    # on keep it as a default argument. So the work gets a group of its own.
    ranks = Ranks(dist.new_group(), place)
    try:
        yield ranks
        ranks.total(torch.ones(1))
    finally:
        dist.destroy_process_group()
        ranks.group = None
        atexit.register(gc.collect)  # a caught exception can keep frames that hold the group in a cycle


def _under_torchrun() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys() and os.environ["WORLD_SIZE"] != "1"
