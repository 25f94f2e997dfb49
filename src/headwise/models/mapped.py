"""Weights that lie in a mapped checkpoint, as `from_pretrained` leaves them. A page takes memory once it is read."""

import ctypes
import mmap
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor, UntypedStorage, nn

# Attributes of a storage.
_IS_FROM_FILE = "_headwise_is_from_file"
_IS_UNWRITTEN = "_headwise_is_unwritten"

# A private mapping of a checkpoint. That of any other file may belong to a NumPy array, which must stay linked.
_CHECKPOINT_MAPPING = re.compile(
    rb"^(\w+)-(\w+) ...p .*(?:\.safetensors|\.pth?|/pytorch_model[^/\n]*\.bin|/blobs/[0-9a-f]+)(?: \(deleted\))?$",
    re.MULTILINE,
)


def find_file_mappings(weights: Iterable[Tensor]) -> None:
    """Note the answers of `is_from_file`. Only Linux says."""
    storages = [weight.untyped_storage() for weight in weights]
    if storages := [each for each in storages if not each.resizable() and _IS_FROM_FILE not in vars(each)]:
        maps = Path("/proc/self/maps")
        found = _CHECKPOINT_MAPPING.findall(maps.read_bytes()) if maps.exists() else []
        ranges = [range(int(start, 16), int(stop, 16)) for start, stop in found]
        for storage in storages:
            address = storage.data_ptr()
            vars(storage)[_IS_FROM_FILE] = any(address in each for each in ranges)


def is_from_file(weight: Tensor) -> bool:
    return vars(weight.untyped_storage()).get(_IS_FROM_FILE, False)


@contextmanager
def unwritten(model: nn.Module) -> Iterator[None]:
    """For a model that has just been opened, and that nobody writes to in this block: `done_reading` takes effect."""
    find_file_mappings(model.parameters())
    notes = [vars(weight.untyped_storage()) for weight in model.parameters() if is_from_file(weight)]
    for each in notes:
        each[_IS_UNWRITTEN] = True
    try:
        yield
    finally:
        for each in notes:
            each[_IS_UNWRITTEN] = False


def is_unwritten(weight: Tensor) -> bool:
    return vars(weight.untyped_storage()).get(_IS_UNWRITTEN, False)


def done_reading(weight: Tensor) -> None:
    if is_unwritten(weight):
        give_back_pages(weight.untyped_storage())


def give_back_pages(mapped: UntypedStorage) -> None:
    """Afterwards it holds what the file holds, so any write to it is lost."""
    start, stop = -(-mapped.data_ptr() // mmap.PAGESIZE), (mapped.data_ptr() + mapped.nbytes()) // mmap.PAGESIZE
    if start < stop:
        address, size = ctypes.c_void_p(start * mmap.PAGESIZE), ctypes.c_size_t((stop - start) * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(address, size, mmap.MADV_DONTNEED)
