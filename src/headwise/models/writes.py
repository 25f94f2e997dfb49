"""Notice every write to a weight: by an operation, through `.data` or an alias, or from NumPy or DLPack.

PyTorch clears a storage's copy-on-write flag whenever anyone asks for its memory in order to write. So a weight is
hashed once and flagged, and while the flag stays the hash holds. A weight whose memory others can already reach is not
flagged, and is hashed again at each check.
"""

import ctypes
import gc
import threading
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn

from headwise.backends.cpu import core
from headwise.models.mapped import find_file_mappings, give_back_pages, is_from_file

_DIGESTS = "_headwise_digests"  # on a storage: by layout, since its flag was set
_MOST_MOVED = 16 << 20  # bytes. A larger weight is better left in its file, where only the pages that are read count

_is_flagged = torch._C._is_cow_tensor  # type: ignore[attr-defined]
lock = threading.RLock()
_flags_set = 0


class WeightGuard:
    """Tells whether some weights hold the values that they held when it was made."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.weights = weights
        find_file_mappings(weights)
        self._digests = list(map(_digest, weights))
        self._flags_set = -1

    def holds(self) -> bool:
        # Another guard of the same weight may have seen a write, and have set the flag again.
        if all(map(_is_flagged, self.weights)) and self._flags_set == _flags_set:
            return True
        flags_set = _flags_set
        if list(map(_digest, self.weights)) != self._digests:
            return False
        self._flags_set = flags_set
        return True

    def hashed_weights(self) -> list[Tensor]:
        """Those that are read in full at each check."""
        return [weight for weight in self.weights if not _is_flagged(weight) and weight.numel()]


def prepare_to_guard(weights: Sequence[Tensor]) -> None:
    """Once for all of a model's weights, ahead of the guards of its parts."""
    find_file_mappings(weights)
    if any(not _is_flagged(weight) and _is_shared(weight) for weight in weights):
        gc.collect()  # the view that stands in the way may be garbage, such as a copy that was measured


def clear_flags(weights: Iterable[Tensor]) -> None:
    """PyTorch cannot resize a flagged storage in place."""
    for weight in weights:
        if type(weight) is nn.Parameter and weight.layout is torch.strided and _is_flagged(weight):
            weight.data_ptr()


def contents(weight: Tensor) -> Hashable:
    """Equal for weights that hold the same values in the same layout."""
    return tuple(weight.shape), weight.stride(), weight.dtype, _digest(weight, may_flag=False)


def count_views(weight: Tensor) -> int:
    """The other tensors on its memory."""
    return _storage_holders(weight.untyped_storage()) - _LEAST_STORAGE_HOLDERS


def leave_file(weights: Iterable[Tensor]) -> None:
    """Move the small weights out of their mapped checkpoint, since reading one maps the pages around it too."""
    for weight in weights:
        if weight.nbytes <= _MOST_MOVED and _is_alone_in_file(weight):
            _move_into_memory(weight)


def release(floats: list[Tensor]) -> None:
    """Empty the list, and give the memory of what it held to the system."""
    find_file_mappings(floats)
    while floats:
        if _is_alone_in_file(floats[-1]):
            give_back_pages(floats[-1].untyped_storage())
        floats.pop()
    trim_heap()


def trim_heap() -> None:
    """glibc keeps freed blocks of up to 32 MB for itself."""
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def _is_alone_in_file(weight: Tensor) -> bool:
    return is_from_file(weight) and not _is_shared(weight)


def _digest(weight: Tensor, may_flag: bool = True) -> int:
    with lock:
        digests = vars(weight.untyped_storage()).get(_DIGESTS) if _is_flagged(weight) else None
        if digests is not None or (may_flag and (digests := _flag(weight)) is not None):
            layout = weight.storage_offset(), weight.shape, weight.stride()
            if layout not in digests:
                digests[layout] = core.native.digest(weight)
            return digests[layout]
    return core.native.digest(weight)


def _flag(weight: Tensor) -> dict | None:
    """Returns the storage's new table of digests, or None where a write could pass the flag by."""
    global _flags_set
    if _is_shared(weight):
        return None
    with torch.inference_mode(weight.is_inference()), torch.no_grad(), suppress(RuntimeError):
        if is_from_file(weight):
            _move_into_memory(weight)
        _flags_set += 1
        digests = vars(weight.untyped_storage())[_DIGESTS] = {}
        torch._lazy_clone(weight)  # raises for memory that PyTorch does not own, such as NumPy's or another process's
        return digests
    return None


def _move_into_memory(weight: Tensor) -> None:
    """A mapped storage cannot be flagged. Other weights keep the file mapped, so this one's pages are given back."""
    mapped = weight.untyped_storage()
    with torch.inference_mode(weight.is_inference()), torch.no_grad():
        weight.data = weight.clone()
    give_back_pages(mapped)


def _is_shared(weight: Tensor) -> bool:
    """A NumPy array or a DLPack capsule holds either the tensor itself, or another one on its storage."""
    if count_views(weight):
        return True
    # The loss of an earlier step holds the node that sums this weight's gradients. With that in hand, it counts once.
    with torch.inference_mode(False), torch.enable_grad():
        has_node = weight.requires_grad and weight.is_leaf and not weight.is_inference()
        node = torch.autograd.graph.get_gradient_edge(weight).node if has_node else None
    return weight._use_count() > 1 + (node is not None)  # type: ignore[attr-defined]


def _storage_holders(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


_LEAST_STORAGE_HOLDERS = _storage_holders((_alone := torch.empty(1, device="cpu")).untyped_storage())
