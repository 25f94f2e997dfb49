import subprocess
import sys

import numpy as np
import pytest

import headwise as hw
from headwise.viewer.tokens import labels_of
from tests.viewer.helpers import assert_shows, contents, random_weights

WORDS = ["a", "b", "c", "d", "e"]


@pytest.mark.parametrize(
    ("shape", "samples", "last", "index"),
    [
        ((5, 5), 1, "0.0", ()),
        ((3, 5, 5), 1, "0.2", (2,)),
        ((2, 3, 5, 5), 1, "1.2", (1, 2)),
        ((2, 4, 3, 5, 5), 4, "1.2", (1, 3, 2)),
    ],
)
def test_each_rank_of_array(shape, samples, last, index):
    weights = random_weights(*shape)
    for source in (weights, weights.tolist()):
        found = contents(hw.view(source))
        assert len(found) == samples and list(found[-1])[-1] == last
        assert_shows(found[-1][last], weights[index])
        assert found[-1][last]["keys"]["tokens"] == list("01234")


def test_four_axes_are_a_batch_when_the_tokens_are():
    weights = random_weights(2, 3, 5, 5)
    found = contents(hw.view(weights, [WORDS, WORDS[::-1]]))
    assert list(found[1]) == ["0.0", "0.1", "0.2"] and found[1]["0.2"]["keys"]["tokens"] == WORDS[::-1]
    assert_shows(found[1]["0.2"], weights[1, 2])


@pytest.mark.parametrize("keys", [4, 6])
@pytest.mark.parametrize("framework", ["torch", "mlx.core"])
def test_what_a_layer_gives_is_a_batch_unless_the_tokens_are_one_text(framework, keys):
    weights = random_weights(2, 5, 4, keys)
    array = pytest.importorskip(framework).asarray(weights)
    assert_shows(contents(hw.view(array))[1]["0.4"], weights[1, 4])
    assert "2 samples" in hw.view(array).notes[0] and "2 layers" in hw.view(weights).notes[0]
    for layers in (hw.view(array, list("abcdef"[:keys]), query_tokens=list("abcd")), hw.view(list(array))):
        assert_shows(contents(layers)[0]["1.4"], weights[1, 4])
        assert not layers.notes


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("framework", ["torch", "mlx.core"])
def test_other_frameworks(framework, dtype):
    library = pytest.importorskip(framework)
    weights = random_weights(1, 2, 5, 5)
    if framework == "torch":
        array = library.tensor(weights, requires_grad=True).to(getattr(library, dtype))
    else:
        array = library.array(weights).astype(getattr(library, dtype))
    assert_shows(contents(hw.view((array, array), WORDS))[0]["1.1"], array[0, 1].tolist())


def test_uneven_head_counts_and_missing_layers():
    layers = [random_weights(1, 3, 5, 5), None, random_weights(1, 0, 5, 5), random_weights(1, 1, 5, 5)]
    assert list(contents(hw.view(layers))[0]) == ["0.0", "0.1", "0.2", "3.0"]


def test_encoder_and_decoder_tokens_go_to_their_own_axes():
    output = {f"{stack}_attentions": (random_weights(1, 2, 5, 5),) for stack in ("encoder", "decoder", "cross")}
    upper = [word.upper() for word in WORDS]
    found = contents(hw.view(output, WORDS, query_tokens=upper))[0]
    axes = {name: (shown["queries"]["tokens"], shown["keys"]["tokens"]) for name, shown in found.items()}
    assert (axes["encoder.0.1"], axes["decoder.0.1"], axes["cross.0.1"]) == (
        (WORDS, WORDS),
        (upper, upper),
        (upper, WORDS),
    )
    # The lengths agree by chance: the decoder must still not borrow the encoder's tokens.
    assert contents(hw.view(output, WORDS, heads="decoder.*"))[0]["decoder.0.0"]["keys"]["tokens"] == list("01234")


@pytest.mark.parametrize("real", [slice(0, 3), slice(2, 5)])
@pytest.mark.parametrize("told_by", ["mask", "lengths"])
def test_padding_is_left_out(real, told_by):
    keep = np.ones((2, 5), int)
    keep[1] = 0
    keep[1, real] = 1
    weights = random_weights(2, 2, 5, 5) * keep[:, None, None]
    if told_by == "mask":
        view = hw.view([weights], {"attention_mask": keep}, tokens=[WORDS, WORDS])
    else:
        view = hw.view([weights], [WORDS, WORDS[real]])
    shown = contents(view)[1]["0.1"]
    assert shown["keys"]["tokens"] == WORDS[real]
    assert_shows(shown, weights[1, 1, real, real])


def test_a_view_does_not_follow_later_changes_to_the_array():
    weights = random_weights(5, 5)
    view, before = hw.view(weights), weights.copy()
    weights[:] = 0
    assert_shows(contents(view)[0]["0.0"], before)


def test_heads_by_name_and_pattern():
    assert list(contents(hw.view(random_weights(3, 11, 2, 2), heads=["1.10", "1.1"]))[0]) == ["1.10", "1.1"]
    assert list(contents(hw.view(random_weights(3, 2, 2, 2), heads=["2.*", "*.1"]))[0]) == ["2.0", "2.1", "0.1", "1.1"]


