"""The one way to change a model, for a while or until it is undone.

A module keeps the record of its own changes in one attribute, so any part of a model can be copied or restored alone.
"""

import sys
import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.nn.utils import parametrize

from headwise.compat import insist_on_being_called
from headwise.nn.observers import Observer, Pass, observed

_RECORD = "_headwise_edits"
REPLICATE = "_replicate_for_data_parallel"
# The hooks that these modules define are never removed, and act only in a pass that asks for more outputs.
_FOR_MORE_OUTPUTS = ("transformers.utils.output_capturing", "headwise.models.patching")
_ABSENT = ...  # unlike a plain sentinel, this is still the same object after pickling

Slot = tuple[str | None, str | int]  # an attribute (None, name), or an entry (table, key) in a module's hooks


class Change(NamedTuple):
    """One entry in a module's record. Stored pickles hold the first four fields."""

    config: object  # the config that was changed, or None for the module itself
    slot: Slot
    before: object
    after: object
    edit: "Edit | None" = None  # the open edit, if the change is temporary


_lock = threading.RLock()


class Edit:
    """Changes to a model, made inside a `with` block.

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

    def set(self, module: nn.Module, name: str, value: object) -> None:
        """Set a plain attribute, or "__class__"."""
        self._change(module, (None, name), value)

    def override(self, module: nn.Module, method: str, replacement: Callable) -> None:
        """Set a method that is bound to this very module."""
        self.set(module, method, replacement)
        self.set(module, REPLICATE, partial(_replica_without, method, getattr(module, REPLICATE)))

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

    def reach_compiled_code(self, module: nn.Module) -> None:
        """Have torch.compile trace its calls of `module` again. It checks for these attributes, but not for hooks."""
        if not self.lasting and _is_anything_compiled():
            method = "_call_impl" if lasting_attribute(module, "forward") else "forward"
            self.override(module, method, getattr(module, method))

    def write(self, tensor: Tensor, values: Tensor) -> None:
        """Write into a tensor. Only a failure of the block takes this back."""
        self._undo.callback(_overwrite, tensor, tensor.detach().clone())
        _overwrite(tensor, values)

    def if_undone(self, callback: Callable, *args: object) -> None:
        """For a change that is not to a module's attributes. Register this before making it."""
        self._undo.callback(callback, *args)

    def back_up(self, model: nn.Module) -> None:
        """If the block fails, also take back every assignment to the model's modules and configs, such as a cut's."""
        configs = (vars(module).get("config") for module in model.modules())
        for thing in {id(each): each for each in (*model.modules(), *configs) if hasattr(each, "__dict__")}.values():
            tables = [vars(thing), *(value for value in vars(thing).values() if isinstance(value, dict))]
            self._undo.callback(_restore, thing, type(thing), tables, list(map(dict, tables)))

    def _hook(self, module: nn.Module, table: str, hook: Callable, prepend: bool, **flags: bool) -> None:
        # A lasting hook's key is its name, so it is added only once and cannot clash with a handle after unpickling.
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
        self.reach_compiled_code(module)

    def _change(self, module: nn.Module, slot: Slot, value: object) -> None:
        # Each step's undo is registered before the step, as Ctrl-C may come between any two lines.
        with _lock:
            if not self.lasting:
                self._undo.callback(self._withdraw, module)
                for each, after in {**_copy_methods(module), slot: value}.items():
                    note(module, Change(None, each, _lasting_value(module, each), after, self))
                    _put(module, each, after)
            elif not _is_same(before := _lasting_value(module, slot), value):
                change = Change(None, slot, before, value)
                self._undo.callback(_put_lasting, module, slot, before)
                self._undo.callback(_forget, module, lambda other: other is change)
                note(module, change)
                _put_lasting(module, slot, value)

    def _withdraw(self, module: nn.Module) -> None:
        """A slot gets the value of the latest edit that is still open, or else its lasting one."""
        others = [change for change in changes(module) if change.edit not in (None, self)]
        for _, slot, before, after, edit in reversed(changes(module)):
            if edit is self and _is_same(_get(module, slot), after):
                _put(module, slot, [before, *(other.after for other in others if other.slot == slot)][-1])
        _forget(module, lambda change: change.edit is self)


class _TemporaryHook(NamedTuple):
    hook: Callable
    applies: Callable[[], bool]
    leads: bool

    def __call__(self, *args: object) -> object:
        return self.hook(*args) if self.applies() else None


def changes(module: object) -> tuple[Change, ...]:
    return vars(module).get(_RECORD, ())


def note(module: nn.Module, change: Change) -> None:
    _keep(module, [*changes(module), change])


def set_for_good(module: nn.Module, name: str, value: object) -> None:
    """Set a plain attribute, or "__class__", so that `undo` leaves it."""
    _forget(module, lambda change: change.edit is None and change.slot == (None, name))
    _put_lasting(module, (None, name), value)


def delete_for_good(module: nn.Module, *names: str) -> None:
    """Remove those of these attributes that the module itself has."""
    for name in names:
        set_for_good(module, name, _ABSENT)


