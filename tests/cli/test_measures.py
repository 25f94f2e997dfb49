"""Each report's figures, computed again from the saved model through the library that serves it."""

import json
import random
import re
from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import f1_score

import headwise as hw
from tests import pipelines
from tests.compression.helpers import family_batches
from tests.data.samples import json_lines
from tests.models.helpers import tiny_tokenizer
from tests.tiny_models import tiny_inputs, tiny_model


@pytest.fixture
def figures(run, tmp_path):
    """Compresses `model` and gives {measure: figure}. The result is in tmp_path / "out"."""

    def measure(model, name, content, command="compress"):
        hw.save(model, tmp_path / "model", tokenizer=tiny_tokenizer())
        (file := tmp_path / name).write_text(content)
        options = ["--data", file, "--eval", file, "--keep", 0.6, "-o", tmp_path / "out", "--json"]
        code, printed, log = run(command, tmp_path / "model", *options)
        assert code == 0, log
        return {figure["measure"]: figure for figure in json.loads(printed)["figures"]}

    return measure


def served(tmp_path, name="out"):
    return hw.load(tmp_path / name, library="sentence-transformers")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["prune", "compress"])
def test_a_tagger_is_judged_by_whole_entities(command, figures, tmp_path):
    names = ["O", "B-LOC", "I-LOC"]
    labels = {"id2label": dict(enumerate(names)), "label2id": {name: n for n, name in enumerate(names)}}
    model, choose = tiny_model("bert", architecture="BertForTokenClassification", **labels), random.Random(0)
    rows = [[(word, choose.choice(names)) for word in text.split()] for text in pipelines.texts(40)]
    content = "\n".join("".join(f"{word} {tag}\n" for word, tag in row) for row in rows)
    figure = figures(model, "a.conll", content, command)

    def spans(tags):
        return {match.span() for match in re.finditer("[BI]I*", "".join(tag[0] for tag in tags))}

    right = total = 0
    after = hw.load(tmp_path / "out")
    for words, tags in (zip(*row, strict=True) for row in rows):
        with torch.no_grad():
            chosen = after(**tiny_tokenizer()(" ".join(words), return_tensors="pt")).logits[0, 1:-1].argmax(-1)
        found = spans(names[each] for each in chosen)
        right, total = right + len(found & spans(tags)), total + len(found) + len(spans(tags))
    assert list(figure) == ["entity F1"] and figure["entity F1"]["examples"] == 40
    assert figure["entity F1"]["after"] == pytest.approx(200 * right / total)


@pytest.mark.slow
def test_a_search_model_is_judged_by_retrieval(figures, tmp_path):
    passages = list(dict.fromkeys(f"{text} w9 w8" for text in pipelines.texts(30)))
    queries = [f"w{10 + number} {text}" for number, text in enumerate(passages)]
    content = "query,passage\n" + "".join(
        f"{query},{passage}\n" for query, passage in zip(queries, passages, strict=True)
    )
    found = figures(pipelines.embedder(tmp_path, "mean"), "pairs.csv", content)
    for when, model in [("before", served(tmp_path, "model")), ("after", served(tmp_path))]:
        scores = model.similarity(model.encode_query(queries), model.encode_document(passages))
        ranks = (scores >= scores.diag()[:, None]).sum(1).double()
        assert found["recall at 1"][when] == pytest.approx(100 * (ranks == 1).double().mean().item())
        assert found["MRR"][when] == pytest.approx(100 * (1 / ranks).mean().item())


@pytest.mark.slow
@pytest.mark.parametrize("make", [pipelines.embedder, pipelines.reranker])
def test_scored_pairs_are_judged_by_spearman(make, figures, tmp_path):
    pairs, scores = pipelines.pairs(40), [number % 6 for number in range(40)]
    rows = [
        {"sentence1": first, "sentence2": second, "score": score}
        for (first, second), score in zip(pairs, scores, strict=True)
    ]
    found, model = figures(make(tmp_path), "sts.jsonl", json_lines(rows))["Spearman"], served(tmp_path)
    if make is pipelines.reranker:
        predicted = model.predict(pairs)
    else:
        predicted = model.similarity_pairwise(*(model.encode(list(side)) for side in zip(*pairs, strict=True)))
    assert found["after"] == pytest.approx(100 * stats.spearmanr(predicted, scores)[0], abs=0.1)


