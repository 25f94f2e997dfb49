"""Pipelines: sentence-transformers' embedders and rerankers, each a transformers model among that library's modules."""

import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal

import torch
from torch import Tensor, nn

from headwise.models.edits import set_for_good
from headwise.models.stock_code import class_defining, stock_method

Role = Literal["query", "passage"]

KINDS = ("SentenceTransformer", "CrossEncoder")
SAVED_KINDS = (*KINDS, "SparseEncoder", "MultiVectorEncoder")  # the last two are saved and opened, but not measured
_ENTRIES = ("encode", "predict")  # the method that serves each kind
# The library still reads the names that each family's settings once had.
NETWORK_SETTINGS_FILES = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
ENCODER_ALONE = "headwise.checkpoints.t5_encoder.Transformer"  # our module for a model that `reads_encoder_alone`
PROMPT_LENGTH = "prompt_length"
SETTINGS = (PROMPT_LENGTH, "task", "modality", "logits_to_keep")  # features that hold for a whole batch

# The library's name for each role, and those under which its encode_query and encode_document seek a prompt.
_ROLES = {"query": ("query", ("query",)), "passage": ("document", ("document", "passage", "corpus"))}

# The library's modules that read the tokens' states only through the attention mask, or not at all.
_POOLING_STEPS = ("Transformer", "Router", "Pooling", "Dense", "Normalize", "LayerNorm", "Dropout")

is_pooled_output_wanted: ContextVar[bool] = ContextVar("is_pooled_output_wanted", default=False)


def kind_of(model: object) -> str | None:
    """Which of KINDS this is, if any."""
    library = sys.modules.get("sentence_transformers")
    return next((kind for kind in KINDS if isinstance(model, getattr(library, kind, ()))), None)


def is_pipeline(model: object) -> bool:
    return kind_of(model) is not None


def is_saved_whole(model: object) -> bool:
    """Whether it is of one of SAVED_KINDS."""
    library = sys.modules.get("sentence_transformers")
    return any(isinstance(model, getattr(library, kind, ())) for kind in SAVED_KINDS)


def network_of(model: Any) -> Any:
    """The transformers model in a pipeline. Any other model is its own."""
    network = model.transformers_model if is_pipeline(model) else None
    return model if network is None else network


def pipeline_being_opened() -> nn.Module | None:
    """The pipeline whose constructor is loading a model on this thread. The library gives that model no way to ask."""
    return next(filter(is_pipeline, (names.get("self") for names in _calls_of("__init__"))), None)


def folder_being_saved() -> Path | None:
    """That of the pipeline which is saving its modules on this thread. It tells each only of its own subfolder."""
    calls = (names for names in _calls_of("save") if is_saved_whole(names.get("self")) and "path" in names)
    return next((Path(names["path"]) for names in calls), None)


def list_as_encoder_alone() -> None:
    """Make a pipeline that is saving a model on this thread name ENCODER_ALONE as the class of that model's module."""
    for names in _calls_of("save"):
        step = names.get("self")
        kind = _step_name(step) if isinstance(step, nn.Module) else ""
        if kind == "Router" and "model_types" in names:  # it has already noted its modules' classes
            names["model_types"][names["model_id"]] = ENCODER_ALONE
        elif kind == "Transformer" and type(step) is resolve_name(ENCODER_ALONE).__base__:
            step.__class__ = resolve_name(ENCODER_ALONE)


def _calls_of(function: str) -> list[dict[str, Any]]:
    """The local names in each call of that name that is under way on this thread, innermost first."""
    return [frame.f_locals for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == function]


def entry_of(pipeline: nn.Module) -> str:
    return _ENTRIES[KINDS.index(str(kind_of(pipeline)))]


def steps_of(pipeline: nn.Module) -> list[nn.Module]:
    """Its own modules, and those of its routes with what lists them. What is inside a step is left out."""
    steps = list(pipeline.children())
    for step in steps:
        if type(step) in (nn.ModuleDict, nn.Sequential) or _step_name(step) == "Router":
            steps += step.children()
    return steps


def networks_of(pipeline: nn.Module) -> list[Any]:
    return [step.model for step in steps_of(pipeline) if _step_name(step) == "Transformer"]


def pools_real_tokens(pipeline: nn.Module) -> bool:
    """Whether only the library's Pooling reads the tokens' states."""
    steps = [step for step in steps_of(pipeline) if type(step) not in (nn.ModuleDict, nn.Sequential)]
    return all(
        _step_name(step) in _POOLING_STEPS
        and getattr(step, "module_input_name", "sentence_embedding") == "sentence_embedding"
        and (_step_name(step) != "Transformer" or step.module_output_name == "token_embeddings")
        for step in steps
    )