def test_planted_patterns_are_labelled_and_even_ones_are_not():
    eye, causal = np.eye(12), np.tri(12) / np.arange(1, 13)[:, None]
    heads = [np.roll(eye, -1, 1), np.roll(eye, 1, 1), eye, eye[[0] * 12], np.full((12, 12), 1 / 12), causal]
    found = list(contents(hw.view(np.stack(heads)))[0].values())
    assert [shown["labels"] for shown in found] == [["previous"], ["next"], ["self"], ["first"], [], []]
    assert found[4]["measures"] == pytest.approx({"entropy": np.log(12), "distance": (12**2 - 1) / 36}, abs=1e-4)


@pytest.mark.parametrize(
    ("size", "length", "grid"),
    [
        ((224, 224), 197, (14, 14, 1)),
        ((224, 224), 261, (16, 16, 5)),
        ((64, 128), 32, (4, 8, 0)),
        ((16, 16), 5, (2, 2, 1)),
    ],
)
def test_patches_tile_the_image(size, length, grid):
    view = hw.view(random_weights(length, length), image=np.zeros((*size, 3), np.uint8))
    picture = contents(view)[0]["0.0"]["keys"]["picture"]
    assert (picture["rows"], picture["columns"], picture["first"]) == grid


@pytest.mark.parametrize(
    ("tokens", "labels"),
    [
        (["The", "Ġcat", "Ċ", "ĠĠ", "Ã©"], ["The", "cat", "↵", "␣␣", "é"]),
        (["Ġç", "Į", "«", "ç"], ["猫 1/3", "猫 2/3", "猫 3/3", "\\xe7"]),
        (["ãģĵ", "ãĤĮ", "ãģ¯"], ["こ", "れ", "は"]),
        (["Hello", "ĊĊ"], ["Hello", "↵↵"]),
        (["čaj", "Ċensu", "łąka"], ["čaj", "Ċensu", "łąka"]),
        (["\x1b[31m", "a\x00", "\uffff"], ["U+001B[31m", "aU+0000", "\\uffff"]),
        (["▁Br", "<0xC3>", "<0xBC>", "▁"], ["Br", "ü 1/2", "ü 2/2", "␣"]),
        (["café", "##s", "", "a\u202eb", "👩\u200d🚀"], ["café", "##s", "∅", "aU+202Eb", "👩\u200d🚀"]),
    ],
)
def test_labels_are_readable(tokens, labels):
    assert labels_of(tokens) == labels


@pytest.mark.parametrize("sharpness", [0.0, 1.0, 1.5, 4.0])
def test_the_page_of_144_heads_at_128_tokens_is_under_4_mb(sharpness):
    # Random weights of middling sharpness are the hardest to compress.
    assert len(hw.view(random_weights(12, 12, 128, 128, sharpness=sharpness)).html.encode()) < 4_000_000


def test_too_large_a_view_is_refused_before_any_weight_is_read():
    terabytes = np.broadcast_to(np.float32(0), (12, 12, 100_000, 100_000))
    with pytest.raises(ValueError, match=r"holds 50,000,000: give a shorter input"):
        hw.view(terabytes)
    with pytest.raises(ValueError, match=r'at most 47 heads, as in heads=\["0\.\*"\]'):
        hw.view(terabytes[..., :1024, :1024])
    assert len(contents(hw.view(terabytes[..., :1024, :1024], heads="0.0"))[0]) == 1


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (None, {}, "no attention weights"),
        ((), {}, "no attention weights"),
        (3, {}, "not int"),
        (np.ones((1,) * 6), {}, r"\[Q, K\]"),
        (np.ones((2, 0, 3)), {}, "empty axis"),
        (np.full((2, 2), -1.5), {}, "apply the softmax"),
        ([[0.5], [0.5, 0.5]], {}, "equal length"),
        (((np.ones((1, 1, 1, 1)),),), {}, "inside headwise.record"),
        (np.eye(5), {"tokens": WORDS[:3]}, "3 tokens, but the weights have 5"),
        (np.eye(5), {"tokens": "a b c d e"}, "list of strings"),
        (np.eye(5), {"tokens": [WORDS] * 2}, "1 samples, but there are tokens for 2"),
        (random_weights(2, 1, 5, 5), {"tokens": [WORDS, WORDS[:3]]}, "gives weight to more"),
        (np.eye(5), {"heads": [7.1]}, "in quotes"),
        (np.eye(5), {"heads": "3.*"}, "no head '3"),
        (np.eye(5), {"roles": {"0.0": "mine"}}, "what find_roles returns"),
        (np.eye(5), {"pair": "text"}, "go with a model"),
        (np.eye(111), {"image": np.zeros((64, 64, 3))}, "do not tile"),
        (np.eye(197), {"image": np.zeros((48, 64, 3))}, "as the model saw it"),
    ],
)
def test_mistakes_are_named(source, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        hw.view(source, **options)


def test_a_wrong_suffix_writes_nothing(tmp_path):
    with pytest.raises(ValueError, match=r"end it in \.html"):
        hw.view(np.eye(2)).save(tmp_path / "page.txt")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_array_path_imports_no_framework():
    script = (
        "import sys, numpy, headwise; headwise.view(numpy.eye(3)).html;"
        "assert not {'torch', 'transformers', 'mlx', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
