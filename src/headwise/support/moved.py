"""Keep the names that earlier releases wrote into pickles importable, wherever their code lives now."""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

# The name in a pickle, and what now stands for it. Rows are never removed. Each leads straight to today's name.
MOVED = {
    "headwise.acceleration.encoder.FirstTokenReader": "headwise.acceleration.fast_path.FastPath",
    "headwise.acceleration.encoder.FusedEncoder": "headwise.acceleration.fast_path.FastPath",
    "headwise.acceleration.layers.PackedFeedForward": "headwise.acceleration.fast_path.FastPath",
    "headwise.acceleration.layers.PackedInputs": "headwise.acceleration.fast_path.FastPath",
    "headwise.acceleration.layers.PackedLinear": "headwise.acceleration.fast_path.FastPath",
    "headwise.acceleration.layers.RoundedEmbedding": "headwise.acceleration.fast_path.FastPath",
    "headwise.analysis.roles.DESCRIPTIONS": "headwise.analysis.roles.detectors.DESCRIPTIONS",
    "headwise.analysis.roles.Roles": "headwise.analysis.roles.result.Roles",
    "headwise.analysis.roles.find_roles": "headwise.analysis.roles.find.find_roles",
    "headwise.models.adapter.EmptiedProjection": "headwise.models.adapters.pruned.EmptiedProjection",
    "headwise.models.adapter.StandInConfig": "headwise.models.adapters.pruned.StandInConfig",
    "headwise.analysis.stitching.Tape": "headwise.analysis.stitching.History",
    "headwise.models.checkpoints.load": "headwise.checkpoints.saving.load",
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

_OLD_MODULES = {name.rpartition(".")[0] for name in MOVED}
_OLD_PACKAGES = {"headwise.pruning"}


class MovedNames:
    """An import hook. It gives each module in the table its former names, and stands in for one that is gone."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in _OLD_PACKAGES:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        if name not in _OLD_MODULES:
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, self)  # type: ignore[arg-type]
        spec.loader.create_module = self.create_module  # type: ignore[union-attr, method-assign]
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module = ModuleType(spec.name)
        vars(module)["__getattr__"] = partial(_find, spec.name)
        return module

    def exec_module(self, module: ModuleType) -> None:
        """A module that is gone has no code."""


def _find(module: str, name: str) -> object:
    if (new := MOVED.get(f"{module}.{name}")) is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    home, _, name = new.rpartition(".")
    return getattr(import_module(home), name)


def keep_old_names() -> None:
    sys.meta_path.insert(0, MovedNames())
