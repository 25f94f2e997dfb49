"""What a view says beside the weights: scores, predictions, removed heads and the meaning of each axis."""

import numpy as np
import pytest
import torch
import transformers

import headwise as hw
from tests.models.helpers import tiny_tokenizer
from tests.tiny_models import SMALL, tiny_inputs, tiny_model
from tests.viewer.helpers import assert_shows, contents, described, random_weights


def texts_in(figure):
    return [text.get_text() for panel in figure.axes for text in panel.texts]


@pytest.mark.parametrize("source", ["model", "maps", "checkpoint"])
def test_a_layer_and_a_column_that_were_removed_are_marked(source, tmp_path):
    model, batch = hw.remove_heads(tiny_model("bert"), ["0.*", "1.3"]), tiny_inputs("bert")
    if source == "checkpoint":
        hw.save(model, tmp_path / "model")
        model = hw.load(tmp_path / "model")
    with hw.record(model) as maps:
        model(**batch)
    view = hw.view(maps if source == "maps" else model, batch)
    assert [each["name"] for each in described(view)["removed"]] == ["0.0", "0.1", "0.2", "0.3", "1.3"]
    figure = view.figure()
    assert texts_in(figure).count("removed") == 5
    assert [len(ticks) for ticks in (figure.axes[0].get_xticks(), figure.axes[0].get_yticks())] == [4, 2]


def test_heads_that_were_left_out_are_not_called_removed():
    model = hw.remove_heads(tiny_model("bert"), ["0.1", "1.3"])
    assert [each["name"] for each in described(hw.view(model, tiny_inputs("bert"), heads="1.*"))["removed"]] == ["1.3"]


