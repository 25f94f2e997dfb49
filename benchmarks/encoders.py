"""The encoders that are timed, each ending in what a server would return, and their batches."""

import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.runtimes import Conversions

MODELS = {
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "DistilBERT": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}
LONGEST = 256


class Embedder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        states = self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return (states * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)


class Classifier(Embedder):
    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits


class Encoder:
    def __init__(self, name, corpus, cache):
        self.name, self.classifies = name, name == "DistilBERT"
        auto, kind = (AutoModelForSequenceClassification, Classifier) if self.classifies else (AutoModel, Embedder)
        self.stock = kind(auto.from_pretrained(MODELS[name])).eval()
        self.tokenizer = AutoTokenizer.from_pretrained(MODELS[name])
        self.calibration = [
            *self.batches(corpus.sentences(calibration=True)[:256], 16),
            *self.batches(corpus.passages(calibration=True)[:16], 4),
        ]
        self.conversions = Conversions(self.stock, self.calibration, cache / name)

    def tokenize(self, texts, tensors="pt"):
        options = {"padding": True, "truncation": True, "max_length": LONGEST, "return_token_type_ids": False}
        return dict(self.tokenizer(texts, return_tensors=tensors, **options))

    def batches(self, texts, size):
        return [self.tokenize(group) for group in groups(texts, size)]


def groups(texts, size):
    return [texts[start : start + size] for start in range(0, len(texts), size)]
