"""Open a hub name or a folder as the right kind of model."""

from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from headwise.extras import require
from headwise.files import PathLike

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
}
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class Pretrained(NamedTuple):
    model: Any
    processor: Any  # a tokenizer for text, a processor for images or audio; None where the source has neither


def load_pretrained(source: PathLike, device: str = "cpu", dtype: str = "float32") -> Pretrained:
    """The model in its saved class, patched and in eval mode, and what prepares its inputs."""
    from headwise.models.patching import patch

    transformers = require("transformers", "transformers")
    config = transformers.AutoConfig.from_pretrained(source)
    model_class = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
    model = model_class.from_pretrained(source, dtype=_DTYPES[dtype]).to(device).eval()
    return Pretrained(patch(model), transformers.AutoProcessor.from_pretrained(source))


def task_of(model: nn.Module) -> Task:
    """What a transformers model is for, by its class. A bare encoder is "embedding", and any other module "other"."""
    if hasattr(model, "get_base_model"):  # a PEFT wrapper
        model = model.get_base_model()  # type: ignore[operator]
    config = getattr(model, "config", None)
    if not hasattr(config, "model_type"):
        return "other"
    transformers = require("transformers", "transformers")
    for name, task in _AUTO_CLASSES.items():
        if isinstance(model, getattr(transformers, name)._model_mapping.get(type(config), ())):
            return task
    return "other"
