"""Reading and working a page that is open in a browser."""

DESKTOP, NOTEBOOK, PHONE = (1280, 800), (900, 720), (390, 844)


def painted(page):
    page.locator("#grid[aria-busy=false]").wait_for()


def chosen(page, head):
    page.get_by_role("heading", name=f"Head {head}", exact=True).wait_for()


def choose(page, head):
    page.locator(f'[data-head="{head}"]').click()
    chosen(page, head)


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def pointed(page):
    """The tooltip's query, key and weight."""
    query, key = (int(text[1:]) for text in texts(page, "#tooltip .position"))
    return query, key, texts(page, "#tooltip > .weight")[0]


def hover(page, x, y, canvas="#heatmap"):
    page.locator(canvas).hover(position={"x": x, "y": y})
    return pointed(page)


def pixel(page, canvas, x, y):
    # Read from a copy: Chromium warns about repeated reads of one canvas.
    script = """(canvas, [x, y]) => {
        const pen = new OffscreenCanvas(1, 1).getContext("2d");
        pen.drawImage(canvas, -x, -y);
        return [...pen.getImageData(0, 0, 1, 1).data].slice(0, 3);
    }"""
    return page.locator(canvas).evaluate(script, [x, y])


def link(page):
    """The page's own idea of its address, which Playwright's may trail."""
    return page.evaluate("location.hash")
