"""Outputs that appear whole or not at all."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]


def check_output_file(path: PathLike, inputs: Iterable[PathLike] = ()) -> Path:
    """Raise now, before any long work, if `path` cannot be written or is one of the inputs."""
    target = Path(path).expanduser()
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder: give the name of a file")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {target}: create the folder {target.parent} first")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"cannot write in {target.parent}: choose another folder")
    if target.exists() and any(Path(source).exists() and target.samefile(source) for source in inputs):
        raise ValueError(f"{target} is also an input: choose another name for the output")
    return target


@contextmanager
def atomic_file(path: PathLike) -> Iterator[Path]:
    """Yield a draft with the same name, which replaces `path` if the block finishes."""
    target = check_output_file(path).resolve()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".headwise-") as folder:
        draft = Path(folder, target.name)
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(target)
