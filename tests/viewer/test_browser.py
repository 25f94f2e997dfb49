import numpy as np
import pytest

import headwise as hw
from tests.tiny_models import tiny_inputs, tiny_model
from tests.viewer.helpers import random_weights
from tests.viewer.pages import choose, chosen, hover, pixel, pointed, texts


def test_hover_gives_the_recorded_weights_to_the_digit(show):
    import torch

    torch.manual_seed(0)
    layer, x, memory = hw.MultiHeadAttention(16, 4), 3 * torch.randn(2, 9, 16), 3 * torch.randn(2, 13, 16)
    with hw.record(layer) as maps:
        layer(x, memory)
    page = show(hw.view(maps))
    page.select_option("#sample", "1")
    choose(page, "0.2")
    weights = maps["0.2"][1].tolist()
    seen = [hover(page, x, y) for x, y in [(30, 30), (100, 250), (200, 120), (300, 60), (580, 400)]]
    assert seen[0][:2] == (0, 0) and seen[-1][:2] == (8, 12) and len(set(seen)) == 5
    assert [text for *_, text in seen] == [f"{weights[query][key]:.4f}" for query, key, _ in seen]

    page.locator("#queries li").nth(4).hover()
    assert texts(page, "#tooltip .weight") == [f"{weight:.4f}" for weight in sorted(weights[4])[:-6:-1]]
    page.locator("#keys li").nth(7).hover()
    assert texts(page, "#tooltip .weight")[0] == f"{max(row[7] for row in weights):.4f}"


def test_the_colour_under_the_pointer_is_that_of_the_weight_shown_at_any_zoom(show):
    page = show(hw.view(np.tri(40, 30, -3) * (np.arange(30) % 2)))

    def is_dark(x, y):
        return sum(pixel(page, "#heatmap", x, y)) < 300

    for _ in range(2):
        spots = [(x, y) for x in (80, 115, 150, 190, 215, 245) for y in (70, 240, 390)]
        # Where the cells' edges fall depends on the font.
        spots = [(x, y) for x, y in spots if is_dark(x - 2, y - 2) == is_dark(x, y) == is_dark(x + 2, y + 2)]
        dark = [is_dark(x, y) for x, y in spots]
        assert dark == [hover(page, x, y)[2] == "1.0000" for x, y in spots] and 0 < sum(dark) < len(dark)
        page.click("#zoom-in")


def test_tokens_stay_text(show):
    tokens = [
        "</script>",
        "<!--<script>",
        "<img src=x onerror=alert(1)>",
        "&amp;",
        "${data}",
        "\"'\\",
        "猫",
        "مرحبا",
        "🐈",
    ]
    page = show(hw.view(random_weights(9, 9), tokens, title="</title><b>$x"))
    assert texts(page, "#queries li") == texts(page, "#keys li") == tokens
    page.locator("#queries li").nth(2).hover()
    assert texts(page, "#tooltip .label")[0] == tokens[2]
    assert page.title() == "</title><b>$x"
    assert page.locator("img, h1 b").count() == 0


def test_everything_works_from_the_keyboard(show):
    weights = random_weights(2, 3, 4, 4)
    maps = {
        f"{layer}.{head}": weights[layer, head] for layer in range(2) for head in range(3) if (layer, head) != (1, 1)
    }
    page = show(hw.view(maps, ["Ġa", "b", "c", "d"]))
    page.locator('[data-head="0.0"]').focus()
    for key, head in [("ArrowDown", "1.0"), ("ArrowRight", "1.2"), ("ArrowUp", "0.2")]:
        page.keyboard.press(key)
        chosen(page, head)
    for key in ["Tab", "ArrowDown", "ArrowDown", "ArrowDown"]:
        page.keyboard.press(key)
    assert pointed(page) == (2, 0, f"{weights[0, 2, 2, 0]:.4f}") and texts(page, "#tooltip .exact") == ["Ġa"]
    for key in ["Tab", "ArrowUp"]:  # the cursor stays on its query
        page.keyboard.press(key)
    assert texts(page, "#queries .chosen") == ["b"]


def test_sorting_by_role(show):
    even, previous = np.full((8, 8), 1 / 8), np.roll(np.eye(8), -1, 1)
    page = show(hw.view(np.stack([even, 0.7 * previous + 0.3 * even, np.eye(8), previous])))

    def order():
        return page.locator(".head").evaluate_all("tiles => tiles.map(tile => tile.dataset.head)")

    assert texts(page, ".head .role") == ["previous", "self", "previous"]
    page.get_by_role("button", name="previous").click()
    assert order() == ["0.3", "0.1", "0.0", "0.2"]
    page.select_option("#sort", "role")
    assert order() in (["0.2", "0.3", "0.1", "0.0"], ["0.3", "0.1", "0.2", "0.0"])  # the roles tie on the first head
    page.select_option("#sort", "layer")
    assert order() == ["0.0", "0.1", "0.2", "0.3"]


def test_light_and_dark_on_a_narrow_screen_with_nan(show, browser):
    weights = np.eye(4)
    weights[3] = np.nan
    page = show(hw.view(weights))
    assert sum(pixel(page, "#heatmap", 110, 40)) > 700 and hover(page, 40, 240)[2] == "NaN"
    page.mouse.move(0, 0)
    if browser.browser_type.name == "chromium":
        page.emulate_media(color_scheme="dark")
    else:  # stock Firefox cannot be told the system's setting
        page.click("#theme")
    page.locator("[data-theme=dark]").wait_for()
    assert sum(pixel(page, "#heatmap", 110, 40)) < 150
    page.click("#theme")
    assert sum(pixel(page, "#heatmap", 110, 40)) > 700
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_pages_share_a_notebook(show):
    weights = random_weights(2, 2, 3, 3)
    cells = [hw.view(weights[number], ['"></iframe>', "&lt;", "猫"])._repr_html_() for number in range(2)]
    page = show("<meta charset=utf-8><link rel=icon href=data:,>" + "".join(cells))
    frames = [page.frame_locator("iframe").nth(number) for number in range(2)]
    choose(frames[1], "0.1")
    for number, frame in enumerate(frames):
        chosen(frame, f"0.{number}")
        frame.locator("#heatmap").press("ArrowDown")
        assert pointed(frame) == (0, 0, f"{weights[number, number, 0, 0]:.4f}")
        assert texts(frame, "#keys li") == ['"></iframe>', "&lt;", "猫"]


