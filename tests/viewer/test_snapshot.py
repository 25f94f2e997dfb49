"""Save picture, in a browser."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

import headwise as hw
from tests.viewer.pages import PHONE

MAGENTA = (230, 40, 160)  # the colour of NaN, and of nothing else


def saved(page):
    """The file's name, its pixels, and the texts that were drawn wholly inside it."""
    page.evaluate("""() => {
        HTMLAnchorElement.prototype.click = function () { window.saved = [this.download, this.href, drawn]; };
        const { fillText } = CanvasRenderingContext2D.prototype;
        const drawn = [];
        CanvasRenderingContext2D.prototype.fillText = function (text, x, y) {
            const { actualBoundingBoxLeft: left, actualBoundingBoxRight: right } = this.measureText(text);
            const ends = [x - left, x + right].map((x) => this.getTransform().transformPoint({ x, y }));
            const { width, height, isConnected } = this.canvas;
            if (!isConnected && ends.every(({ x, y }) => x > 0 && y > 0 && x < width && y < height)) drawn.push(text);
            fillText.call(this, text, x, y);
        };
    }""")
    page.click("#save")
    name, address, drawn = page.evaluate("saved")
    return name, np.array(Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2]))).convert("RGB")), drawn


def marked(pixels):
    """Where the weights are NaN, cropped to them."""
    found = (pixels == MAGENTA).all(-1)
    rows, columns = found.nonzero()
    return found[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]


def test_the_whole_head_is_saved_from_a_phone_or_a_scrolled_and_zoomed_panel(show):
    words = [f"word{number}" for number in range(59)] + ["Donaudampfschifffahrtskapitän"]
    view = hw.view(np.where(np.eye(60), np.nan, 0.01), words, title="long " * 60 + "title")
    scrolled = show(view)
    scrolled.click("#zoom-in")
    scrolled.locator("#help").scroll_into_view_if_needed()
    scrolled.locator("#keys li").last.hover()
    for name, pixels, drawn in map(saved, (scrolled, show(view, size=PHONE))):
        assert name == "attention-0.0.png"
        assert [drawn.count(word) for word in words] == [4] * 60 and "long " * 60 + "title" in "".join(drawn)
        assert np.array_equal(marked(pixels), np.kron(np.eye(60), np.ones((24, 24))))


@pytest.mark.parametrize(("queries", "keys"), [(300, 300), (5, 1500), (1, 30)])
def test_every_weight_is_a_sharp_block_of_pixels(show, queries, keys):
    weights = np.indices((queries, keys)).sum(0) % 2 == 0
    weights[-1, -1] = True
    found = marked(saved(show(hw.view(np.where(weights, np.nan, 0))))[1])
    cell = found.shape[0] // queries, found.shape[1] // keys
    assert np.array_equal(found, np.kron(weights, np.ones(cell)))


def test_the_photo_is_saved_as_seen_from_the_chosen_patch(show):
    view = hw.view(np.eye(5)[[1, 1, 1, 2, 1]], image=np.full((8, 8, 3), (250, 10, 20), np.uint8))
    _, pixels, drawn = saved(show(view, "#query=3", PHONE))
    rows, columns = (pixels == (250, 10, 20)).all(-1).nonzero()
    assert (columns.min(), np.ptp(columns), np.ptp(rows)) == (40 + 640, 639, 639)
    assert "Seen from patch 1,0, 0% on [CLS]" in drawn
