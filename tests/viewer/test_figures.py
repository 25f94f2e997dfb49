from xml.etree import ElementTree

import numpy as np
import pytest

import headwise as hw
from headwise.viewer.charts import score_map
from headwise.viewer.paper import save_figure
from tests.viewer.helpers import random_weights

pytest.importorskip("matplotlib")
pytestmark = pytest.mark.filterwarnings("error:Glyph", "error:constrained_layout")


@pytest.mark.parametrize(("name", "start"), [("x.png", b"\x89PNG"), ("x.svg", b"<?xml"), ("x.PDF", b"%PDF")])
def test_each_format_takes_any_token(tmp_path, name, start):
    tokens = ["$\\frac{$", "猫", "مرحبا", "🦩", "</script>"]
    written = hw.view(random_weights(5, 5), tokens).save(tmp_path / name).read_bytes()
    assert written.startswith(start) and b"/Type3" not in written
    assert [path.name for path in tmp_path.iterdir()] == [name]


CONTROLS = "".join(map(chr, [*range(32), *range(127, 160), 0xD800, 0xDC80, 0xFFFE, 0xFFFF])).replace("\n", "")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["large", "tiled", "scores"])
def test_control_characters_stay_text_in_every_format(tmp_path, kind):
    heads = [f"s\x1b[32m.0.{index}" for index in range(7 if kind == "tiled" else 1)]
    scores, label = dict.fromkeys(heads, 1.0), f"\x1b[31m{CONTROLS}"
    maps = dict.fromkeys(heads, random_weights(4, 4))
    view = hw.view(maps, ["\x1b[33m", "\x00", "\x0c", "\uffff"], scores=scores, score_label=label, title=label)
    figure = score_map(scores, label=label) if kind == "scores" else view.figure()
    figure.set_layout_engine("none")  # the label is longer than the figure
    for name in ("x.png", "x.pdf", "x.svg"):
        save_figure(figure, tmp_path / name)
    ElementTree.parse(tmp_path / "x.svg")
    written = (tmp_path / "x.svg").read_text(encoding="utf-8")
    assert r"\x1b[31m\x00\x01" in written and r"s\x1b[32m" in written and set(CONTROLS) & set(written) <= {"\t"}
    assert ("U+001B[33m" in written) == (kind == "large")


def test_a_few_heads_are_drawn_with_their_tokens():
    weights = random_weights(2, 2, 3, 2, 3)
    panel = (
        hw.view(weights, [list("abc"), list("def")], query_tokens=[list("wx"), list("yz")])
        .figure("1.2", sample=1)
        .axes[0]
    )
    assert panel.get_title() == "Head 1.2"
    assert [label.get_text() for label in panel.get_xticklabels() + panel.get_yticklabels()] == list("defyz")
    np.testing.assert_allclose(panel.images[0].get_array(), weights[1, 1, 2], atol=5.1e-5)


def test_many_heads_are_tiled_and_keep_thin_lines():
    figure = hw.view(np.broadcast_to(np.eye(300), (2, 4, 300, 300))).figure()
    tiles = figure.axes[0].images
    assert len(tiles) == 8 and [text.get_text() for text in figure.axes[0].texts] == ["self"] * 8
    assert len(tiles[0].get_array()) < 100 and (np.diag(tiles[0].get_array()) == 1).all()


def test_the_attended_patch_is_the_clear_one():
    weights = np.eye(7)[[3] * 7]
    veil = hw.view(weights, image=np.zeros((20, 30, 3), np.uint8)).figure().axes[0].images[1].get_array()
    assert (veil[..., 3] == 0).tolist() == [[False, False, True], [False, False, False]]


def test_score_map_puts_each_score_in_its_place():
    figure = score_map({"encoder.0.1": 2.0, "encoder.1.0": 3.0, "cross.1.1": -1.0})
    assert figure.axes[0].images[0].get_array().tolist() == [[None, 2.0], [3.0, None]]
    assert figure.axes[1].get_title() == "cross" and figure.axes[1].images[0].get_clim() == (-3, 3)
