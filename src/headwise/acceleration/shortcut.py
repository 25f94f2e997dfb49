"""What stands in for a module's method: native code while that gives the same answer, and the method otherwise."""

import threading
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from headwise.acceleration.packing import Packer, Unfit, check_weights
from headwise.acceleration.watch import Watch, context_obstacle
from headwise.backends.cpu import core
from headwise.models.edits import lasting_attribute

Engine = TypeVar("Engine")

# What the core raises for arguments that it does not take. The module then converts them, or raises its usual error.
REFUSALS = (TypeError, ValueError, IndexError, BufferError)
GRADIENTS = "gradients were needed: call it under torch.no_grad() or torch.inference_mode()"

_building = threading.RLock()


class Plan(Generic[Engine]):
    """What was made for modules in one state."""

    def __init__(self, watch: Watch) -> None:
        self.watch = watch
        self.engine: Engine | None = None
        self.unfit: str | None = None


class StandIn:
    """An attribute of a module, in the place of a method. A copy or a pickle of it has only its public attributes."""

    is_shortcut = True  # so that a copy made for measuring leaves it out
    method = "forward"

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def original(self, *args: object, **kwargs: object) -> Any:
        return getattr(type(self.module), self.method)(self.module, *args, **kwargs)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    # Libraries read a forward's signature to learn which arguments the model takes.

    @property
    def __wrapped__(self) -> Callable:
        return MethodType(getattr(type(self.module), self.method), self.module)

    def __getattr__(self, name: str) -> object:
        if name not in ("__name__", "__qualname__", "__code__", "__globals__", "__annotations__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)


class Shortcut(StandIn, Generic[Engine]):
    """It packs again whatever has changed, at the first call that it can serve."""

    path = "packed"

    _plan: Plan[Engine] | None = None
    _packer: Packer | None = None
    detour: str | None = None  # why the last call took the module's own code

    def build(self, packer: Packer) -> Engine:
        """Raises Unfit if it cannot."""
        raise NotImplementedError

    def passed_over(self) -> Iterable[nn.Module]:
        """The modules that are not called while the engine runs."""
        return ()

    def engine(self) -> Engine | None:
        """What may serve a call just now."""
        if torch.compiler.is_compiling():
            return None
        detour = "it is in training mode" if self.module.training else context_obstacle() or core.absence
        if detour is None:
            plan = self._current_plan()
            detour = plan.watch.obstacle() or (GRADIENTS if plan.watch.needs_gradients() else None)
            if detour is None:
                if plan.engine is None:
                    self._complete(plan)
                self.detour = plan.unfit
                return plan.engine
        self.detour = detour
        return None

    def prepare(self) -> str | None:
        """Pack now. Returns why the modules cannot be packed, if they cannot."""
        if core.absence is not None:
            return core.absence
        self._complete(plan := self._current_plan())
        return plan.unfit

    def obstacle(self) -> str | None:
        """Why no call would be served just now."""
        return self.prepare() or self._current_plan().watch.obstacle()

    def precision(self) -> str:
        return " and ".join(sorted(self._packer.precisions if self._packer else ())) or "float32"

    def _current_plan(self) -> Plan[Engine]:
        plan = self._plan
        if plan is None or not plan.watch.holds():
            plan = self._plan = Plan(Watch(self.module, self.passed_over()))
        return plan

    def _complete(self, plan: Plan[Engine]) -> None:
        if plan.unfit is not None:
            return
        with _building, torch.no_grad(), torch.autocast("cpu", enabled=False):
            if plan.engine is None:
                packer = Packer(self._packer)
                try:
                    check_weights(plan.watch.tensors)
                    if any(lasting_attribute(module, "forward") for module in self.passed_over()):
                        raise Unfit("the forward of a module in it has been replaced")
                    plan.engine = self.build(packer)
                except Unfit as reason:
                    plan.unfit, packer = str(reason), Packer()
                packer.close()
                self._packer = packer


def stand_ins_of(module: nn.Module) -> list[StandIn]:
    return [value for value in vars(module).values() if isinstance(value, StandIn)]
