"""Keep the modules that stored pickles name importable after they are gone."""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType

# The name in a pickle, and today's name. If the old module still exists, leave an alias in it instead of a row here.
MOVED = {
    "headwise.acceleration.encoder.FirstTokenReader": "headwise.acceleration.fast_path.FastPath",
    "headwise.acceleration.encoder.FusedEncoder": "headwise.acceleration.fast_path.FastPath",
    "headwise.acceleration.layers.PackedFeedForward": "headwise.acceleration.fast_path.FastPath",
    "headwise.acceleration.layers.PackedInputs": "headwise.acceleration.fast_path.FastPath",
    "headwise.acceleration.layers.PackedLinear": "headwise.acceleration.fast_path.FastPath",
    "headwise.acceleration.layers.RoundedEmbedding": "headwise.acceleration.fast_path.FastPath",
    "headwise.models.adapter.EmptiedProjection": "headwise.models.adapters.pruned.EmptiedProjection",
    "headwise.models.adapter.StandInConfig": "headwise.models.adapters.pruned.PrunedConfig",
    "headwise.models.checkpoints.load": "headwise.checkpoints.loading.load",
    "headwise.models.checkpoints.save": "headwise.checkpoints.saving.save",
    "headwise.models.quirks._switch_back": "headwise.models.patching._stay_patched",
    "headwise.models.stub.PrunedModel": "headwise.checkpoints.stub.PrunedModel",
    "headwise.pruning.compress.compress": "headwise.compression.compress.compress",
    "headwise.pruning.compression.Compression": "headwise.compression.report.CompressionReport",
    "headwise.pruning.compression.Point": "headwise.compression.report.Point",
    "headwise.pruning.compression.Sublayer": "headwise.compression.report.Sublayer",
    "headwise.pruning.prune.prune": "headwise.compression.prune.prune",
    "headwise.pruning.report.Change": "headwise.compression.report.Change",
    "headwise.pruning.report.Report": "headwise.compression.report.PruningReport",
}

_OLD_PACKAGES = ("headwise.pruning",)


def keep_old_names() -> None:
    """Python looks in `sys.modules` again once it has imported a module's package, so no import hook is needed."""
    for name in {*_OLD_PACKAGES, *(old.rpartition(".")[0] for old in MOVED)}:
        module = sys.modules[name] = ModuleType(name)
        vars(module)["__getattr__"] = partial(_find, name)


def _find(module: str, name: str) -> object:
    if (new := MOVED.get(f"{module}.{name}")) is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    home, _, name = new.rpartition(".")
    return getattr(import_module(home), name)
