"""The commands on sound, images and translations."""

import json

import jiwer
import pytest
import sacrebleu
import soundfile
import torch
import transformers
from PIL import Image

import headwise as hw
from tests.media import RATE, WORDS, saved_model, write_clips, write_images
from tests.viewer.helpers import contents

CLASSES = {"id2label": {0: "dog", 1: "cat"}, "label2id": {"dog": 0, "cat": 1}}


def reported(run, *arguments):
    code, printed, log = run(*arguments, "--json")
    assert code == 0, log
    return json.loads(printed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "command"), [("whisper", "compress"), pytest.param("wav2vec2", "prune", marks=pytest.mark.slow)]
)
def test_the_word_error_rate_is_that_of_the_folders_pipeline(family, command, run, tmp_path):
    model, out, (table, rows) = saved_model(tmp_path / "m", family), tmp_path / "out", write_clips(tmp_path, 8)
    report = reported(run, command, model, "--data", table, "--eval", table, "--keep", 0.8, "-o", out)
    served = transformers.pipeline("automatic-speech-recognition", str(out), trust_remote_code=True, device="cpu")
    settings = {"generate_kwargs": {"num_beams": 1, "max_new_tokens": 11}} if family == "whisper" else {}
    found = [served({"raw": soundfile.read(path)[0], "sampling_rate": RATE}, **settings)["text"] for path, _ in rows]
    found = [text.replace("<s>", " ").replace("</s>", " ").replace("<unk>", " ") for text in found]
    assert report["measure"] == "word error rate" and report["figures"][0]["examples"] == 8
    assert report["quality"]["after"] == pytest.approx(100 * jiwer.wer([t.lower()[:-1] for _, t in rows], found))


@pytest.mark.slow
def test_the_chrf_is_that_of_the_folder_with_the_prefix(run, tmp_path):
    pairs = [{"de": " ".join(WORDS[n : n + 9]), "en": WORDS[n + 9]} for n in range(6)]
    (data := tmp_path / "a.jsonl").write_text("".join(json.dumps({"translation": pair}) + "\n" for pair in pairs))
    model, out = saved_model(tmp_path / "m", "t5"), tmp_path / "out"
    report = reported(run, "compress", model, "--data", data, "--eval", data, "--keep", 1, "-o", out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    ids = tokenizer([f"translate English to German: {pair['en']}" for pair in pairs], return_tensors="pt").input_ids
    found = tokenizer.batch_decode(hw.load(out).generate(ids, max_new_tokens=2 * ids.shape[1] + 32), True)
    expected = sacrebleu.corpus_chrf(found, [[pair["de"] for pair in pairs]]).score
    assert (report["measure"], report["quality"]["after"]) == ("chrF", pytest.approx(expected)) and expected > 0


@pytest.mark.slow
def test_a_budget_holds_for_the_word_error_rate(run, tmp_path):
    model, out, (table, rows) = saved_model(tmp_path / "m", "whisper"), tmp_path / "out", write_clips(tmp_path, 24)

    def transcripts(folder):
        hear = transformers.pipeline("automatic-speech-recognition", str(folder), trust_remote_code=True, device="cpu")
        sounds = [{"raw": soundfile.read(path)[0], "sampling_rate": RATE} for path, _ in rows]
        return [each["text"] for each in hear(sounds, generate_kwargs={"num_beams": 1, "max_new_tokens": 11})]

    own = transcripts(model)  # so that the model starts with no errors, and every change is one
    table.write_text("audio,text\n" + "".join(f"{path},{text}\n" for (path, _), text in zip(rows, own, strict=True)))
    report = reported(run, "compress", model, "--data", table, "--eval", table, "--max-drop", 30, "-o", out)
    assert (report["measure"], report["quality"]["before"]) == ("word error rate", 0)
    assert report["quality"]["after"] == pytest.approx(100 * jiwer.wer(own, transcripts(out)))
    assert report["quality"]["after"] <= 30 and report["parameters"]["after"] < report["parameters"]["before"]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "measure"), [("vit", "accuracy"), ("dinov2", "cosine similarity")])
