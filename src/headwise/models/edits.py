"""The one way to change a model, for a while or until it is undone."""

import copyreg
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.nn.utils import parametrize

from headwise.compat import insist_on_being_called
from headwise.nn.observers import Observer, Pass, observed

_NOTES = "_headwise_edits"
_OUTPUT_CAPTURING = "transformers.utils.output_capturing"
_ABSENT = ...  # pickles as itself

Place = tuple[str | None, str | int]  # an attribute (None, name), or an entry (table, key) in a module's hooks


class Change(NamedTuple):
    """A lasting change. It is noted on a module, and so goes wherever that is copied."""

    target: object  # None for that module itself, which a cycle would keep in memory
    place: Place
    before: object
    after: object


# What temporary edits have changed, by id: at each place the lasting value (under None), then each edit's own.
_layers: dict[int, dict[Place, dict["Edit | None", object]]] = {}
_lock = threading.RLock()


class Edit:
    """Changes to modules and configs, made inside a `with` block.

    They end with the block, in whatever order blocks close, and no copy or pickle has them. The hooks of a `local`
    edit act in its own thread alone. A `lasting` edit stays until `undo`, unless its block raises.
    """

    def __init__(self, *, lasting: bool = False, local: bool = False) -> None:
        self.lasting = lasting
        self._thread = threading.current_thread() if local else None
        self._is_open = True
        self._undo = ExitStack()

    def __enter__(self) -> "Edit":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._is_open = False
        if error or not self.lasting:
            with _lock:
                self._undo.close()

    def applies(self) -> bool:
        """Whether this edit acts on the pass that is running now."""
        return self._is_open and (self._thread is None or self._thread is threading.current_thread())

    def set(self, target: object, name: str, value: object, *, owners: Iterable[nn.Module] = ()) -> None:
        """Set a plain attribute, or "__class__". A target that is no module needs `owners` to note a lasting change."""
        self._change(target, (None, name), value, owners)

    def before(self, module: nn.Module, hook: Callable, *, prepend: bool = False, with_kwargs: bool = False) -> None:
        self._hook(module, "_forward_pre_hooks", hook, prepend, with_kwargs=with_kwargs)

    def after(self, module: nn.Module, hook: Callable, *, prepend: bool = False, always_call: bool = False) -> None:
        self._hook(module, "_forward_hooks", hook, prepend, always_called=always_call)

    def observe(self, module: nn.Module, see: Callable[[Pass], None]) -> None:
        """Show `see` each pass of an attention module."""
        observer = Observer(see, self.applies)
        self._change(module, ("_forward_pre_hooks", id(observer)), observer)
        observed.append(id(module._forward_pre_hooks))
        self._undo.callback(observed.remove, id(module._forward_pre_hooks))

    def write(self, tensor: Tensor, values: Tensor) -> None:
        """Write into a tensor. Only a failure of the block takes this back."""
        self._undo.callback(_overwrite, tensor, tensor.detach().clone())
        _overwrite(tensor, values)

    def _hook(self, module: nn.Module, table: str, hook: Callable, prepend: bool, **flags: bool) -> None:
        # A lasting hook goes by its name, which no handle in another process can share, and so is added only once.
        added = hook if self.lasting else _TemporaryHook(hook, self.applies, prepend)
        key = getattr(added, "__qualname__", id(added))
        for flag in filter(flags.get, flags):
            self._change(module, (f"{table}_{flag}", key), True)
        self._change(module, (table, key), added)
        if prepend:  # before anyone else's, but after those that open edits have put there
            with _lock:
                hooks = getattr(module, table)
                ours = [other for other, value in tuple(hooks.items()) if getattr(value, "leads", False)]
                for other in reversed(dict.fromkeys([*ours, key])):
                    hooks.move_to_end(other, last=False)

    def _change(self, target: object, place: Place, value: object, owners: Iterable[nn.Module] = ()) -> None:
        # The way back is laid first, so that an interrupt may come between any two steps.
        with _lock:
            before = _lasting_value(target, place)
            if not self.lasting:
                self._undo.callback(self._withdraw, target, place)
                _layers.setdefault(id(target), {}).setdefault(place, {None: before})[self] = value
                _put(target, place, value)
                copyreg.dispatch_table.setdefault(type(target), _without_temporary_edits)
            elif not _is_same(before, value):
                self._undo.callback(_put_lasting, target, place, before)
                for owner in [target] if isinstance(target, nn.Module) else owners:
                    self._undo.callback(_put, owner, (None, _NOTES), _get(owner, (None, _NOTES)))
                    note(owner, Change(None if owner is target else target, place, before, value))
                _put_lasting(target, place, value)

    def _withdraw(self, target: object, place: Place) -> None:
        places = _layers.get(id(target), {})
        if values := places.get(place):
            values.pop(self, None)
            _put(target, place, next(reversed(values.values())))
            if len(values) == 1:
                del places[place]
        if not places:
            _layers.pop(id(target), None)
        for kind, reducer in () if _layers else tuple(copyreg.dispatch_table.items()):
            if reducer is _without_temporary_edits:
                del copyreg.dispatch_table[kind]