def test_scores_colour_and_sort_the_grid(show):
    scores = {"0.0": 0.5, "0.1": -2.0, "1.0": 1.0}
    page = show(hw.view(random_weights(2, 2, 5, 5), scores=scores, score_label="<b>effect"))
    chosen(page, "0.1")
    assert texts(page, "#score-scale > *") == ["<b>effect", "-2.00", "", "2.00"]
    colours = page.locator(".score").evaluate_all("all => all.map((each) => getComputedStyle(each).backgroundColor)")
    assert colours == ["rgba(33, 102, 172, 0.25)", "rgb(178, 24, 43)", "rgba(33, 102, 172, 0.5)"]
    for order, expected in [("score", "1.0 0.0 0.1"), ("score:lowest", "0.1 0.0 1.0"), ("score:size", "0.1 1.0 0.0")]:
        page.select_option("#sort", order)
        assert texts(page, ".caption") == [*expected.split(), "1.1"]


def test_removed_heads_keep_their_places(show):
    model = hw.remove_heads(tiny_model("bert"), ["0.*", "1.3"])
    page = show(hw.view(model, tiny_inputs("bert")))
    assert texts(page, ".tick")[1:] == ["H0", "H1", "H2", "H3", "L0", "L1"]
    assert texts(page, ".removed") == ["removed"] * 5 and "LABEL_" in page.inner_text("#prediction")


def test_a_layers_mean_and_the_cursor_across_heads(show):
    weights = random_weights(2, 3, 6, 6)
    page = show(hw.view(weights))
    page.focus("#heatmap")
    for key in ("ArrowDown", "ArrowDown", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    page.focus('[data-head="0.0"]')
    page.keyboard.press("ArrowRight")
    chosen(page, "0.1")
    assert pointed(page) == (1, 2, f"{weights[0, 1, 1, 2]:.4f}")
    page.get_by_role("button", name="L1").click()
    page.get_by_role("heading", name="Layer 1: mean of 3 heads").wait_for()
    assert float(pointed(page)[2]) == pytest.approx(weights[1, :, 1, 2].mean(), abs=1e-4)


def test_a_double_click_zooms_about_the_cell_under_it(show):
    page = show(hw.view(random_weights(100, 100)))
    for x, y in [(300, 310), (90, 280)]:
        page.click("#zoom-in")
        page.click("#zoom-fit")
        before = hover(page, x, y)
        for _ in range(3):
            page.locator("#heatmap").dblclick(position={"x": x, "y": y})
            assert hover(page, x, y) == before


@pytest.mark.parametrize("width", [360, 900, 1280])
def test_every_word_of_a_long_sentence_is_drawn_and_tooltips_stay_on_the_screen(show, width):
    words = [f"word{number}" for number in range(41)] + ["x" * 60]
    page = show(hw.view(random_weights(42, 42), words))
    page.evaluate("""() => {
        const { fillText } = CanvasRenderingContext2D.prototype;
        window.drawn = [];
        CanvasRenderingContext2D.prototype.fillText = function (...all) {
            drawn.push(all[0]);
            fillText.apply(this, all);
        };
    }""")
    page.set_viewport_size({"width": width, "height": 700})
    page.focus("#heatmap")
    for key in ["ArrowDown", *["Shift+ArrowRight"] * 5]:
        page.keyboard.press(key)
    page.evaluate("drawn.length = 0")
    page.keyboard.press("ArrowDown")
    assert all(page.evaluate("drawn").count(word) == 2 for word in words[:-1])
    box = page.locator("#tooltip").bounding_box()
    assert box["x"] >= 0 and box["x"] + box["width"] <= width
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_144_heads_at_512_tokens(show):
    weights = random_weights(12, 512, 512)
    page = show(hw.view([weights] * 12))
    choose(page, "11.7")
    first = hover(page, 200, 200)
    for _ in range(4):
        page.locator("#heatmap").press("+")
    page.locator("#heatmap").hover(position={"x": 300, "y": 300})
    page.mouse.down()
    page.mouse.move(700, 250)
    page.mouse.up()
    later = hover(page, 200, 200)
    assert 5 < later[0] - first[0] < 40 and 5 < later[1] - first[1] < 40
    for query, key, text in (first, later):
        assert text == f"{weights[7, query, key]:.4f}"


def test_a_dot_marks_each_head_with_a_whole_cache(show):
    model = tiny_model("gpt2")
    hw.prune_cache(model, keep=0.25, scores={head: head.index for head in hw.list_heads(model)}, eval_texts=0)
    page = show(hw.view(model, tiny_inputs("gpt2")))
    dotted = "tiles => tiles.filter(tile => getComputedStyle(tile, '::after').width == '7px').map(t => t.dataset.head)"
    assert page.eval_on_selector_all(".head", dotted) == ["0.3", "1.3"]
    choose(page, "1.3")
    assert "2 with a whole cache" in texts(page, "#summary")[0] and "whole cache" in texts(page, "#roles")[0]
