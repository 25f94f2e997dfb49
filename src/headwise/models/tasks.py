"""What a transformers model is for."""

from typing import TYPE_CHECKING, Literal

from torch import nn

from headwise.models.adapters.sentence import is_pipeline, kind_of, network_of
from headwise.support.extras import require

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

Task = Literal[
    "sequence-classification",
    "token-classification",
    "question-answering",
    "causal-lm",
    "masked-lm",
    "seq2seq",
    "speech-seq2seq",
    "image-classification",
    "audio-classification",
    "ctc",
    "embedding",
    "other",
]
Medium = Literal["text", "sound", "images"]

SPEECH_TASKS = ("speech-seq2seq", "ctc")
_MEDIA: dict[str, Medium] = {
    "input_ids": "text",
    "pixel_values": "images",
    "input_values": "sound",
    "input_features": "sound",
}

# In order of preference: BART for generation is also listed as a masked language model.
_AUTO_CLASSES: dict[str, Task] = {
    "AutoModelForSequenceClassification": "sequence-classification",
    "AutoModelForTokenClassification": "token-classification",
    "AutoModelForQuestionAnswering": "question-answering",
    "AutoModelForSeq2SeqLM": "seq2seq",
    "AutoModelForSpeechSeq2Seq": "speech-seq2seq",
    "AutoModelForCausalLM": "causal-lm",
    "AutoModelForMaskedLM": "masked-lm",
    "AutoModelForImageClassification": "image-classification",
    "AutoModelForAudioClassification": "audio-classification",
    "AutoModelForCTC": "ctc",
    "AutoModel": "embedding",
    "AutoModelForTextEncoding": "embedding",
    "AutoModelForMultipleChoice": "other",
    "AutoModelForPreTraining": "other",
}


def task_of(model: nn.Module) -> Task:
    """By the model's class. A transformers model with no task head is "embedding", and any other module "other"."""
    if (kind := kind_of(model)) is not None:
        return "sequence-classification" if kind == "CrossEncoder" else "embedding"
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    config = getattr(inner, "config", None)
    if config is None or not hasattr(config, "model_type"):
        return "other"
    return next(
        (_AUTO_CLASSES[auto] for auto, each in auto_classes(config).items() if isinstance(inner, each)), "other"
    )


def medium_of(model: nn.Module) -> Medium | None:
    """What a transformers model or a pipeline reads."""
    return _MEDIA.get(getattr(network_of(model), "main_input_name", ""))


def predicts_one_class(model: nn.Module) -> bool:
    """For each example or token; and not a score, or several classes at once."""
    is_single = getattr(model.config, "problem_type", None) in (None, "single_label_classification")
    return task_of(model).endswith("classification") and class_count(model) > 1 and is_single


def class_count(model: nn.Module) -> int:
    return getattr(model if is_pipeline(model) else model.config, "num_labels", None) or 0


def auto_classes(config: "PreTrainedConfig") -> dict[str, tuple[type[nn.Module], ...]]:
    """The model classes that each Auto class, by name, gives for this config."""
    transformers = require("transformers", "transformers")
    found = {auto: getattr(transformers, auto)._model_mapping.get(type(config), None) for auto in _AUTO_CLASSES}
    return {auto: kinds if isinstance(kinds, tuple) else (kinds,) for auto, kinds in found.items() if kinds}