class _TemporaryHook(NamedTuple):
    hook: Callable
    applies: Callable[[], bool]
    leads: bool

    def __call__(self, *args: object) -> object:
        return self.hook(*args) if self.applies() else None

    def __deepcopy__(self, _: object) -> Callable:
        """A parametrized module copies itself without asking `copyreg`."""
        return lambda *_: None


@contextmanager
def all_or_nothing(model: nn.Module) -> Iterator[Edit]:
    """If the block raises, take back all that it assigned in the model's modules and their configs."""
    things = [*model.modules(), *(vars(module)["config"] for module in model.modules() if "config" in vars(module))]
    with Edit(lasting=True) as edit:
        for thing in {id(thing): thing for thing in things if hasattr(thing, "__dict__")}.values():
            edit._undo.callback(object.__setattr__, thing, "__class__", type(thing))
            for table in (vars(thing), *(value for value in vars(thing).values() if isinstance(value, dict))):
                edit._undo.callback(_refill, table, dict(table))
        yield edit


def note(module: nn.Module, change: Change) -> None:
    vars(module)[_NOTES] = (*notes(module), change)


def notes(module: nn.Module) -> tuple[Change, ...]:
    return vars(module).get(_NOTES, ())


def set_for_good(module: nn.Module, name: str, value: object) -> None:
    """Set a plain attribute, or "__class__", so that `undo` leaves it."""
    if notes(module):
        vars(module)[_NOTES] = tuple(change for change in notes(module) if change.place != (None, name))
    _put_lasting(module, (None, name), value)


def undo(model: nn.Module) -> None:
    """Take back every lasting edit in `model`. A value that the user has since put in the place of ours stays."""
    with _lock:
        for module in model.modules():
            for other, place, before, after in reversed(vars(module).pop(_NOTES, ())):
                target = module if other is None else other
                if before is _ABSENT or _is_same(_lasting_value(target, place), after):
                    _put_lasting(target, place, before)


def lasting_attribute(target: object, name: str) -> Any:
    """What `target` itself has under this name apart from temporary edits, or None."""
    value = _lasting_value(target, (None, name))
    return None if value is _ABSENT else value


def is_in_use(module: nn.Module) -> bool:
    """Whether a temporary edit has a hook on the module."""
    return any(table for table, _ in tuple(_layers.get(id(module), ())))


def is_hooked(modules: Iterable[nn.Module]) -> bool:
    """Whether anything needs this thread to call these modules: a user's hook, a gate or a recording."""
    for module in modules:
        if module._forward_hooks or module._forward_pre_hooks:
            hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
            if any(map(_acts, hooks)):
                return True
    return bool(_global_forward_hooks or _global_forward_pre_hooks)


def _acts(hook: Callable) -> bool:
    if isinstance(hook, _TemporaryHook | Observer):
        return hook.applies()
    # transformers leaves its own on for good, and they act only in a pass that asks for their outputs.
    return hook is not insist_on_being_called and getattr(hook, "__module__", None) != _OUTPUT_CAPTURING


def _without_temporary_edits(thing: object) -> str | tuple:
    """How `copy` and `pickle` take apart an object of a class that has been edited."""
    with _lock:
        if id(thing) not in _layers:
            return thing.__reduce_ex__(2)
        plain = object.__new__(type(thing))
        vars(plain).update(vars(thing))
        for (table, key), values in _layers[id(thing)].items():
            if table is not None:
                vars(plain)[table] = vars(plain)[table].copy()
            _put(plain, (table, key), values[None])
    return object.__new__, (type(plain),), plain.__reduce_ex__(2)[2]


def _lasting_value(target: object, place: Place) -> object:
    values = _layers.get(id(target), {}).get(place)
    return values[None] if values else _get(target, place)


def _put_lasting(target: object, place: Place, value: object) -> None:
    if values := _layers.get(id(target), {}).get(place):
        values[None] = value
    else:
        _put(target, place, value)
        if id(target) in _layers:  # its class may be new
            copyreg.dispatch_table.setdefault(type(target), _without_temporary_edits)


def _entries(target: object, table: str | None) -> dict:
    return vars(target) if table is None else vars(target)[table]


def _get(target: object, place: Place) -> object:
    table, key = place
    if key == "__class__":
        return type(target).__bases__[0] if _is_parametrized(target) else type(target)
    return _entries(target, table).get(key, _ABSENT)


def _put(target: object, place: Place, value: Any) -> None:
    table, key = place
    entries = _entries(target, table)
    if key == "__class__":
        if _is_parametrized(target):
            value = type(type(target).__name__, (value,), dict(vars(type(target))))
        target.__class__ = value
    elif value is _ABSENT:
        entries.pop(key, None)
    else:
        entries[key] = value


def _is_parametrized(target: object) -> bool:
    """Then its class is a subclass made for it, which holds the properties."""
    return isinstance(target, nn.Module) and parametrize.is_parametrized(target)


def _is_same(one: object, other: object) -> bool:
    return one is other or (isinstance(one, str) and one == other)


def _refill(table: dict, entries: dict) -> None:
    if list(map(id, (*table, *table.values()))) != list(map(id, (*entries, *entries.values()))):
        table.clear()
        table.update(entries)


def _overwrite(tensor: Tensor, values: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(values)
