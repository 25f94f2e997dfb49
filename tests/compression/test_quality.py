"""What pretrained models keep of their quality. They are pruned on text that distilgpt2 writes, and judged on other
text by formulas written here, so that neither the runner nor the report marks its own work."""

import pytest
import torch
from torch.nn.functional import cosine_similarity
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import headwise as hw
from headwise.data.samples import PASSAGES

pytestmark = pytest.mark.pretrained

WRITER, EMBEDDER = "distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"
SUBJECTS = ("cook", "river", "judge", "engine", "garden", "team", "storm", "king", "market", "child", "study", "ship")


def written_texts():
    model, tokenizer = AutoModelForCausalLM.from_pretrained(WRITER), AutoTokenizer.from_pretrained(WRITER)
    end = tokenizer.eos_token_id
    breaks = [token for piece, token in tokenizer.get_vocab().items() if "Ċ" in piece]  # or it writes little else
    with torch.random.fork_rng():
        torch.manual_seed(0)
        openings = tokenizer([f"The {subject}" for subject in SUBJECTS] * 4, return_tensors="pt")
        options = {"suppress_tokens": [end, *breaks], "no_repeat_ngram_size": 2, "pad_token_id": end}
        rows = model.generate(**openings, do_sample=True, max_new_tokens=38, **options)
    return tokenizer.batch_decode(rows)


@pytest.fixture(scope="module")
def texts():
    return written_texts()


def prune(model, tokenizer, texts, **options):
    """Returns the report, whose quality is that on the built-in passages."""
    batches, passages = ([tokenizer(text, return_tensors="pt") for text in part] for part in (texts, PASSAGES))
    return hw.prune(model, batches, keep=0.5, eval_batches=passages, curves=False, progress=False, **options)


@torch.no_grad()
def perplexity(model, tokenizer):
    rows = [tokenizer(passage, return_tensors="pt").input_ids for passage in PASSAGES]
    total = sum(model(row, labels=row).loss * (row.numel() - 1) for row in rows)
    return (total / sum(row.numel() - 1 for row in rows)).exp().item()


@torch.no_grad()
def embeddings(model, tokenizer):
    return torch.cat([model(**tokenizer(text, return_tensors="pt")).last_hidden_state.mean(1) for text in PASSAGES])


def test_half_of_distilgpt2s_heads_keep_its_perplexity_low(texts):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(WRITER), AutoTokenizer.from_pretrained(WRITER)
    before = perplexity(model, tokenizer)
    report = prune(model, tokenizer, texts)
    after = perplexity(model, tokenizer)
    assert len(hw.list_heads(model)) == 36
    assert tuple(report.quality) == pytest.approx((before, after), rel=1e-3)
    assert after / before < 1.13  # version 0.1.0 gave 1.103


def test_half_of_minilms_heads_keep_its_embeddings(texts):
    model, tokenizer = AutoModel.from_pretrained(EMBEDDER), AutoTokenizer.from_pretrained(EMBEDDER)
    before = embeddings(model, tokenizer)
    report = prune(model, tokenizer, texts)
    similarity = 100 * cosine_similarity(before, embeddings(model, tokenizer)).mean().item()
    assert len(hw.list_heads(model)) == 36
    assert report.quality.after == pytest.approx(similarity, abs=0.01)
    assert similarity > 79  # version 0.1.0 gave 80.7