def gives_pooled_output(pipeline: nn.Module, args: tuple[object, ...], kwargs: Mapping[str, object]) -> bool:
    """Whether this call of `encode` or `predict` is the library's own, and returns no token's state."""
    name = entry_of(pipeline)
    if (entry := stock_method(class_defining(type(pipeline), name), name)) is None:
        return False
    arguments = dict(zip(entry.__code__.co_varnames[1:], args, strict=False), **kwargs)
    return arguments.get("output_value", "sentence_embedding") == "sentence_embedding"


@contextmanager
def wanting_pooled_output(is_wanted: bool = True) -> Iterator[None]:
    """Within this, whoever calls a pipeline reads no padded position of the tokens' states that it returns."""
    token = is_pooled_output_wanted.set(is_wanted)
    try:
        yield
    finally:
        is_pooled_output_wanted.reset(token)


def _step_name(step: nn.Module) -> str:
    """Of the library's class whose forward it runs."""
    kind = class_defining(type(step), "forward")
    return kind.__name__ if kind.__module__.startswith("sentence_transformers.") else ""


def reads_encoder_alone(config: object) -> bool:
    """Of T5 and its kin, an embedder takes only the encoder."""
    return hasattr(config, "num_decoder_layers")


def has_routes(model: nn.Module) -> bool:
    """Whether a Router sends queries and passages through different modules."""
    return is_pipeline(model) and any(len(getattr(module, "sub_modules", ())) > 1 for module in model.modules())


def prompt_of(model: Any, role: Role | None = None) -> str:
    """What the library puts before a text. With no role, that is what `encode` and `predict` use."""
    if not is_pipeline(model):
        return ""
    names = _ROLES[role][1] if role else ()
    return model.prompts.get(next((name for name in names if name in model.prompts), model.default_prompt_name)) or ""


def pipeline_row(
    model: Any, text: str, pair: str | None = None, role: Role | None = None, max_length: int | None = None
) -> dict[str, Any] | None:
    """One example as the library prepares it: lists of ids, and SETTINGS. None if the model is no pipeline."""
    if not is_pipeline(model):
        return None
    role = role if kind_of(model) == "SentenceTransformer" else None
    options: dict[str, object] = {"task": _ROLES[role][0]} if role else {}
    if max_length is not None and max_length < (model.max_seq_length or sys.maxsize):
        options["max_length"] = max_length
    features = model.preprocess([text if pair is None else (text, pair)], prompt_of(model, role) or None, **options)
    row = {name: value[0].tolist() if isinstance(value, Tensor) else value for name, value in features.items()}
    return row | ({"task": options["task"]} if role else {})


def run_pipeline(model: nn.Module, /, **features: object) -> dict[str, Tensor]:
    """A reranker's "logits", before its activation; or an embedder's "sentence_embedding" and "last_hidden_state"."""
    with nullcontext() if torch.compiler.is_compiling() else wanting_pooled_output():
        result = model(features, **{name: features[name] for name in ("task",) if name in features})
    if kind_of(model) == "CrossEncoder":
        return {"logits": result["scores"].reshape(result["scores"].shape[0], -1)}
    if "sentence_embedding" not in result:
        raise ValueError(f"this {type(model).__name__} gives no sentence embedding: add a Pooling module to it")
    states = {"last_hidden_state": result["token_embeddings"]} if "token_embeddings" in result else {}
    return states | {"sentence_embedding": result["sentence_embedding"][..., : getattr(model, "truncate_dim", None)]}


def served_outputs(model: Any, features: dict[str, object]) -> dict[str, Tensor]:
    """As `run_pipeline`, and a reranker's "scores" as `predict` gives them."""
    result = run_pipeline(model, **features)
    if "logits" in result:
        result["scores"] = (model.activation_fn or nn.Identity())(result["logits"]).squeeze(1).clone()
    return result


def skips_prompt(model: Any) -> bool:
    """Whether its pooling leaves out the tokens of a prompt, and so must be told how many they are."""
    return is_pipeline(model) and any(model.prompts.values()) and bool(_prompt_skippers(model))


def trace_prompt_length(model: nn.Module, features: dict[str, Any]) -> dict[str, Any]:
    """The library reads that count as a Python number, which a trace would fix. This changes `model`."""
    if (length := features.get(PROMPT_LENGTH)) is None:
        return features
    for pooling in _prompt_skippers(model):
        set_for_good(pooling, "_exclude_prompt_from_mask", lambda mask, _: mask * (mask.cumsum(1) > length))
    return features | {PROMPT_LENGTH: 1}


def _prompt_skippers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if not getattr(module, "include_prompt", True)]
