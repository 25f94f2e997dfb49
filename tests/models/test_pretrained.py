"""Real models, in float32, against eager attention."""

import numpy as np
import pytest
import torch
import transformers

import headwise as hw
from headwise.data.samples import PASSAGES
from headwise.models.copies import weight_sharing_copy
from tests.models.pairs import main_output

pytestmark = [pytest.mark.pretrained, pytest.mark.usefixtures("without_gradients")]

SENTENCE = "The baker kneads the dough until it is smooth, then leaves it to rise beside the warm oven."
TEXTS = [SENTENCE, "Wolves hunt in packs, and they"]
MPNET = "sentence-transformers/all-mpnet-base-v2"


def load(name, auto_class):
    eager = getattr(transformers, auto_class).from_pretrained(name, attn_implementation="eager", dtype=torch.float32)
    return eager, hw.patch(weight_sharing_copy(eager))


def tokens(name, texts, side="right"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer(texts, padding=True, return_tensors="pt")


def assert_agree(eager, ours, inputs, rows=...):
    assert (eager.config._attn_implementation, ours.config._attn_implementation) == ("eager", "headwise")
    expected, found = (main_output(model(**inputs))[rows] for model in (eager, ours))
    assert (found - expected).abs().max() < 5e-5 * expected.abs().max()


def assert_same_tokens(eager, ours, inputs):
    options = {"max_new_tokens": 16, "do_sample": False}
    expected = eager.generate(**inputs, **options)
    assert torch.equal(ours.generate(**inputs, **options), expected)
    assert torch.equal(ours.generate(**inputs, **options, cache_implementation="static"), expected)


@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilbert-base-uncased", MPNET]
)
def test_encoders(name):
    assert_agree(*load(name, "AutoModel"), tokens(name, [*TEXTS, " ".join(PASSAGES[:3])]))


def test_mpnet_is_recorded_pruned_and_saved(tmp_path):
    (eager, ours), inputs, heads = load(MPNET, "AutoModel"), tokens(MPNET, TEXTS), ["0.3", "5.*", "11.0"]
    with hw.record(ours, ["7.2"]) as maps:
        ours(**inputs)
    torch.testing.assert_close(
        maps["7.2"], eager(**inputs, output_attentions=True).attentions[7][:, 2], atol=2e-5, rtol=0
    )
    hw.save(hw.remove_heads(ours, heads), tmp_path)
    with hw.gate_heads(eager, dict.fromkeys(heads, 0.0)):
        assert_agree(eager, hw.load(tmp_path), inputs)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_language_models(name):
    models, inputs = load(name, "AutoModelForCausalLM"), tokens(name, TEXTS, "left")
    assert_agree(*models, inputs, inputs["attention_mask"].bool())
    assert_same_tokens(*models, inputs)


def test_t5():
    name = "google-t5/t5-small"
    models = load(name, "AutoModelForSeq2SeqLM")
    inputs = tokens(name, [f"translate English to German: {text}" for text in TEXTS])
    assert_agree(*models, {**inputs, "decoder_input_ids": inputs["input_ids"][:, :8]})
    assert_same_tokens(*models, inputs)


def test_whisper():
    name = "openai/whisper-tiny"
    models, seconds = load(name, "AutoModelForSpeechSeq2Seq"), np.arange(32000) / 16000
    sweep = np.sin(2 * np.pi * 300 * seconds * (1 + seconds))
    inputs = transformers.AutoFeatureExtractor.from_pretrained(name)(sweep, sampling_rate=16000, return_tensors="pt")
    assert_agree(*models, {**inputs, "decoder_input_ids": torch.tensor([[50258, 50259, 50359, 50363]])})
    assert_same_tokens(*models, {**inputs, "language": "en"})


def test_vit():
    pixels = torch.rand(1, 3, 224, 224, generator=torch.Generator().manual_seed(0)) * 2 - 1
    assert_agree(*load("google/vit-base-patch16-224", "AutoModelForImageClassification"), {"pixel_values": pixels})


def test_fine_tuning_follows_the_stock_losses():
    name = "distilbert/distilbert-base-uncased"
    inputs = {
        **tokens(name, [passage.partition(",")[0][:60] for passage in PASSAGES[:4]]),
        "labels": torch.arange(4) % 2,
    }
    histories = []
    for prepare in (lambda model: model, hw.patch):
        torch.manual_seed(0)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            name, dropout=0.0, attention_dropout=0.0, seq_classif_dropout=0.0
        )
        optimiser = torch.optim.AdamW(model.parameters(), lr=3e-5, fused=True)
        prepare(model).train()
        histories.append(losses := [])
        for _ in range(5):
            with torch.enable_grad():
                loss = model(**inputs).loss
                loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            losses.append(loss.item())
    assert histories[0][-1] < histories[0][0] - 0.05
    assert histories[1] == pytest.approx(histories[0], abs=1e-4)