@torch.no_grad()
def test_class_folders(family, measure, run, tmp_path):
    model, out = saved_model(tmp_path / "m", family, **CLASSES), tmp_path / "out"
    rows = write_images(data := tmp_path / "photos", 10)
    report = reported(run, "compress", model, "--data", data, "--eval", data, "--keep", 0.6, "-o", out)
    inputs = transformers.AutoImageProcessor.from_pretrained(out)([Image.open(p) for p, _ in rows], return_tensors="pt")
    found = hw.load(out)(**inputs)
    if family == "vit":
        expected = found.logits.argmax(-1) != torch.tensor(
            [label for _, label in rows]
        )  # it numbers them the other way
    else:
        expected = torch.cosine_similarity(found.pooler_output, hw.load(model)(**inputs).pooler_output)
    assert report["measure"] == measure
    assert report["quality"]["after"] == pytest.approx(100 * expected.double().mean().item(), rel=1e-4)


def test_scores_on_images_are_those_of_python_and_no_image_is_written_over(run, tmp_path):
    model, rows = saved_model(tmp_path / "m", "vit", **CLASSES), write_images(data := tmp_path / "photos", 4)
    report = reported(run, "score", model, "--data", data, "--method", "gradient", "-o", tmp_path / "page.html")
    inputs = transformers.AutoProcessor.from_pretrained(model)([Image.open(p) for p, _ in rows], return_tensors="pt")
    batch = {**inputs, "labels": torch.tensor([1 - label for _, label in rows])}
    expected = list(hw.score_heads(hw.load(model), [batch], method="gradient").values())
    assert [head["score"] for head in report["heads"].values()] == pytest.approx(expected, rel=1e-4)
    assert (tmp_path / "page.html").exists()
    before = rows[1][0].read_bytes()
    for command in (["score", model, "--data", data, "--plot"], ["view", model, data, "-o"]):
        code, _, log = run(*command, rows[1][0])
        assert code == 1 and "is also an input" in log and rows[1][0].read_bytes() == before


def test_a_clip_is_viewed_by_its_times(run, tmp_path):
    model, (table, rows) = saved_model(tmp_path / "m", "whisper"), write_clips(tmp_path, 2)
    view = hw.view(model, rows[0][0])
    assert contents(view)[0]["cross.0.0"]["keys"]["tokens"] == ["0.00s", "0.10s"]
    for source in (rows[0][0], table, tmp_path / "clips"):
        code, _, log = run("view", model, source, "-o", tmp_path / "page.html")
        assert code == 0 and (tmp_path / "page.html").read_text(encoding="utf-8") == view.html, log
    assert "takes sound, not text" in run("view", model, "hello there", "-o", tmp_path / "page.html")[2]


@pytest.mark.parametrize(("family", "measure"), [("whisper", "word error rate"), ("t5", "chrF"), ("vit", None)])
def test_bench(family, measure, run, tmp_path):
    model, data = saved_model(tmp_path / "m", family), write_clips(tmp_path, 3)[0]
    if family == "t5":
        data.write_text("en,de\nba,be bi bo\nda,de di\nga,ge\n")
    elif family == "vit":
        write_images(data := tmp_path / "photos", 3)
    report = reported(run, "bench", model, "--data", data, "--rounds", 1)
    assert report["agreement"]["examples"] == 3 and report["agreement"]["mean"] == 1
    assert report["input"].startswith(f"3 {report['unit']}s of {data.name}")
    if measure is None:
        assert report["generation"] is report["quality"] is None
    else:
        assert report["generation"]["new_tokens"] > 2 and report["generation"]["tokens_a_second"]["stock"] > 0
        assert [report["quality"][key] for key in ("measure", "drop", "examples")] == [measure, 0, 3]
