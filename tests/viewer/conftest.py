import pytest

from tests.viewer.browser import chromium, firefox, is_ci, new_context, why_no_browser
from tests.viewer.pages import DESKTOP, PHONE, painted


@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.slow) for name in ("chromium", "firefox")])
def browser(request):
    if reason := why_no_browser(request.param):
        (pytest.fail if is_ci() else pytest.skip)(reason)
    with (chromium if request.param == "chromium" else firefox)() as launched:
        yield launched


@pytest.fixture
def show(browser, tmp_path):
    """Opens a view, or any HTML, in a new window with no network. Any message, error, dialog or request fails."""
    contexts, faults = [], []

    def open_page(view, link="", size=DESKTOP):
        path = tmp_path / f"page{len(contexts)}.html"
        contexts.append(new_context(browser, size, is_phone=size == PHONE))
        page = contexts[-1].new_page()
        page.set_default_timeout(120_000)
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith(path.as_uri()) or faults.append(request.url))
        if isinstance(view, str):
            path.write_text(view, encoding="utf-8")
            page.goto(path.as_uri())
        else:
            page.goto(view.save(path).as_uri() + link)
            painted(page)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []
