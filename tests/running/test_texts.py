import random

import numpy as np
import pytest
import sacrebleu
import torch
import transformers
from scipy import stats

import headwise as hw
from headwise.checkpoints.loading import load_pretrained
from headwise.data.batching import SOURCES, Source
from headwise.models.adapters.writing import english_normalizer
from headwise.models.copies import frozen_copy
from headwise.running import formulas
from headwise.running.judge import Judge
from headwise.running.predictions import Predictor
from headwise.running.ranks import Ranks
from headwise.running.runner import measuring
from headwise.running.texts import spoken_words
from headwise.support.progress import Progress
from tests.media import WORDS, saved_model
from tests.tiny_models import tiny_inputs, tiny_model


def edits(right, found):
    """Levenshtein's distance between two lists."""
    row = list(range(len(found) + 1))
    for word in right:
        above, row = row, [row[0] + 1]
        for place, other in enumerate(found):
            row.append(min(row[-1] + 1, above[place + 1] + 1, above[place] + (word != other)))
    return row[-1]


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    """A model, a damaged copy, their tokenizer, 20 clips, and the texts that each model writes for those."""
    model, processor = load_pretrained(saved_model(tmp_path_factory.mktemp("model"), "whisper"))
    damaged = hw.remove_heads(hw.load(model.name_or_path), ["cross.1.0"])
    batch = {"input_features": 30 * tiny_inputs("whisper", batch=20)["input_features"]}
    texts = [processor.batch_decode(each.generate(**batch, max_length=12), True) for each in (model, damaged)]
    assert texts[0] != texts[1] and len(set(texts[0])) > 5
    return model, damaged, processor.tokenizer, batch, texts


def judged(model, other, tokenizer, batch, metric=None):
    with measuring():
        judge = Judge(Predictor(model), [batch], Ranks(None, model.device), Progress(False), metric, tokenizer)
        return judge(Predictor(other)).figures[0], judge


def test_the_word_error_rate_and_its_interval(speech):
    model, damaged, tokenizer, batch, texts = speech
    right = [[*text.split()[: 3 + n % 5], WORDS[n]] for n, text in enumerate(texts[0])]
    batch = batch | {SOURCES: [Source(reference=" ".join(words).title() + "!") for words in right]}
    figure, _ = judged(model, damaged, tokenizer, batch)
    before, after = (np.array([edits(a, b.split()) for a, b in zip(right, each, strict=True)]) for each in texts)
    words = np.array(list(map(len, right)))
    assert (figure.measure, figure.examples, figure.against) == ("word error rate", 20, "labels")
    assert (figure.before, figure.after) == pytest.approx(100 * np.array([before.sum(), after.sum()]) / words.sum())
    assert figure.drop == pytest.approx(figure.after - figure.before) != 0
    assert figure.change.startswith(f"{figure.after - figure.before:+.2f} points")
    # The textbook error of a ratio of sums, over clips; and one word lost and one gained.
    error = stats.sem(100 * (after - before) - figure.drop * words) / words.mean()
    margin = stats.t.ppf(0.975, 19) * np.sqrt(error**2 + 2 * (100 / (words.sum() + 2)) ** 2)
    assert figure.interval == pytest.approx((figure.drop - margin, figure.drop + margin), rel=1e-3)


def test_with_no_references_the_originals_text_is_the_reference(speech):
    model, damaged, tokenizer, batch, texts = speech
    figure, _ = judged(model, damaged, tokenizer, batch)
    errors = sum(edits(a.split(), b.split()) for a, b in zip(*texts, strict=True))
    assert (figure.before, figure.against) == (0, "original") and figure.interval[0] >= 0
    assert figure.after == figure.drop == pytest.approx(100 * errors / len(" ".join(texts[0]).split()))
    figure, _ = judged(model, damaged, tokenizer, batch, "chrf")
    assert figure.before == pytest.approx(100) and figure.change.startswith("-")
    assert figure.after == pytest.approx(100 - figure.drop) == sacrebleu.corpus_chrf(texts[1], [texts[0]]).score


@pytest.mark.slow
def test_references_that_are_given_as_tokens(speech):
    model, _, tokenizer, batch, texts = speech
    labels = tokenizer([" ".join(text.split()[:4]) for text in texts[0]], add_special_tokens=False)["input_ids"]
    labels = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, labels)), True, -100)
    pruned, batches = hw.load(model.name_or_path), [batch | {"labels": labels}]
    report = hw.prune(pruned, batches, keep=0.9, eval_batches=batches, curves=False, progress=False)
    words = [text.split() for text in texts[0]]
    assert report.measure == "word error rate" and report.figures[0].against == "labels"
    assert report.quality.before == pytest.approx(100 * sum(len(w[4:]) for w in words) / sum(len(w[:4]) for w in words))


@pytest.mark.filterwarnings("error:every alignment head")
def test_shapes_that_are_only_tried_warn_of_nothing():
    model = tiny_model("whisper")
    model.generation_config.alignment_heads = [[layer, head] for layer in range(2) for head in range(4)]
    hw.remove_heads(frozen_copy(model), ["cross.0.*", "cross.1.*"])
    assert len(model.generation_config.alignment_heads) == 8


def test_references_that_are_not_the_clips_are_noticed(speech):
    model, _, tokenizer, batch, texts = speech
    for references, is_wrong in ((texts[0], False), (["xy " * 12] * 20, True)):
        given = batch | {SOURCES: [Source(reference=text) for text in references]}
        assert bool(judged(model, model, tokenizer, given)[1].label_mismatch) == is_wrong


def test_chrf_is_sacrebleus():
    draw, chrf = random.Random(0), sacrebleu.CHRF()
    for longest in (0, 1, 3, 5, 8, 30):
        found, right = (["".join(draw.choices("abc ", k=draw.randint(0, longest))) for _ in range(6)] for _ in "ab")
        rows = torch.tensor(chrf._extract_corpus_statistics(found, [right]), dtype=torch.float64)
        value, influences = formulas.with_influences(formulas.character_f, rows)
        assert value == pytest.approx(chrf.corpus_score(found, [right]).score) and influences.isfinite().all()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Don\u2019t  STOP, well-known [noise] <unk>", "dont stop well known"),
        ("¿Qué? Straße", "qué strasse"),
        ("नमस्ते दुनिया।", "नमस्ते दुनिया"),
        ("你好。ok", "你 好 ok"),
    ],
)
def test_only_what_can_be_heard_counts(text, words):
    assert spoken_words(text) == words


def test_whispers_english_spelling_is_for_english_alone():
    model, tokenizer = tiny_model("whisper"), transformers.WhisperTokenizer()
    model.generation_config.lang_to_id = {"<|en|>": 7, "<|de|>": 8}
    tokenizer.english_spelling_normalizer = {}
    assert english_normalizer(model, tokenizer, [1, 7, 8])("Press twenty-one") == "press 21"
    assert english_normalizer(model, tokenizer, [1, 8, 7]) is None


@pytest.mark.parametrize(("family", "message"), [("t5", "needs the tokenizer"), ("gpt2", "cannot be measured")])
def test_a_measure_of_text_that_cannot_be_taken(family, message):
    with pytest.raises(ValueError, match=message):
        hw.score_heads(tiny_model(family), [tiny_inputs(family)], metric="wer")
