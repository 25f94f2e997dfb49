from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import headwise as hw
from headwise.checkpoints.loading import load_pretrained
from headwise.models.tasks import task_of
from tests.models.helpers import edit_config, tiny_tokenizer
from tests.tiny_models import tiny_model


@pytest.mark.parametrize(
    ("family", "architecture", "task"),
    [
        ("bert", None, "sequence-classification"),
        ("bert", "BertForTokenClassification", "token-classification"),
        ("bert", "BertModel", "embedding"),
        ("roberta", None, "masked-lm"),
        ("gpt2", None, "causal-lm"),
        ("bart", None, "seq2seq"),
        ("t5", "T5EncoderModel", "embedding"),
        ("whisper", None, "speech-seq2seq"),
        ("vit", None, "image-classification"),
        ("wav2vec2", None, "ctc"),
    ],
)
def test_a_folder_opens_as_its_own_class_and_task(family, architecture, task, tmp_path):
    saved = tiny_model(family, architecture=architecture)
    saved.save_pretrained(tmp_path)
    model, processor = load_pretrained(tmp_path, dtype="bfloat16")
    assert (type(model), task_of(model), model.dtype, processor) == (type(saved), task, torch.bfloat16, None)


def test_many_threads_load_at_once(tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path)
    verbosity = transformers.logging.get_verbosity()
    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(hw.load, [tmp_path] * 8))
    assert all(model.lm_head.weight is model.transformer.wte.weight for model in models)
    assert transformers.logging.get_verbosity() == verbosity


def test_mistakes_name_their_cause(tmp_path):
    (tmp_path / "file").touch()
    for arguments, message in [
        ({"source": tmp_path / "absent"}, "there is no folder"),
        ({"source": ""}, "there is no folder"),
        ({"source": tmp_path / "file"}, "is a file"),
        ({"source": tmp_path}, "no config.json"),
        ({"source": tmp_path, "device": "gpu"}, "cannot use the device 'gpu'"),
        ({"source": tmp_path, "device": "cuda:99"}, "cannot use the device"),
        ({"source": tmp_path, "dtype": "int8"}, "dtype must be one of"),
    ]:
        with pytest.raises((ValueError, OSError), match=message):
            load_pretrained(**arguments)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_damaged_tokenizer_file_is_named(name, tmp_path):
    hw.save(tiny_model("bert"), tmp_path, tokenizer=tiny_tokenizer())
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:50])
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        load_pretrained(tmp_path)


def test_weights_that_would_be_random_are_left_out_or_refused(tmp_path):
    tiny_model("bert", architecture="BertModel").save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    edit_config(tmp_path, lambda config: config.update(architectures=["BertForTokenClassification"]))
    with pytest.warns(UserWarning, match="no weights for the head of BertForTokenClassification"):
        assert type(hw.load(tmp_path)) is transformers.BertModel
    edit_config(tmp_path, lambda config: config.update(num_hidden_layers=3))
    with pytest.raises(ValueError, match="any result would be random"):
        hw.load(tmp_path)


def test_a_classifier_never_reads_a_random_pooler(tmp_path):
    model = tiny_model("bert")
    model.bert.pooler = None
    model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="opened as BertModel"):
        hw.load(tmp_path)


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("name", "task", "given", "options"),
    [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "text-classification", "A fine film.", {}),
        ("distilbert/distilgpt2", "text-generation", "The sea is", {"do_sample": False, "max_new_tokens": 5}),
        (
            "openai/whisper-tiny",
            "automatic-speech-recognition",
            torch.arange(8000).sin().numpy(),
            {"max_new_tokens": 3},
        ),
    ],
)
def test_a_pruned_folder_serves_a_pipeline_like_the_gated_model(name, task, given, options, tmp_path):
    stock = transformers.pipeline(task, name, device="cpu")
    heads = hw.list_heads(stock.model)[1::5]
    with hw.gate_heads(stock.model, dict.fromkeys(heads, 0.0)):
        expected = stock(given, **options)
    hw.save(hw.remove_heads(hw.load(name), heads), tmp_path)
    result = transformers.pipeline(task, str(tmp_path), device="cpu", trust_remote_code=True)(given, **options)
    assert result == ([pytest.approx(expected[0], abs=1e-5)] if isinstance(expected, list) else expected)
