"""Views of differences between two sets of weights."""

import numpy as np
import pytest

import headwise as hw
from tests.viewer.helpers import random_weights

CHANGE = np.array([[0.5, -0.5], [0.0, -0.25]])
COLOURS = "tile => [...tile.getContext('2d').getImageData(0, 0, 2, 2).data]"


def test_a_difference_keeps_its_sign_and_gets_no_roles():
    change = random_weights(2, 5, 5) - random_weights(2, 5, 5, seed=1)
    view = hw.view({"0.0": change[0], "0.1": change[1], "1.0": np.eye(5)})
    np.testing.assert_allclose(view.weights("0.1"), change[1], atol=6e-5)
    np.testing.assert_allclose(view.weights("0.*"), change.mean(0), atol=6e-5)
    assert '"entropy"' not in view.html and '"held"' not in view.html


@pytest.mark.parametrize("mean", [False, True])
def test_a_figure_draws_rises_blue_and_falls_red(mean):
    pytest.importorskip("matplotlib")
    figure = hw.view({"0.0": CHANGE, "0.1": CHANGE}).figure(mean=mean)
    figure.draw_without_rendering()
    image = figure.axes[0].images[0]
    (rise, fall), (level, _) = image.to_rgba(image.get_array())
    assert rise[2] > 3 * rise[0] and fall[0] > 3 * fall[2] and min(level) > 0.9
    assert figure.axes[-1].get_ylim() == pytest.approx((-0.5, 0.5))


def test_a_figure_tints_an_image_by_the_sign():
    pytest.importorskip("matplotlib")
    figure = hw.view(np.tile(CHANGE.ravel(), (4, 1)), image=np.zeros((32, 32, 3), np.uint8)).figure()
    rise, fall = figure.axes[0].images[1].get_array()[0]
    assert rise[2] > rise[0] and fall[0] > fall[2]


def test_the_page_draws_rises_blue_and_falls_red(show):
    page = show(hw.view({"0.0": CHANGE, "0.1": CHANGE * 0}), "#head=0.mean")
    rise, fall, level, _ = np.reshape(page.locator(".head canvas").first.evaluate(COLOURS), (4, 4))
    assert rise[2] > 3 * rise[0] and fall[0] > 3 * fall[2] and min(level) > 240
    page.locator("#heatmap").focus()
    page.keyboard.press("ArrowRight")
    page.keyboard.press("ArrowRight")
    assert page.locator("#tooltip .weight").inner_text() == "-0.2500"
    assert page.locator("#scale").inner_text().split() == ["-0.2500", "0.2500"]
