"""Tiny pipelines of sentence-transformers, and texts for them."""

import random

import pytest
import torch

from tests.models.helpers import tiny_tokenizer
from tests.tiny_models import VOCAB, tiny_model

library = pytest.importorskip("sentence_transformers")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")

PROMPTS = {"query": "w5 w6 ", "document": "w7 "}
LONGEST = 12


def texts(count=12, seed=0):
    """Some are longer than the pipelines' limit."""
    choose = random.Random(seed)
    return [" ".join(f"w{choose.randrange(8, VOCAB)}" for _ in range(choose.randint(1, 14))) for _ in range(count)]


def pairs(count=12):
    return list(zip(texts(count), texts(count, seed=1), strict=True))


def stock_folder(folder, family="bert", architecture="BertModel", **config):
    tiny_model(family, architecture=architecture, **config).save_pretrained(folder)
    tokenizer = tiny_tokenizer()
    if family != "bert":
        tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names = ["input_ids", "attention_mask"]
    tokenizer.save_pretrained(folder)
    return str(folder)


def embedder(folder, pooling="cls", *, include_prompt=True, stock=None, **options):
    """With prompts, a length limit and a Dense module, all of which change its embeddings."""
    torch.manual_seed(0)
    first = modules.Transformer(stock or stock_folder(folder / "stock"), max_seq_length=LONGEST)
    pool = modules.Pooling(first.get_embedding_dimension(), pooling, include_prompt=include_prompt)
    parts = [first, pool, modules.Dense(pool.get_embedding_dimension(), 16), modules.Normalize()]
    return library.SentenceTransformer(modules=parts, prompts=PROMPTS, device="cpu", **options).eval()


def reranker(folder):
    stock = stock_folder(folder / "stock", architecture="BertForSequenceClassification", num_labels=1)
    settings = {"max_length": LONGEST, "activation_fn": torch.nn.Tanh(), "local_files_only": True}
    return library.CrossEncoder(stock, device="cpu", **settings).eval()


def answers(model):
    if isinstance(model, library.CrossEncoder):
        return model.predict(pairs(), convert_to_tensor=True)
    return torch.cat(
        [encode(texts(), convert_to_tensor=True) for encode in (model.encode_query, model.encode_document)]
    )


def batches(model):
    return [model.preprocess((pairs if isinstance(model, library.CrossEncoder) else texts)(32))]
