"""Outputs that appear whole or not at all."""

import os
import shutil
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
    _check_place(target, inputs)
    return target


def check_output_folder(path: PathLike, inputs: Iterable[PathLike] = ()) -> Path:
    """Raise now, before any long work, if a folder cannot be put at `path`, or would replace one of the inputs."""
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"{target} is a file: give the name of a folder")
    if Path.cwd().is_relative_to(target) or target.is_mount():
        raise ValueError(f"{target} is in use, as the working folder or a mount point: name a new folder inside it")
    _check_place(target, inputs)
    return target


@contextmanager
def atomic_file(path: PathLike) -> Iterator[Path]:
    """Yield a draft with the same name, which replaces `path` if the block finishes."""
    target = check_output_file(path).resolve()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".headwise-") as folder:
        draft = Path(folder, target.name)
        yield draft
        _flush(draft)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


@contextmanager
def atomic_folder(path: PathLike) -> Iterator[Path]:
    """Yield an empty draft, which replaces the folder `path` and all that is in it if the block finishes."""
    target = check_output_folder(path)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".headwise-") as scratch:
        draft = Path(scratch, "new")
        draft.mkdir()
        yield draft
        for file in draft.rglob("*"):
            if file.is_file() and not file.is_symlink():
                _flush(file)
        # No portable call swaps two folders. If the process is killed between the renames, `earlier` is left.
        earlier = target.with_name(f"{target.name}.earlier{Path(scratch).name}")
        try:
            if target.exists():
                shutil.copymode(target, draft)
                target.rename(earlier)
            draft.rename(target)
        finally:
            if earlier.exists():
                earlier.rename(Path(scratch, "earlier") if target.exists() else target)


def _check_place(target: Path, inputs: Iterable[PathLike]) -> None:
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {target}: create the folder {target.parent} first")
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".headwise-"):
            pass  # permission bits alone miss read-only and special file systems
    except OSError as error:
        raise PermissionError(f"cannot write in {target.parent} ({error.strerror}): choose another folder") from None
    sources = (Path(source).expanduser() for source in inputs)
    if target.exists() and any(source.exists() and target.samefile(source) for source in sources):
        raise ValueError(f"{target} is also an input: choose another name for the output")


def _flush(file: Path) -> None:
    if os.access(file, os.W_OK):
        with file.open("rb+") as written:
            os.fsync(written.fileno())
