"""Links, history and what is in sight, in a browser."""

import pytest

import headwise as hw
from tests.tiny_models import tiny_inputs, tiny_model
from tests.viewer.helpers import random_weights
from tests.viewer.pages import DESKTOP, PHONE, choose, chosen, link, texts


def in_sight(tile):
    return tile.evaluate("""(tile) => {
        const { left, top, right, bottom } = tile.getBoundingClientRect();
        const corners = [[left + 3, top + 3], [right - 3, bottom - 3]];
        return corners.every((corner) => tile.contains(document.elementFromPoint(...corner)));
    }""")


def back(page):
    page.evaluate("new Promise((done) => { addEventListener('hashchange', () => done()); history.back(); })")


def test_the_url_is_the_state_and_back_undoes_a_choice(show):
    view = hw.view(random_weights(2, 2, 3, 5, 5), [list("abcde"), list("vwxyz")])
    page = show(view)
    choose(page, "1.2")
    page.select_option("#sample", "1")
    page.select_option("#sort", "measure:entropy")

    def state(page, word):
        page.locator("#keys li", has_text=word).wait_for()
        return page.inner_text("#name"), page.input_value("#sample"), page.locator(".ranked").count()

    assert state(show(view, link(page)), "v") == ("Head 1.2", "1", 1)
    for word, sample in [("v", "1"), ("a", "0")]:
        back(page)
        assert state(page, word) == ("Head 1.2", sample, 0) and page.input_value("#sort") == "layer"
    back(page)
    chosen(page, "0.0")


@pytest.mark.parametrize("is_held", [False, True])
def test_a_run_of_arrow_keys_is_one_entry_in_the_history(show, is_held):
    page = show(hw.view(random_weights(12, 6, 3, 3)))
    choose(page, "0.1")
    entries = page.evaluate("history.length")
    for _ in range(70):
        (page.keyboard.down if is_held else page.keyboard.press)("ArrowRight")
    page.keyboard.up("ArrowRight")
    chosen(page, "11.5")
    assert "head=11.5" in link(page) and page.evaluate("history.length") == entries + 1
    choose(page, "11.0")
    for head in ("11.5", "0.1"):
        back(page)
        chosen(page, head)


def test_a_link_to_what_the_page_lacks_says_so(show):
    page = show(hw.view(hw.remove_heads(tiny_model("bert"), ["1.3"]), tiny_inputs("bert")), "#head=1.3")
    assert page.inner_text("#notice") == "Head 1.3 was removed, so head 0.0 is shown."
    choose(page, "0.1")
    assert page.locator("#notice").is_hidden()
    page.evaluate("location.hash = 'head=<b>9.9&sample=70&sort=constructor'")
    chosen(page, "0.0")
    assert page.inner_text("#notice") == (
        "This page has no head <b>9.9, so head 0.0 is shown. This page has no sample 70, so sample 0 is shown."
    )


@pytest.mark.parametrize("size", [DESKTOP, PHONE])
def test_a_linked_head_and_the_top_of_a_ranking_are_in_sight(show, size):
    page = show(hw.view(random_weights(24, 12, 3, 3)), "#head=20.11", size)
    linked = page.locator('[data-head="20.11"]')
    assert in_sight(linked) and page.evaluate("scrollY") == 0
    page.select_option("#sort", "measure:entropy")
    assert in_sight(page.locator(".head").first)
    page.select_option("#sort", "layer")
    assert in_sight(linked)


@pytest.mark.parametrize("size", [DESKTOP, PHONE])
def test_no_score_is_cut_short(show, size):
    names = [f"{stack}.0.{index}" for stack in ("cross", "vision_model.encoder") for index in range(24)]
    view = hw.view(dict.fromkeys(names, random_weights(4, 4)), scores=dict.fromkeys(names, -1.25e-11))
    cut = (
        "all => all.filter((each) => each.scrollWidth > each.clientWidth || each.scrollHeight > each.clientHeight + 1)"
    )
    page = show(view, size=size)
    assert page.locator(".score").evaluate_all(cut + ".length") == 0
    page.select_option("#sort", "measure:entropy")
    assert page.locator(".caption, .score").evaluate_all(cut + ".length") == 0
    assert texts(page, ".caption span") == [page.inner_text("#measures").split()[4]] * 48
