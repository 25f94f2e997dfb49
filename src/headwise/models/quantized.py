"""A parameter that holds only its integers, and shows floats to whoever asks.

An operation on it runs on an expansion, which is kept for as long as a view of it lives. If anything writes there, the
expansion becomes the parameter's data, and the parameter is an ordinary one again.
"""

import copy
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, TypeGuard

import torch
from torch import Tensor, nn
from torch.utils import _python_dispatch, _pytree

from headwise.backends.call import is_readable
from headwise.backends.cpu import core
from headwise.models.edits import Edit, undo_attributes
from headwise.models.writes import WeightGuard, count_views, lock, trim_heap

ROUNDINGS = "_headwise_roundings"  # on a module that runs rounded: a Rounding for each such weight's name
INPUT_SCALES = "_headwise_int8"  # in its place in older pickles, whose int8 was not turned

Rounding = Any  # the class of acceleration/matrices.py, a layer above, which knows how to round

_DESCRIBING = {
    *("size", "dim", "numel", "nelement", "__len__", "element_size", "is_floating_point", "is_complex", "is_inference"),
    *("get_device", "is_shared", "is_pinned", "new_empty", "new_zeros", "new_ones", "new_full"),
    *("requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "grad", "backward", "__dir__"),
    "_has_compatible_shallow_copy_type",
}
_VIEWING_ATTRIBUTES = {"data", "T", "mT", "H", "mH", "real"}
_CONVERTING = {"to", "type_as", "cpu", "float", "half", "bfloat16", "contiguous"}
_ONLY_READING = {"linear", "addmm"}
_GIVING_MEMORY = {"data_ptr", "untyped_storage", "storage", "_typed_storage"}  # whose users cannot be counted

_share_memory = torch._C._is_alias_of  # type: ignore[attr-defined]


class QuantizedParameter(nn.Parameter):
    """Made by `drop_floats`. Its own data is one NaN, so that code which reaches past this class cannot go unseen."""

    rounding: Rounding
    _expansion: "_Expansion | None" = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Libraries write `type(parameter)(values)` to replace a parameter."""
        return nn.Parameter(*args, **kwargs)

    @classmethod
    def __torch_function__(cls, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in ("__get__", "__set__", "__delete__"):
            if func.__self__.__name__ not in _VIEWING_ATTRIBUTES:  # type: ignore[attr-defined]
                return _directly(func, *args)
            if name == "__set__":
                return None if args[1] is args[0] else args[0]._become(args[1].detach())
        if name in _DESCRIBING:
            return _directly(func, *args, **kwargs)
        if not settle(_quantized_in((args, kwargs))):
            return func(*args, **kwargs)
        first = args[0] if args and isinstance(args[0], cls) else None
        if name in _CONVERTING:
            if first is None:
                return _directly(func, *args, **kwargs)
            if _directly(func, probe := first.new_empty(0), *args[1:], **kwargs) is probe:
                return first
        is_in_place = name.endswith("_") and not name.endswith("__") and name != "copy_"
        if first is not None and (is_in_place or name in _GIVING_MEMORY or torch._C._is_tracing()):
            first.restore_floats()
            return func(*args, **kwargs)
        if func is nn.functional.embedding and (rows := _look_up(*args, **kwargs)) is not None:
            return rows
        return _on_floats(func, args, kwargs, may_be_viewed=name not in _ONLY_READING)

    def detach(self) -> Tensor:
        """`nn.Parameter(weight)` calls this, and needs a result of the weight's own class that shares its memory."""
        if sys._getframe(1).f_code is not nn.Parameter.__new__.__code__:
            return super().detach()
        self.restore_floats()
        return nn.Parameter(self)

    def restore_floats(self) -> None:
        """Make this an ordinary parameter, for good."""
        with lock:
            if isinstance(self, QuantizedParameter):
                self._become(self._view()[0])

    def twin(self, requires_grad: bool, dtype: torch.dtype | None = None) -> nn.Parameter:
        """Another parameter on the same integers."""
        return _rebuild(self.rounding, self.shape, dtype or self.dtype, requires_grad)

    def __getattr__(self, name: str) -> NoReturn:
        if torch.compiler.is_compiling():  # it probes a tensor for attributes before it notes its class
            self.restore_floats()
        raise AttributeError(f"'Parameter' object has no attribute {name!r}")

    def __deepcopy__(self, memo: dict) -> nn.Parameter:
        return self.twin(self.requires_grad) if settle([self]) else copy.deepcopy(self, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not settle([self]):
            return self.__reduce_ex__(protocol)
        return _rebuild, (self.rounding, self.shape, self.dtype, self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Rounded parameter containing:\n{self.detach()!r}"

    def _expanded(self) -> Tensor:
        with _untraced(), torch.inference_mode(self.is_inference()):
            return self.rounding.expanded(self.dtype)

    def _view(self) -> "tuple[Tensor, _Expansion]":
        """A new view of the expansion that all views share."""
        with lock, _untraced():
            expansion = self._expansion
            if expansion is None or (guard := expansion.guard) is None:
                expansion = _Expansion(guard := WeightGuard([self._expanded()]))
            view = guard.weights[0].detach()
            self._expansion, expansion.guard = expansion, guard
            return view, expansion

    def _become(self, floats: Tensor) -> None:
        with lock:
            _directly(setattr, self, "data", floats)
            self.__class__ = nn.Parameter  # type: ignore[assignment]
            vars(self).pop("_expansion", None)
            del self.rounding


class _Expansion:
    """The floats of a weight, while others may hold views of them."""

    def __init__(self, guard: WeightGuard) -> None:
        self.guard: WeightGuard | None = guard

    def written(self, dying_views: int = 0) -> Tensor | None:
        """The floats, if they have changed. If they have not, and no view is left, they are freed."""
        with lock:
            if (guard := self.guard) is None:
                return None
            is_viewed = count_views(guard.weights[0]) > dying_views  # first, as a view may write and then go
            if not guard.holds():
                return guard.weights[0]
            if not is_viewed:
                self.guard = guard = None
                trim_heap()
            return None


class _PassGradient(torch.autograd.Function):
    """Sends the gradient of some floats to the parameter that they expand."""

    generate_vmap_rule = True

    @staticmethod
    def forward(weight: Tensor, floats: Tensor) -> Tensor:
        return floats.detach()

    @staticmethod
    def setup_context(ctx: object, inputs: object, output: object) -> None:
        pass

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def drop_floats(weight: nn.Parameter, rounding: Rounding) -> None:
    """From now on these integers are all that `weight` holds. It stays the same object, so ties and optimisers do."""
    with lock, torch.inference_mode(weight.is_inference()):
        placeholder = torch.full((), torch.nan, dtype=weight.dtype, device="cpu").expand(weight.shape)
        vars(weight).update(rounding=rounding, _expansion=None)
        weight.__class__ = QuantizedParameter
        _directly(setattr, weight, "data", placeholder)


def restore_floats(weights: Iterable[Tensor | None]) -> None:
    for weight in weights:
        if isinstance(weight, QuantizedParameter):
            weight.restore_floats()


def train_on_floats(module: nn.Module, mode: bool = True) -> nn.Module:
    """Takes the place of `train` in a module whose weights hold only integers. Pickles name this."""
    restore_floats(module._parameters.values() if mode else ())
    return type(module).train(module, mode)


def settle(weights: Iterable[Tensor]) -> bool:
    """Let each weight take up any write to a view of it. Returns whether they all still hold only integers."""
    holds = True
    for weight in weights:
        if (expansion := getattr(weight, "_expansion", None)) is not None:
            with lock:
                if (floats := expansion.written()) is not None and isinstance(weight, QuantizedParameter):
                    weight._become(floats)
                elif expansion.guard is None:
                    vars(weight).pop("_expansion", None)
        holds &= type(weight) is QuantizedParameter
    return holds


def is_quantized(weight: Tensor | None) -> TypeGuard[QuantizedParameter]:
    return isinstance(weight, QuantizedParameter) and settle([weight])


def is_same_weight(one: Tensor, other: Tensor) -> bool:
    """Whether they share their memory, or the values of their integers."""
    return torch.equal(one, other) if is_quantized(one) or is_quantized(other) else one.data_ptr() == other.data_ptr()


def set_rounding(edit: Edit, module: nn.Module, name: str, rounding: Rounding | None) -> None:
    roundings = vars(module).get(ROUNDINGS, {}) | {name: rounding}
    undo_attributes(module, [ROUNDINGS])  # the record of edits would keep the earlier integers alive
    edit.set(module, ROUNDINGS, roundings)


def cut_rounding(module: nn.Module, name: str, whole: Tensor, indices: Sequence[int], axis: int) -> None:
    """Once those `indices` of `whole` have taken its place in the module, give them its format."""
    noted, part = vars(module).get(ROUNDINGS, {}).get(name), getattr(module, name)
    if (rounding := whole.rounding if is_quantized(whole) else noted) is not None:
        rounding = rounding.cut(whole, part, indices, axis)
    if noted is not None:
        with Edit(lasting=True) as edit:
            set_rounding(edit, module, name, rounding)
    if rounding is not None and is_quantized(whole):
        drop_floats(part, rounding)


def _rebuild(rounding: Rounding, shape: torch.Size, dtype: torch.dtype, requires_grad: bool) -> nn.Parameter:
    """Pickles name this."""
    if core.absence is not None:
        return nn.Parameter(rounding.expanded(dtype), requires_grad)
    weight = nn.Parameter(torch.empty((), dtype=dtype, device="cpu").expand(shape), requires_grad)
    drop_floats(weight, rounding)
    return weight


@contextmanager
def _untraced() -> Iterator[None]:
    """The core fills real memory, which no tracer, mode or transform may record or wrap."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        with _python_dispatch._disable_current_modes(), torch._C._DisableFuncTorch():
            yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def _directly(func: Callable, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


def _quantized_in(arguments: object) -> list[QuantizedParameter]:
    return [each for each in _pytree.tree_leaves(arguments) if isinstance(each, QuantizedParameter)]


def _look_up(
    ids: Tensor, weight: Any, padding_idx: object = None, max_norm: object = None, **_: object
) -> Tensor | None:
    """Only the rows that are asked for, or None where the whole table is needed."""
    is_plain = isinstance(ids, Tensor) and is_readable(ids) and ids.dtype in (torch.int32, torch.int64)
    if not is_plain or max_norm is not None or (weight.requires_grad and torch.is_grad_enabled()):
        return None
    return None if weight.rounding.is_transposed else weight.rounding.matrix.rows(ids.long()).to(weight.dtype)


def _on_floats(func: Callable, args: tuple, kwargs: dict, *, may_be_viewed: bool) -> Any:
    expanded: dict[int, tuple[Any, Tensor]] = {}
    expansions: list[_Expansion] = []

    def expand(weight: QuantizedParameter) -> Tensor:
        if id(weight) not in expanded:
            floats, expansion = weight._view() if may_be_viewed else (weight._expanded(), None)
            expansions.extend(filter(None, [expansion]))
            if weight.requires_grad and torch.is_grad_enabled():
                floats = _directly(_PassGradient.apply, weight, floats)
            expanded[id(weight)] = weight, floats
        return expanded[id(weight)][1]

    args, kwargs = _pytree.tree_map_only(QuantizedParameter, expand, (args, kwargs))
    result = func(*args, **kwargs)
    result = next((weight for weight, floats in expanded.values() if floats is result), result)
    weights = [weight for weight, _ in expanded.values()]
    del args, kwargs
    expanded.clear()
    settle(weights)
    for expansion in (expansion for expansion in expansions if expansion.guard is not None):
        for view in _pytree.tree_leaves(result):
            if type(view) is Tensor and expansion.guard and _share_memory(view, expansion.guard.weights[0]):
                weakref.finalize(view, expansion.written, 1 + (view._base is not None)).atexit = False
    return result