def replace_config(module: nn.Module, replacement: Callable[[Any], object]) -> None:
    """Put `replacement(config)` in the place of the module's config, and of each config in its record."""
    with _lock:
        _keep(module, [c if c.config is None else c._replace(config=replacement(c.config)) for c in changes(module)])
        _put_lasting(module, (None, "config"), replacement(lasting_attribute(module, "config")))


def undo(model: nn.Module) -> None:
    """Take back every lasting edit in `model`. A value that the user has since put in the place of ours stays."""
    for module in model.modules():
        _undo(module, lambda change: change.edit is None)


def undo_attributes(module: nn.Module, names: Collection[str]) -> None:
    """Take back the lasting edits of these attributes alone."""
    _undo(module, lambda change: change.edit is None and change.slot[0] is None and change.slot[1] in names)


def _undo(module: nn.Module, is_chosen: Callable[[Change], bool]) -> None:
    with _lock:
        for config, slot, before, after, _ in filter(is_chosen, reversed(changes(module))):
            target = module if config is None else config
            if before is _ABSENT or _is_same(_lasting_value(target, slot), after):
                _put_lasting(target, slot, before)
        _forget(module, is_chosen)


def lasting_attribute(module: nn.Module, name: str) -> Any:
    """What `module` itself has under this name apart from temporary edits, or None."""
    value = _lasting_value(module, (None, name))
    return None if value is _ABSENT else value


def current_attributes(module: nn.Module) -> dict[str, Any]:
    """For a copy that keeps the temporary changes as they are now, and belongs to no open edit."""
    attributes = vars(module).copy()
    for _, name in _copy_methods(module):
        attributes.pop(str(name), None)
    lasting = tuple(change for change in attributes.pop(_RECORD, ()) if change.edit is None)
    return attributes | {_RECORD: lasting} if lasting else attributes


def is_in_use(module: nn.Module) -> bool:
    """Whether a temporary edit has changed the module."""
    return any(change.edit for change in changes(module))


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
    return hook is not insist_on_being_called and getattr(hook, "__module__", None) not in _FOR_MORE_OUTPUTS


def _is_anything_compiled() -> bool:
    compiler = sys.modules.get("torch._dynamo.convert_frame")
    return compiler is not None and bool(compiler.input_codes.seen)


def _replica_without(method: str, replicate: Callable[[], nn.Module]) -> nn.Module:
    """nn.DataParallel copies a module's attributes, and a bound method would run the original on every device."""
    vars(replica := replicate()).pop(method, None)
    return replica


def _copy_methods(module: nn.Module) -> dict[Slot, object]:
    """`copy` and `pickle` look these up on the instance. A parametrized module's own would copy everything."""
    methods: dict[Slot, object] = {(None, "__reduce_ex__"): partial(_reduce, module)}
    return methods | {(None, "__deepcopy__"): None} if _is_parametrized(module) else methods


def _reduce(module: nn.Module, protocol: int) -> tuple:
    """Take a module apart for `copy` and `pickle`, without its temporary changes."""
    plain = object.__new__(type(module))
    with _lock:
        vars(plain).update(current_attributes(module))
        for _, (table, key), before, _, edit in changes(module):
            if edit is not None:
                if table is not None:
                    vars(plain)[table] = vars(plain)[table].copy()
                _put(plain, (table, key), before)
    return object.__new__, (type(plain),), vars(plain) if _is_parametrized(plain) else plain.__getstate__()


def _keep(module: object, record: list[Change]) -> None:
    _put(module, (None, _RECORD), tuple(record) or _ABSENT)


def _forget(module: nn.Module, is_over: Callable[[Change], bool]) -> None:
    _keep(module, [change for change in changes(module) if not is_over(change)])


def _lasting_value(target: object, slot: Slot) -> object:
    hidden = [change.before for change in changes(target) if change.edit and change.slot == slot]
    return hidden[0] if hidden else _get(target, slot)


def _put_lasting(target: object, slot: Slot, value: object) -> None:
    """Under a temporary change, the value waits in the record until that ends."""
    record = changes(target)
    if any(change.edit and change.slot == slot for change in record):
        _keep(target, [each._replace(before=value) if each.edit and each.slot == slot else each for each in record])
    else:
        _put(target, slot, value)


def _entries(target: object, table: str | None) -> dict:
    return vars(target) if table is None else vars(target)[table]


def _get(target: object, slot: Slot) -> object:
    table, key = slot
    if key == "__class__":
        return type(target).__bases__[0] if _is_parametrized(target) else type(target)
    return _entries(target, table).get(key, _ABSENT)


def _put(target: object, slot: Slot, value: Any) -> None:
    table, key = slot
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
    """torch gives such a module a subclass of its own, which holds the parametrized weights as properties."""
    return isinstance(target, nn.Module) and parametrize.is_parametrized(target)


def _is_same(one: object, other: object) -> bool:
    return one is other or (isinstance(one, str) and one == other)


def _restore(thing: object, kind: type, tables: list[dict], copies: list[dict]) -> None:
    for table, entries in zip(tables, copies, strict=True):
        if list(map(id, (*table, *table.values()))) != list(map(id, (*entries, *entries.values()))):
            table.clear()
            table.update(entries)
    object.__setattr__(thing, "__class__", kind)


def _overwrite(tensor: Tensor, values: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(values)
