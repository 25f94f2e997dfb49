"""Open a folder or a hub name as a pipeline: sentence-transformers builds it, around a model that we load."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from torch import nn

from headwise.checkpoints.networks import Device, Dtype, load_network, parse_device, quiet_transformers, saved_class
from headwise.checkpoints.pipeline_files import MODULES_FILE, POOLING_FOLDER, listed_modules
from headwise.checkpoints.sources import explaining_failure, folder_of, read_config
from headwise.models.adapters.sentence import ENCODER_ALONE, SAVED_KINDS, reads_encoder_alone
from headwise.models.patching import patch
from headwise.models.tasks import auto_classes
from headwise.support.extras import require

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_AUTO_CLASSES = {
    "feature-extraction": "AutoModel",
    "sequence-classification": "AutoModelForSequenceClassification",
    "text-generation": "AutoModelForCausalLM",
    "fill-mask": "AutoModelForMaskedLM",
}


def load_pipeline(name: str, described: str | None, device: Device, dtype: Dtype | None) -> Any:
    """`described` names the library's class that the folder is for, if it says. No code from the folder runs."""
    kind = _kind_to_build(name, described)
    library = require("sentence_transformers", "sentence-transformers")
    stock = library.base.modules.Transformer
    openers = {each: _opener(each, device, dtype) for each in (stock, library.sparse_encoder.modules.MLMTransformer)}
    opener, pipeline_class = openers[stock], getattr(library, kind)
    options = {"device": str(parse_device(device)), "local_files_only": Path(name).is_dir()}
    with quiet_transformers(), explaining_failure(name):
        if listed := listed_modules(name):
            classes = {ENCODER_ALONE: opener}
            inside_routers = [f"{each.__module__}.{each.__name__}" for each in openers]  # they have lists of their own
            for path in {*inside_routers, *(path for path, _ in listed)} - {ENCODER_ALONE}:
                if (found := library.util.import_module_class(path, name)) in openers:
                    classes[path] = openers[found]
            pipeline = pipeline_class._load_with_module_classes(name, classes, **options)
            del pipeline._module_classes
        else:
            pipeline = pipeline_class(modules=_implied_modules(library, opener, name, kind), **options)
    for module in pipeline.modules():
        if type(module) in openers.values():
            module.__class__ = type(module).__bases__[0]  # saving writes the name of its class
    return patch(pipeline.eval())


def _kind_to_build(name: str, described: str | None) -> str:
    if described in SAVED_KINDS:
        return described
    with explaining_failure(name):
        if saved_class(read_config(name)).__name__.endswith("ForSequenceClassification"):
            return "CrossEncoder"  # which needs no other module
        cause = f"it is a {described}" if described else f"it has no {MODULES_FILE} to say how it pools"
        raise ValueError(f'{cause}, so headwise cannot open it as a pipeline. Pass library="transformers"')


def _opener(stock: type, device: Device, dtype: Dtype | None) -> Any:
    """The library's Transformer module, which has no public way to take a ready model."""

    def place(name: str, options: dict[str, Any]) -> str:
        return str(folder_of(name, options["subfolder"])) if options.get("subfolder") else name

    class Opener(stock):
        def _load_config(self, name: str, backend: str, options: dict[str, Any]) -> tuple["PreTrainedConfig", bool]:
            read_config(place(name, options))  # for its checks
            return super()._load_config(name, backend, options | {"trust_remote_code": False})

        def _load_model(
            self, name: str, task: str, config: "PreTrainedConfig", *_: object, **options: Any
        ) -> nn.Module:
            return load_network(place(name, options), device, dtype, config=config, kind=_class_for(task, config))

    return Opener


def _class_for(task: str, config: "PreTrainedConfig") -> "type[PreTrainedModel]":
    """The pipeline's task decides, since an embedder's config may name a class whose head it never had."""
    known = auto_classes(config)
    kinds = known.get(_AUTO_CLASSES.get(task, ""), ())
    if task == "feature-extraction" and reads_encoder_alone(config):
        kinds = known.get("AutoModelForTextEncoding", kinds)
    if not kinds:
        raise ValueError(
            f"its {config.model_type} model is set up for {task!r}, which headwise cannot open: open it with "
            "sentence-transformers, and give that to headwise's functions"
        )
    return cast("type[PreTrainedModel]", max(kinds, key=lambda kind: kind is saved_class(config)))


def _implied_modules(library: Any, opener: Any, name: str, kind: str) -> list[nn.Module]:
    """What a folder with no list of modules stands for."""
    safe = {"processor_kwargs": {"trust_remote_code": False}}
    if kind == "CrossEncoder":
        return [opener(name, transformer_task="sequence-classification", **safe)]
    first, pooling = opener(name, **safe), library.sentence_transformer.modules.Pooling
    width = {"embedding_dimension": first.get_embedding_dimension()}
    return [first, pooling.load(name, subfolder=POOLING_FOLDER, init_defaults=width)]
