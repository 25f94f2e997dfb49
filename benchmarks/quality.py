"""Each task's measure, written out here so that it does not rest on the code that it judges."""

import math
import re
import string
from collections import Counter

import torch
from transformers import pipeline

from benchmarks.encoders import groups


def accuracy(model, tokenizer, corpus):
    rows = sorted(corpus.rows(), key=lambda row: len(row["sentence"]))
    right = 0
    for group in groups(rows, 32):
        logits = model(**tokenizer([row["sentence"] for row in group], padding=True, return_tensors="pt")).logits
        right += sum(str(int(found)) == row["label"] for found, row in zip(logits.argmax(1), group, strict=True))
    return 100 * right / len(rows)


def perplexity(model, tokenizer, corpus):
    ids = torch.tensor(tokenizer(corpus.running_text(), verbose=False)["input_ids"])
    windows = [ids[None, start : start + 256] for start in torch.linspace(0, len(ids) - 256, 16).long()]
    return math.exp(sum(model(window, labels=window).loss.item() for window in windows) / len(windows))


def entities(model, tokenizer, corpus):
    tag = pipeline("ner", model=model, tokenizer=tokenizer, aggregation_strategy="first", device="cpu")
    found = tag(corpus.encyclopedia_sentences())
    return {(at, one["start"], one["end"], one["entity_group"]) for at, each in enumerate(found) for one in each}


def entity_f1(found, expected):
    return 200 * len(found & expected) / (len(found) + len(expected))


def answer_f1(model, tokenizer, corpus):
    scores = []
    for context, question in corpus.questions():
        options = {"truncation": "only_second", "max_length": 512, "return_offsets_mapping": True}
        inputs = tokenizer(question["question"], context, return_tensors="pt", **options)
        offsets, outside = inputs.pop("offset_mapping")[0], torch.tensor([part != 1 for part in inputs.sequence_ids()])
        output = model(**inputs)
        starts, ends = (each[0].masked_fill(outside, -1e9) for each in (output.start_logits, output.end_logits))
        allowed = torch.ones(len(starts), len(ends), dtype=torch.bool).triu().tril(29)
        first, last = divmod(int((starts[:, None] + ends).masked_fill(~allowed, -math.inf).argmax()), len(ends))
        answer = _words(context[offsets[first, 0] : offsets[last, 1]])
        golds = [_words(gold["text"]) for gold in question["answers"]]
        scores.append(max(2 * (answer & gold).total() / max(1, answer.total() + gold.total()) for gold in golds))
    return 100 * sum(scores) / len(scores)


def recall_at_1(embedder, corpus):
    contexts, questions = zip(*corpus.questions(), strict=True)
    passages = sorted(set(contexts))
    queries = embedder.encode_query([question["question"] for question in questions])
    best = embedder.similarity(queries, embedder.encode_document(passages)).argmax(1)
    return 100 * sum(passages[found] == context for found, context in zip(best, contexts, strict=True)) / len(best)


def _words(text):
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return Counter(re.sub(r"\b(a|an|the)\b", " ", bare).split())
