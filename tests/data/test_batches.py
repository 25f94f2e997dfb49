import pytest
import torch
import transformers

from headwise.data.batches import Batcher, make_batches, make_windows
from headwise.data.batching import IGNORED
from headwise.data.examples import read_examples
from headwise.models.adapters.tokens import decoder_start, longest_input
from tests.data.samples import json_lines, write
from tests.data.tokenizer import tokenizer_for
from tests.tiny_models import tiny_model

WORDS = ["good", "bad", "film", *(f"w{number}" for number in range(500))]
CLASSES = {"NEGATIVE": 0, "POSITIVE": 1}


def batches_of(examples, tokenizer, max_length=512, batch_size=16, **labels):
    return make_batches(Batcher(examples, tokenizer, max_length, batch_size), None, **labels)


@pytest.fixture(scope="module")
def tokenizer():
    return tokenizer_for(WORDS)


@pytest.fixture
def read(tmp_path):
    return lambda content, name="a.csv": read_examples(write(tmp_path, name, content))


def spelled(tokenizer, ids):
    return [" ".join(tokenizer.convert_ids_to_tokens(row)) for row in ids.tolist()]


def test_classes_stay_with_their_texts_and_truncation_is_counted(read, tokenizer):
    examples = read("text,label\ngood good good film,positive\nbad,0\ngood film,1\n")
    made = batches_of(examples, tokenizer, labels="class", label2id=CLASSES, max_length=4, batch_size=2)
    first, second = made
    assert spelled(tokenizer, first["input_ids"]) == ["[CLS] bad [SEP] [PAD]", "[CLS] good good [SEP]"]
    assert first["attention_mask"].tolist() == [[1, 1, 1, 0], [1, 1, 1, 1]]
    assert (first["labels"].tolist(), second["labels"].tolist()) == ([0, 1], [1])
    assert made.examples == 3
    assert "1 of 3 texts were truncated to 4 tokens" in made.notes


def test_pairs(read, tokenizer):
    (batch,) = batches_of(read("premise,hypothesis\ngood film,bad\n"), tokenizer, labels="class", label2id=CLASSES)
    assert spelled(tokenizer, batch["input_ids"]) == ["[CLS] good film [SEP] bad [SEP]"]
    assert batch["token_type_ids"].tolist() == [[0, 0, 0, 0, 1, 1]]
    assert "labels" not in batch


def test_a_words_label_goes_on_its_first_token(read, tokenizer):
    examples = read(json_lines([{"tokens": ["good", "xyz", "film"], "ner_tags": ["O", "b-per", 0]}]), "a.jsonl")
    (batch,) = batches_of(examples, tokenizer, labels="token", label2id={"O": 0, "B-PER": 1})
    assert batch["labels"].tolist() == [[IGNORED, 0, 1, IGNORED, IGNORED, 0, IGNORED]]


def test_targets_are_padded_so_that_a_loss_skips_them(read, tokenizer):
    (batch,) = batches_of(read("source,target\ngood,bad film\ngood film,bad\n"), tokenizer, labels="target")
    assert batch["labels"].tolist() == [tokenizer("bad film").input_ids, [*tokenizer("bad").input_ids, IGNORED]]


@pytest.mark.parametrize(
    ("content", "labels", "message"),
    [
        ("text,label\ngood,1\nbad,awful\n", "class", "line 3: the model has no class 'awful'"),
        ("text,label\ngood,1\nbad,\n", "class", "line 3: this example has no label"),
        ("text,label\ngood,1\n", "token", "line 2: a token classifier needs a list of words"),
        ('{"text": "good", "label": [0, 1]}', "class", "line 1: the label is a list"),
    ],
)
def test_wrong_labels_name_their_line(read, tokenizer, content, labels, message):
    with pytest.raises(ValueError, match=message):
        batches_of(read(content), tokenizer, labels=labels, label2id=CLASSES)


def test_windows_are_the_whole_text_in_order(read, tokenizer):
    words = WORDS[3:]
    text = "".join(word + ("\n\n" if place % 70 == 0 else " ") for place, word in enumerate(words))
    (batch,) = make_windows(read(text, "a.txt"), tokenizer, length=32, batch_size=99)
    expected = [" ".join(["[CLS]", *words[start : start + 30], "[SEP]"]) for start in range(0, 480, 30)]
    assert spelled(tokenizer, batch["input_ids"]) == expected


def test_few_windows_of_a_long_text_are_spread_and_unbroken(read, tokenizer):
    text = "\n".join(" ".join([word] * 300) for word in WORDS[3:43])
    (batch,) = make_windows(read(text, "a.txt"), tokenizer, length=10, limit=4)
    numbers = batch["input_ids"][:, 1:-1] - tokenizer.convert_tokens_to_ids("w0")
    assert (numbers[:, 0] // 10).tolist() in ([0, 1, 2, 3], [0, 1, 1, 3], [0, 1, 2, 2], [0, 1, 1, 2])
    assert (numbers[:, -1] - numbers[:, 0]).max() <= 1


def test_a_short_text_is_one_window(read, tokenizer):
    (batch,) = make_windows(read("good film", "a.txt"), tokenizer)
    assert spelled(tokenizer, batch["input_ids"]) == ["[CLS] good film [SEP]"]


def test_the_length_fits_the_model(tokenizer):
    assert longest_input(tiny_model("gpt2", n_positions=64), tokenizer) == 64
    assert longest_input(tiny_model("t5"), tokenizer) == 512
    for name in ("RobertaModel", "CamembertModel", "Data2VecTextModel"):
        model = tiny_model("roberta", architecture=name, max_position_embeddings=66, pad_token_id=1)
        assert longest_input(model, tokenizer) == 64
        model(torch.full((1, 64), 5))


def test_a_decoder_may_start_with_token_0():
    assert decoder_start(tiny_model("bart", decoder_start_token_id=0, pad_token_id=1)) == 0


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "FacebookAI/roberta-base", "google-t5/t5-small"])
def test_split_words_give_the_tokens_of_running_text(read, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    (batch,) = batches_of(read(json_lines([{"tokens": ["The", "baker", "kneads"]}])), tokenizer)
    assert batch["input_ids"].tolist() == [tokenizer(" The baker kneads").input_ids]
