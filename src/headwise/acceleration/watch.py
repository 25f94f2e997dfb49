"""Tell, in microseconds, whether modules are as they were and whether a call needs their own code."""

from collections.abc import Iterable
from functools import cache
from itertools import compress
from threading import Lock
from weakref import WeakSet

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from headwise.backends.call import is_transformed
from headwise.backends.cpu import core
from headwise.backends.routing import allows_core
from headwise.models.edits import is_hooked

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"_parameters", "_modules", "_buffers"}
_GLOBAL_HOOKS = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
_SNAPSHOTS: WeakSet["Snapshot"] = WeakSet()
_LOCK = Lock()


@cache
def _follow_optimizers() -> None:
    """A fused optimizer is the one in-place operation that leaves a tensor's version as it was."""

    def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if stepped := {id(each) for group in optimizer.param_groups if group.get("fused") for each in group["params"]}:
            with _LOCK:
                for snapshot in _SNAPSHOTS:
                    if not stepped.isdisjoint(map(id, snapshot.tensors)):
                        snapshot.stamp = None

    register_optimizer_step_post_hook(after_step)


class Snapshot:
    """The objects in some dicts, and the contents of some tensors."""

    def __init__(self, tables: Iterable[dict], tensors: Iterable[torch.Tensor]) -> None:
        self.tables, self.tensors = tuple(tables), tuple(tensors)
        # While these live, nothing new can have the address of what it replaces.
        self._held = [tuple(table.values()) for table in self.tables], [tensor.data for tensor in self.tensors]
        self.stamp: int | None = core.native.fingerprint(self.tables, self.tensors)
        with _LOCK:
            _follow_optimizers()
            _SNAPSHOTS.add(self)

    def holds(self) -> bool:
        return core.native.fingerprint(self.tables, self.tensors) == self.stamp


def tables_of(module: nn.Module) -> list[dict]:
    """Its attributes, parameters and children, and any dict of settings, such as LoRA's scales."""
    attributes = vars(module)
    inner = [value for name, value in attributes.items() if isinstance(value, dict) and name not in _BOOKKEEPING]
    # An empty dict is left out for speed: a module computes with no child or parameter that its class knows nothing of.
    return [attributes, *filter(None, inner)]


class Watch(Snapshot):
    """Of a module that a shortcut stands in for, and of those inside it that the shortcut never calls."""

    def __init__(self, module: nn.Module, passed_over: Iterable[nn.Module]) -> None:
        self._passed_over = inner = tuple(passed_over)
        tables = [table for each in (module, *inner) for table in tables_of(each)]
        tables += [vars(module.config)] if hasattr(vars(module).get("config"), "__dict__") else []
        super().__init__(tables, [weight for each in (module, *inner) for weight in each.parameters(recurse=False)])
        self._hooks = [table for each in inner for table in (each._forward_hooks, each._forward_pre_hooks)]
        self._hook_owners = [each for each in inner for _ in range(2)]
        self._hooks += _GLOBAL_HOOKS if inner else ()
        self._is_training = module.training or any(each.training for each in inner)

    def obstacle(self) -> str | None:
        """Why the modules themselves must run, whatever the call."""
        if self._is_training:
            return "it is in training mode"
        if any(self._hooks) and is_hooked(compress(self._hook_owners, self._hooks)):
            return "a hook, a gate or a recording needs its modules to run"
        return None

    def needs_gradients(self) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.tensors)


def context_obstacle() -> str | None:
    """Why this thread must use PyTorch's operations just now. The caller has ruled out torch.compile."""
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled("cpu"):
        return "autocast was on"
    if torch._C._len_torch_dispatch_stack() or torch._C._is_tracing() or is_transformed():
        return "it was being traced or transformed"
    return None if allows_core() else "use_backend chose another backend"
