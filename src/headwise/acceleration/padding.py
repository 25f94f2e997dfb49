"""Tell a fused stack when the code that called it is known to read only some positions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import nn

from headwise.acceleration.engine import Engine, Materials
from headwise.acceleration.packing import Unsupported
from headwise.models.adapters import sentence
from headwise.models.adapters.base_models import decoder_of, task_head_of, wrapped_encoder
from headwise.models.adapters.model_layouts import LastToken, Reads
from headwise.models.edits import is_hooked
from headwise.models.stock_code import classes_built_by

_reading: ContextVar[dict[nn.Module, Reads] | None] = ContextVar("reading", default=None)


def positions_read(encoder: nn.Module) -> Reads | None:
    """What the caller reads of the stack's last state, or None. It holds for one call: a hook may make another."""
    return (_reading.get() or {}).pop(encoder, None)


@contextmanager
def reading(encoders: Sequence[nn.Module], reads: Reads) -> Iterator[None]:
    """For the next call of each. It raises Unsupported where something else would see their states."""
    if is_hooked(encoders) or not all(hasattr(each.forward, "is_fast_path") for each in encoders):
        raise Unsupported("a hook or a wrapper sees its encoder's output")
    token = _reading.set(dict.fromkeys(encoders, reads))
    try:
        yield
    finally:
        _reading.reset(token)


class Pooling(Engine):
    """Runs the module's own code, which turns the states of its `encoders` into one vector for each text."""

    reads: Reads
    encoders: list[nn.Module]
    _original: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self.reads, args, kwargs)

    def _run(self, reads: Reads, args: tuple, kwargs: dict[str, Any]) -> Any:
        with reading(self.encoders, reads):
            return self._original(*args, **kwargs)


class PoolingTaskHead(Pooling):
    """For a family's own classifier."""

    def __init__(self, module: Any, materials: Materials) -> None:
        head = task_head_of(module)
        if head is None or (reads := head.reads(module)) is None:
            raise Unsupported("its head reads padded positions")
        own = (nn.Linear,) if isinstance(reads, LastToken) else classes_built_by(type(module))
        if not all(isinstance(part, own) or _is_peft_wrapper(part) for part in self.inner_modules(module)):
            raise Unsupported("its head is not the family's own")
        self.reads, self.encoders, self._original = reads, [module.base_model], materials.original

    @staticmethod
    def inner_modules(module: nn.Module) -> Sequence[nn.Module]:
        head = task_head_of(module)
        part: Any = getattr(module, head.pooler, None) if head and head.pooler else None
        if _is_peft_wrapper(part):
            return [part, part.original_module, *part.modules_to_save.values()]
        return [part] if isinstance(part, nn.Module) else []


class LanguageModelHead(Pooling):
    """For a family's own language model, which reads only the slots whose logits it keeps."""

    def __init__(self, module: Any, materials: Materials) -> None:
        decoder = decoder_of(module)
        layers = [stack.output_layer for stack in materials.structure().stacks if stack.model is decoder]
        if decoder is None or len(layers) != 1 or layers[0] is None:
            raise Unsupported("it is not laid out as its family is")
        self.output_layer, self.encoders, self._original = layers[0], [decoder], materials.original

    @staticmethod
    def inner_modules(module: nn.Module) -> Sequence[nn.Module]:
        return [each for each in dict.fromkeys([*module.children(), decoder_of(module)]) if each is not None]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if type(count := kwargs.get("logits_to_keep")) is not int or count < 1:
            raise Unsupported("it keeps all logits")
        return self._run(count, args, kwargs)


class PoolingPipeline(Pooling):
    """For the forward of a pipeline, which also returns the tokens' states. Only some callers throw those away."""

    reads: Reads = "tokens"

    def __init__(self, module: nn.Module, materials: Materials) -> None:
        if not (sentence.pools_real_tokens(module) and sentence.gives_pooled_output(module, (), {})):
            raise Unsupported("its own code or a module of its pipeline may read padded positions")
        self.encoders = list(map(wrapped_encoder, sentence.networks_of(module)))
        self._original, self._module = materials.original, module

    @staticmethod
    def inner_modules(module: nn.Module) -> Sequence[nn.Module]:
        wrappers = [each for each in sentence.networks_of(module) if wrapped_encoder(each) is not each]
        return [*sentence.steps_of(module), *wrappers]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not sentence.is_pooled_output_wanted.get() or is_hooked([self._module]):
            raise Unsupported("its caller may read the tokens' states")
        return super().__call__(*args, **kwargs)


def _is_peft_wrapper(module: object) -> bool:
    """It runs the original head, or a copy that is being tuned."""
    return (type(module).__module__, type(module).__name__) == ("peft.utils.other", "ModulesToSaveWrapper")
