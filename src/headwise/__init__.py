"""Fast multi-head attention whose heads can be seen, scored and pruned."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from headwise.support.moved import keep_old_names as _keep_old_names

if TYPE_CHECKING:
    from headwise import masks as masks
    from headwise.acceleration.accelerate import accelerate as accelerate
    from headwise.acceleration.report import explain_model as explain_model
    from headwise.analysis.causes.attribution import attribute_logits as attribute_logits
    from headwise.analysis.causes.trace import trace_heads as trace_heads
    from headwise.analysis.importance import score_heads as score_heads
    from headwise.analysis.recording import record as record
    from headwise.analysis.roles.find import find_roles as find_roles
    from headwise.backends.routing import use_backend as use_backend
    from headwise.checkpoints.loading import load as load
    from headwise.checkpoints.saving import save as save
    from headwise.checkpoints.stub import PrunedModel as PrunedModel
    from headwise.compression.caches.prune_cache import prune_cache as prune_cache
    from headwise.compression.compress import compress as compress
    from headwise.compression.prune import prune as prune
    from headwise.functional import additive_attention as additive_attention
    from headwise.functional import attention as attention
    from headwise.functional import attention_stats as attention_stats
    from headwise.functional import attention_weights as attention_weights
    from headwise.functional import explain as explain
    from headwise.models.gates import gate_heads as gate_heads
    from headwise.models.gates import replace_heads as replace_heads
    from headwise.models.heads import list_heads as list_heads
    from headwise.models.names import Head as Head
    from headwise.models.patching import patch as patch
    from headwise.models.patching import unpatch as unpatch
    from headwise.models.removal import remove_heads as remove_heads
    from headwise.nn.cache import KVCache as KVCache
    from headwise.nn.layer import MultiHeadAttention as MultiHeadAttention
    from headwise.nn.rotary import Rotary as Rotary
    from headwise.viewer.view import view as view

__version__ = "0.1.0"

# Names load on first use, so that `headwise --help` and `headwise.mlx` start without torch.
_HOMES = {
    "Head": "models.names",
    "KVCache": "nn.cache",
    "MultiHeadAttention": "nn.layer",
    "PrunedModel": "checkpoints.stub",
    "Rotary": "nn.rotary",
    "accelerate": "acceleration.accelerate",
    "additive_attention": "functional",
    "attention": "functional",
    "attention_stats": "functional",
    "attention_weights": "functional",
    "attribute_logits": "analysis.causes.attribution",
    "compress": "compression.compress",
    "explain": "functional",
    "explain_model": "acceleration.report",
    "find_roles": "analysis.roles.find",
    "gate_heads": "models.gates",
    "list_heads": "models.heads",
    "load": "checkpoints.loading",
    "patch": "models.patching",
    "prune": "compression.prune",
    "prune_cache": "compression.caches.prune_cache",
    "record": "analysis.recording",
    "remove_heads": "models.removal",
    "replace_heads": "models.gates",
    "save": "checkpoints.saving",
    "score_heads": "analysis.importance",
    "trace_heads": "analysis.causes.trace",
    "unpatch": "models.patching",
    "use_backend": "backends.routing",
    "view": "viewer.view",
}
_SUBMODULES = ("masks", "compat", "mlx", "distributed")

if not TYPE_CHECKING:  # type checkers cannot read a computed list, and go by the imports above
    __all__ = sorted([*_HOMES, "masks"])

_keep_old_names()


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"headwise.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'headwise' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"headwise.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*_HOMES, "masks", "__version__"]
