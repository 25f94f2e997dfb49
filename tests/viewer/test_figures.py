import numpy as np
import pytest

import headwise as hw
from headwise.viewer.charts import score_map
from tests.viewer.helpers import random_weights

pytest.importorskip("matplotlib")
pytestmark = pytest.mark.filterwarnings("error:Glyph", "error:constrained_layout")


@pytest.mark.parametrize(("name", "start"), [("x.png", b"\x89PNG"), ("x.svg", b"<?xml"), ("x.PDF", b"%PDF")])
def test_each_format_takes_any_token(tmp_path, name, start):
    tokens = ["$\\frac{$", "猫", "مرحبا", "🦩", "</script>"]
    written = hw.view(random_weights(5, 5), tokens).save(tmp_path / name).read_bytes()
    assert written.startswith(start) and b"/Type3" not in written
    assert [path.name for path in tmp_path.iterdir()] == [name]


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
