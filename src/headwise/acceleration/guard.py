"""Tell, in microseconds, whether modules are as they were, and whether a call needs their own code."""

from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor, nn

from headwise.acceleration.matrices import is_packable, is_packed_table
from headwise.backends.call import is_transformed
from headwise.backends.cpu import core
from headwise.backends.routing import allows_core
from headwise.models.edits import is_hooked, is_in_use, lasting_attribute
from headwise.models.quantized import is_quantized, settle
from headwise.models.stock_code import StockCode
from headwise.models.writes import WeightGuard

TRAINING = "it is in training mode"
GRADIENTS = "gradients were needed: call it under torch.no_grad() or torch.inference_mode()"
HOOKED = "a hook, a gate or a recording needs its modules to run"

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"_parameters", "_modules", "_buffers"}
_GLOBAL_HOOKS = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks


class Guard:
    """Of one method of a module, and of the modules inside it whose work an engine relies on or takes over.

    It follows their attributes, classes, code and configs, and where their weights lie.
    """

    def __init__(self, module: nn.Module, method: str, inner: Sequence[nn.Module], *, own_code: bool = False) -> None:
        self._modules, self._inner = (module, *inner), inner
        self.weights = [weight for each in self._modules for weight in _weights_of(each)]
        buffers = [buffer for each in self._modules for buffer in each.buffers(recurse=False)]
        self._quantized = list(filter(is_quantized, self.weights))
        self._tensors = (*(weight for weight in self.weights if not is_quantized(weight)), *buffers)
        self._values = WeightGuard([])
        # Rotary frequencies and the like are so small that they are hashed at each check.
        self._constants = [each for each in buffers if each.ndim < 2 and is_packable(each)]
        self._code = StockCode(own_code=own_code)
        self._code.follow(module, method)
        for each in inner:
            self._code.follow(each, "forward", "__call__")
        self._hooks = [table for each in inner for table in (each._forward_hooks, each._forward_pre_hooks)]
        self._hook_owners = [each for each in inner for _ in range(2)]
        self._hooks += _GLOBAL_HOOKS if inner else ()
        self._is_training = any(each.training for each in self._modules)
        self.take_snapshot()

    def take_snapshot(self) -> None:
        configs = {id(config): config for each in self._modules for config in _configs_of(each)}
        self._objects = (*self._modules, *configs.values())
        self._tables = (*(table for each in self._modules for table in _tables_of(each)), *map(vars, configs.values()))
        # While these live, nothing new can have the address of what it replaces.
        self._held, self._classes = [tuple(table.values()) for table in self._tables], list(map(type, self._objects))
        self._places = core.native.fingerprint((), self._objects, self._tensors)
        self._lists = [value for config in configs.values() for value in vars(config).values() if type(value) is list]
        self._contents = list(map(list, self._lists)), list(map(core.native.digest, self._constants))
        self._fingerprint = core.native.fingerprint(self._tables, self._objects, self._tensors)

    def follow_values(self, read_in_place: Sequence[nn.Module]) -> None:
        """From now on, a write to a weight is a change. A table that is read where it lies is left out."""
        owners = [each for each in self._modules if each not in read_in_place or is_packed_table(each)]
        weights = [weight for each in owners for weight in _weights_of(each) if not is_quantized(weight)]
        self._values = WeightGuard(weights)
        self.take_snapshot()  # a weight may have moved out of its file

    def holds(self) -> bool:
        if (fingerprint := core.native.fingerprint(self._tables, self._objects, self._tensors)) != self._fingerprint:
            # What an edit changed may all be back in place.
            is_back = all(map(_is_same, (tuple(table.values()) for table in self._tables), self._held))
            if not is_back or core.native.fingerprint((), self._objects, self._tensors) != self._places:
                return False
            self._fingerprint = fingerprint
        if (self._lists or self._constants) and self._read_contents() != self._contents:
            return False
        return self._code.holds() and self._values.holds() and (not self._quantized or settle(self._quantized))

    def _read_contents(self) -> tuple[list[list], list[int]]:
        return self._lists, list(map(core.native.digest, self._constants))

    def foreign_code(self) -> str | None:
        forwards = filter(None, (lasting_attribute(each, "forward") for each in self._inner))
        if not all(hasattr(type(forward), "is_fast_path") for forward in forwards):
            return "the forward of a module in it has been replaced"
        return self._code.replaced and f"{self._code.replaced} is not its library's own"

    def hashed_weights(self) -> list[Tensor]:
        return self._values.hashed_weights()

    def obstacle(self) -> str | None:
        """Why the modules themselves must run, whatever the call."""
        if self._is_training:
            return TRAINING
        if any(self._hooks) and is_hooked(compress(self._hook_owners, self._hooks)):
            return HOOKED
        return None

    def is_being_watched(self) -> bool:
        """Whether an open edit has hooked a module. That ends, so it may be asked of a guard that no longer holds."""
        return any(self._hooks) and is_hooked(filter(is_in_use, compress(self._hook_owners, self._hooks)))

    def needs_gradients(self) -> bool:
        return torch.is_grad_enabled() and any(weight.requires_grad for weight in self.weights)


def context_obstacle() -> str | None:
    """Why this thread must use PyTorch's operations just now. The caller has ruled out torch.compile."""
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled("cpu"):
        return "autocast was on"
    if torch._C._len_torch_dispatch_stack() or torch._C._is_tracing() or is_transformed():
        return "it was being traced or transformed"
    return core.absence if allows_core() else "use_backend chose another backend"


def _is_same(one: object, other: object) -> bool:
    if one is not other and type(one) is tuple and type(other) is tuple:
        return len(one) == len(other) and all(map(_is_same, one, other))
    return one is other


def _weights_of(module: nn.Module) -> list[Tensor]:
    """A frozen weight or bias may be a buffer or a plain attribute."""
    others = [table.get(name) for table in (module._buffers, vars(module)) for name in ("weight", "bias")]
    return [*module.parameters(recurse=False), *(each for each in others if isinstance(each, Tensor))]


def _tables_of(module: nn.Module) -> list[dict]:
    """Its attributes, parameters and children, and any dict of settings, such as LoRA's scales."""
    attributes = vars(module)
    inner = [value for name, value in attributes.items() if isinstance(value, dict) and name not in _BOOKKEEPING]
    # An empty dict is left out for speed: a module computes with no child or parameter that its class knows nothing of.
    return [attributes, *filter(None, inner)]


def _configs_of(module: nn.Module) -> list[object]:
    config = vars(module).get("config")
    return [each for each in (config, getattr(config, "real", None)) if hasattr(each, "__dict__")]