@pytest.mark.slow
def test_a_reader_is_judged_by_its_answers(figures, tmp_path):
    contexts = [f"w8 {text}" for text in pipelines.texts(30)]
    rows = [
        {"question": f"w{9 + n} w5", "context": text, "answers": [" ".join(text.split()[1:4])]}
        for n, text in enumerate(contexts)
    ]
    found = figures(tiny_model("bert", architecture="BertForQuestionAnswering"), "qa.jsonl", json_lines(rows))
    model, overlaps, matches = hw.load(tmp_path / "out"), [], []
    for row in rows:
        output, words = (
            model(**tiny_tokenizer()(row["question"], row["context"], return_tensors="pt")),
            row["context"].split(),
        )
        starts, ends = output.start_logits[0, 4:-1], output.end_logits[0, 4:-1]
        _, start, end = max((starts[a] + ends[b], a, b) for a in range(len(words)) for b in range(a, len(words)))
        chosen, right = words[start : end + 1], row["answers"][0].split()
        overlaps.append(200 * (Counter(chosen) & Counter(right)).total() / (len(chosen) + len(right)))
        matches.append(100 * (chosen == right))
    assert [found["F1"]["after"], found["exact match"]["after"]] == pytest.approx([np.mean(overlaps), np.mean(matches)])


@pytest.mark.slow
def test_a_bfloat16_checkpoint_is_judged_on_the_weights_that_are_saved(figures, tmp_path):
    texts = pipelines.texts(60)
    model = tiny_model("bert", architecture="BertModel").bfloat16()
    found = figures(model, "a.txt", "\n".join(texts), "prune")["cosine similarity"]

    def embeddings(name):
        model = hw.load(tmp_path / name, dtype=torch.float32)
        return torch.cat([model(**tiny_tokenizer()(text, return_tensors="pt"))[0].mean(1) for text in texts]).double()

    expected = 100 * torch.cosine_similarity(embeddings("model"), embeddings("out")).mean().item()
    assert hw.load(tmp_path / "out").dtype == torch.bfloat16
    assert found["after"] == pytest.approx(expected, abs=2e-5)


def test_macro_f1_and_the_paired_interval_leave_out_labels_of_minus_100():
    model, batch = tiny_model("bert", num_labels=3), tiny_inputs("bert", batch=400, seed=9)
    labels = torch.randint(3, (400,), generator=torch.Generator().manual_seed(0)).masked_fill(
        torch.arange(400) < 50, -100
    )
    before = model(**batch).logits.argmax(-1)[50:]
    options = {"eval_batches": [batch | {"labels": labels}], "curves": False, "progress": False}
    macro, accuracy = hw.prune(model, family_batches("bert"), keep=0.25, metric="macro-f1", **options).figures
    after = model(**batch).logits.argmax(-1)[50:]

    assert macro.examples == accuracy.examples == 350
    assert macro.after == pytest.approx(100 * f1_score(labels[50:], after, average="macro"))
    paired = stats.ttest_rel(*(100.0 * (each == labels[50:]) for each in (before, after))).confidence_interval()
    assert accuracy.interval == pytest.approx(tuple(paired), abs=0.3)


@pytest.mark.slow
def test_four_examples_are_too_few_for_a_budget():
    few = [tiny_inputs("bert", batch=4, seed=9)]
    report = hw.prune(
        tiny_model("bert"), family_batches("bert"), max_drop=1, eval_batches=few, curves=False, progress=False
    )
    assert "4 examples are too few" in str(report) and report.figures[0].interval[1] > 20


@pytest.mark.parametrize("through", ["json", "torch"])
def test_the_removed_heads_round_trip_as_names(through, tmp_path):
    model = tiny_model("bert")
    names = hw.prune(model, family_batches("bert"), keep=0.5, curves=False, progress=False).to_dict()["removed"]
    torch.save(names, tmp_path / "names.pt")
    names = json.loads(json.dumps(names)) if through == "json" else torch.load(tmp_path / "names.pt")
    assert hw.list_heads(hw.remove_heads(tiny_model("bert"), names)) == hw.list_heads(model)