@pytest.mark.parametrize("images", [1, 2])
@pytest.mark.parametrize("source", ["model", "maps"])
def test_each_tower_of_clip_has_its_own_axes(images, source):
    text = {**SMALL, "vocab_size": 64, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.CLIPConfig(text_config=text, vision_config={**SMALL, "image_size": 16, "patch_size": 4})
    model, mask = transformers.CLIPModel(config).eval(), (torch.arange(17) < 4).long().repeat(2, 1)
    batch = {"input_ids": 5 * mask, "attention_mask": mask, "pixel_values": torch.randn(images, 3, 16, 16)}
    with hw.record(model) as maps:
        model(**batch)
    found = contents(hw.view(model if source == "model" else maps, batch))[1]
    assert_shows(found["text_model.1.2"], maps["text_model.1.2"][1, :4, :4], 1e-6)
    assert_shows(found["vision_model.1.2"], maps["vision_model.1.2"][-1], 1e-6)
    assert (
        found["vision_model.1.2"]["keys"]["picture"]["rows"] == 4 and "picture" not in found["text_model.1.2"]["keys"]
    )


def test_a_row_of_cross_attention_says_what_it_predicts():
    found = contents(hw.view(tiny_model("t5"), "w5 w6", target="w7 w8", tokenizer=tiny_tokenizer(), roles=False))[0]
    assert found["cross.0.0"]["queries"]["labels"][-3:] == ["w7 → w8", "w8 → [SEP]", "[SEP]"]
    assert found["decoder.0.0"]["queries"]["labels"][-3:] == ["w7", "w8", "[SEP]"]


def test_the_text_behind_an_unknown_token_is_kept():
    view = hw.view(tiny_model("bert"), ["w5", "w6 ☃"], pair=["w7", "<Zoë"], tokenizer=tiny_tokenizer(), roles=False)
    keys = contents(view)[1]["0.0"]["keys"]
    assert keys["labels"] == ["[CLS]", "w6", "[UNK] ☃", "[SEP]", "[UNK] <", "[UNK] Zoë", "[SEP]"]
    assert keys["tokens"][2] == "[UNK]"


@pytest.mark.parametrize(
    ("family", "architecture", "text", "place"),
    [("bert", None, "w5 w6", ()), ("gpt2", None, "w5 w6", (-1,)), ("bert", "BertForMaskedLM", "w5 [MASK]", (2,))],
)
def test_the_prediction_is_the_models_own_for_that_text_alone(family, architecture, text, place):
    model, tokenizer = tiny_model(family, architecture=architecture), tiny_tokenizer()
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    chance, best = model(**tokenizer(text, return_tensors="pt")).logits[(0, *place)].softmax(-1).max(-1)
    name = f'"{tokenizer.convert_ids_to_tokens(int(best))}"' if place else model.config.id2label[int(best)]
    shown = described(hw.view(model, [f"w9 w9 w9 {text}", text], tokenizer=tokenizer, roles=False))["predictions"]
    assert shown[1].rpartition(": ")[2].startswith(f"{name} {chance:.1%}")


@pytest.mark.parametrize(
    ("spelling", "shown"), [("Ċ", "↵"), ("ãģ¯", "は"), ("ãģ", "\\xe3\\x81"), ("Ġa", "a"), ("ĉ", "⇥")]
)
def test_a_predicted_token_is_shown_as_its_characters(spelling, shown):
    tokenizer = transformers.GPT2Tokenizer(vocab={"<|endoftext|>": 0, "b": 1, spelling: 2}, merges=[])
    model = tiny_model("gpt2")
    model.lm_head.bias = torch.nn.Parameter(100.0 * (torch.arange(model.config.vocab_size) == 2))
    [prediction] = described(hw.view(model, "bb", tokenizer=tokenizer, roles=False))["predictions"]
    assert prediction.startswith(f'next token: "{shown}" 100.0%')


def test_control_characters_are_spelled_out_on_a_page():
    model = tiny_model("bert", id2label={0: "\x1b[31mred", 1: "\x00"})
    names = {"title": "\x1b[31mA\x00\udc80", "score_label": "\x07B", "scores": {"0.0": 1.0}}
    view = hw.view(model, "w5", tokenizer=tiny_tokenizer(), roles=False, **names)
    assert r"<title>\x1b[31mA\x00\udc80</title>" in view.html and described(view)["scores"]["label"] == r"\x07B"
    assert r"\x1b[31mred" in described(view)["predictions"][0]


def test_a_taggers_entities_and_a_readers_answer_are_shown():
    tagger = tiny_model("bert", architecture="BertForTokenClassification", id2label={0: "O", 1: "I-LOC"})
    tagger.classifier.bias.data[1] = 100
    reader = tiny_model("bert", architecture="BertForQuestionAnswering")
    views = [hw.view(model, "w5 w6", tokenizer=tiny_tokenizer(), roles=False) for model in (tagger, reader)]
    assert described(views[0])["predictions"] == ['"w5 w6" LOC']
    assert described(views[1])["predictions"][0].startswith('answer: "')


def test_scores_colour_and_sort_a_figure():
    scores = {f"{layer}.{index}": 4.0 * layer + index - 6 for layer in range(2) for index in range(4)}
    view = hw.view(random_weights(2, 4, 5, 5), scores=scores, score_label="$effect")
    figure = view.figure(sort=True)
    assert texts_in(figure)[:4] == ["1", "1.3", "0", "1.2"]
    assert (figure.axes[-1].get_ylabel(), figure.axes[-1].get_ylim()) == ("$effect", (-6, 6))
    red, _, blue, _ = figure.axes[0].texts[-2].get_bbox_patch().get_facecolor()
    assert red > 2 * blue
    assert view.figure("0.1").axes[0].get_title() == "Head 0.1: $effect -5"


@pytest.mark.parametrize(
    ("scores", "message"),
    [({"7.7": 1}, "which this view lacks"), ({"0.0": np.nan}, "finite"), ({"0.0": "1"}, "finite"), ([1], "must map")],
)
def test_wrong_scores_are_named(scores, message):
    with pytest.raises((ValueError, TypeError), match=message):
        hw.view(random_weights(2, 5, 5), scores=scores)


def test_a_figure_of_an_image_takes_a_patch_and_states_the_weight_on_the_class_token():
    weights = np.eye(5)[[0, 1, 2, 4, 4]] * 0.75
    weights[:, 0] += 0.25
    view = hw.view(weights, image=np.zeros((8, 8, 3), np.uint8))
    panel = view.figure(query=(1, 0)).axes[0]
    assert panel.texts[0].get_text() == "from patch 1,0, 25% on CLS"
    assert (panel.images[1].get_array()[..., 3] == 0).tolist() == [[False, False], [False, True]]
    with pytest.raises(ValueError, match="no patch 2,0"):
        view.figure(query=(2, 0))


def test_a_layers_mean_and_one_querys_weights():
    weights = random_weights(2, 3, 5, 5)
    view = hw.view(weights)
    np.testing.assert_allclose(view.weights("1.*"), weights[1].mean(0), atol=1e-4)
    np.testing.assert_allclose(view.weights("1.2", query=-2), weights[1, 2, 3], atol=1e-4)
    panel = view.figure(mean=True).axes[1]
    assert panel.get_title() == "Layer 1: mean of its heads"
    np.testing.assert_allclose(panel.images[0].get_array(), weights[1].mean(0), atol=2e-4)
    for row in (weights[0, 0, 0], list(weights[0, 0, 0]), weights[0, 0, 0].tolist()):
        shown = contents(hw.view(row, list("abcde")))[0]["0.0"]
        assert_shows(shown, weights[0, 0, :1])
        assert shown["keys"]["tokens"] == list("abcde")


@pytest.mark.parametrize("source", ["model", "maps"])
def test_the_heads_that_keep_their_whole_cache_are_marked(source):
    model, batch = tiny_model("llama"), tiny_inputs("llama")
    assert described(hw.view(model, batch))["wholeCache"] == []
    hw.prune_cache(model, keep=0.25, scores={head: head == "1.4" for head in hw.list_heads(model)}, eval_texts=0)
    with hw.record(model) as maps:
        model(**batch)
    view = hw.view(maps if source == "maps" else model, batch)
    assert described(view)["wholeCache"] == ["1.3", "1.4", "1.5"]
    assert texts_in(view.figure()).count("whole\ncache") == 3
    assert ["whole cache" in panel.get_title() for panel in view.figure(["0.4", "1.4"]).axes[:2]] == [False, True]
