"""Attention over an image, in a browser."""

import numpy as np
import pytest

import headwise as hw
from tests.viewer.helpers import random_weights
from tests.viewer.pages import DESKTOP, NOTEBOOK, PHONE, choose, hover, link, painted, pixel, pointed, texts

RED = [250, 10, 20]
PHOTO = np.full((224, 224, 3), RED, np.uint8)


def looking_at_themselves():
    """Six heads of DINOv2's shape, a class token and 16 x 16 patches, so that the clear patch is the query."""
    return hw.view(np.broadcast_to(np.eye(257), (1, 6, 257, 257)), image=PHOTO)


def middle(page, row, column):
    """Of a patch, where a user sees it."""
    box = page.locator("#overlay").bounding_box()
    patch = min(box["width"], box["height"]) / 16
    return {"x": (column + 0.5) * patch, "y": (row + 0.5) * patch}


def clear_patches(page, canvas):
    script = """(canvas) => {
        const side = Math.min(canvas.width, canvas.height);
        const pen = new OffscreenCanvas(16, 16).getContext("2d");
        pen.imageSmoothingEnabled = false;
        pen.drawImage(canvas, 0, 0, side, side, 0, 0, 16, 16);
        return [...pen.getImageData(0, 0, 16, 16).data].filter((_, at) => at % 4 === 0);
    }"""
    return [divmod(at, 16) for at, red in enumerate(page.locator(canvas).evaluate(script)) if red > 200]


def assert_seen_from(page, row, column):
    painted(page)
    assert page.inner_text("#overlay-caption").startswith(f"Seen from patch {row},{column},")
    assert clear_patches(page, "#overlay") == clear_patches(page, '[data-head="0.3"] canvas') == [(row, column)]


def test_what_the_query_does_not_look_at_is_dark(show):
    weights = random_weights(5, 5)
    weights[0] = [0, 0, 1, 0, 0]
    page = show(hw.view(weights, image=PHOTO))
    assert pixel(page, "#overlay", 250, 60) == RED and pixel(page, "#overlay", 60, 250)[0] < 50
    assert hover(page, 250, 60, "#overlay") == (0, 2, "1.0000")
    page.locator("#overlay").click(position={"x": 60, "y": 250})
    assert hover(page, 250, 250, "#overlay") == (3, 4, f"{weights[3, 4]:.4f}")


@pytest.mark.parametrize("size", [DESKTOP, NOTEBOOK, PHONE])
def test_the_first_click_picks_the_patch_under_it(show, browser, size):
    page = show(looking_at_themselves(), size=size)
    photo = page.locator("#overlay")
    assert photo.evaluate("each => each.width / each.height") == pytest.approx(
        photo.evaluate("each => each.clientWidth / each.clientHeight"), rel=0.01
    )
    is_touched = size == PHONE and browser.browser_type.name == "chromium"
    (photo.tap if is_touched else photo.click)(position=middle(page, 14, 12))
    assert_seen_from(page, 14, 12)


def test_the_picture_the_tooltip_and_the_grid_share_one_query(show):
    page = show(looking_at_themselves())
    page.click("#overlay", position=middle(page, 14, 12))
    page.click("#heatmap", position={"x": 150, "y": 150})
    query = pointed(page)[0]
    assert hover(page, 30, 30, "#overlay")[0] == query != 237
    assert_seen_from(page, *divmod(query - 1, 16))

    # The heat map's cell follows a patch, and a patch the cell. Hovering over other rows leaves no trace.
    page.click("#overlay", position=middle(page, 2, 3))
    hover(page, 200, 200)
    page.mouse.move(0, 0)
    assert_seen_from(page, 2, 3)
    page.locator("#heatmap").press("ArrowDown")
    assert_seen_from(page, 2, 4)
    choose(page, "0.1")
    assert_seen_from(page, 2, 4)


def test_a_tap_on_the_heat_map_chooses_its_query_and_a_drag_does_not(show, browser):
    page = show(looking_at_themselves(), size=PHONE)
    heat_map = page.locator("#heatmap")
    heat_map.scroll_into_view_if_needed()
    (heat_map.tap if browser.browser_type.name == "chromium" else heat_map.click)(position={"x": 150, "y": 150})
    patch = divmod(pointed(page)[0] - 1, 16)
    assert_seen_from(page, *patch)
    page.click("#zoom-in")
    heat_map.drag_to(heat_map, source_position={"x": 200, "y": 250}, target_position={"x": 150, "y": 200})
    page.mouse.move(0, 0)
    assert_seen_from(page, *patch)


def test_a_link_holds_the_patch_and_back_undoes_it(show):
    view = looking_at_themselves()
    page = show(view)
    for patch in [(14, 12), (3, 0)]:
        page.click("#overlay", position=middle(page, *patch))
    assert_seen_from(show(view, link(page)), 3, 0)
    page.evaluate("history.back()")
    page.get_by_text("patch 14,12").wait_for()
    assert_seen_from(page, 14, 12)
    for query in ("257", "-1", "1.5"):
        page.evaluate(f"location.hash = 'query={query}'")
        page.get_by_text(f"This page has no query {query}, so query 0 is shown.").wait_for()
        assert texts(page, "#overlay-caption bdi") == ["[CLS]"]


def test_a_word_that_reads_an_image_is_chosen_on_the_heat_map(show):
    maps = {"encoder.0.0": np.eye(257), "cross.0.0": np.eye(257)[[1, 18, 35]]}
    page = show(hw.view(maps, image=PHOTO, query_tokens=["a", "b", "c"]), "#head=encoder.0.0&query=2")
    assert clear_patches(page, '[data-head="cross.0.0"] canvas') == [(0, 0)]
    choose(page, "cross.0.0")
    for _ in range(2):
        page.locator("#heatmap").press("ArrowDown")
    painted(page)
    assert texts(page, "#overlay-caption bdi") == ["b"]
    assert clear_patches(page, "#overlay") == clear_patches(page, '[data-head="cross.0.0"] canvas') == [(1, 1)]
