"""The page's size, and how soon it answers in Chromium: python -m benchmarks.viewer [MODEL]

A page is usable once its heat map has answered a key press with a weight. Thumbnails fill in meanwhile.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import headwise as hw
from headwise.data.samples import PASSAGES
from tests.viewer.browser import chromium
from tests.viewer.helpers import random_weights


def opening_times(browser, path):
    """Seconds from the start of navigation until the page is usable, and until every thumbnail is drawn."""
    page = browser.new_page(viewport={"width": 1440, "height": 900})
    start = time.perf_counter()
    page.goto(path.as_uri(), wait_until="commit")
    page.locator("#name:not(:empty)").wait_for()
    page.locator("#heatmap").press("ArrowDown")
    page.locator("#tooltip .weight").wait_for()
    usable = time.perf_counter() - start
    page.locator("#grid[aria-busy=false]").wait_for()
    complete = time.perf_counter() - start
    page.close()
    return usable, complete


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="google-bert/bert-base-uncased")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    text = " ".join(PASSAGES * 2)
    sources = {
        options.model: lambda length: hw.view(options.model, text, max_length=length, roles=False),
        # Random weights of middling sharpness are the hardest to compress.
        "random, 12 x 12 heads": lambda length: hw.view(random_weights(12, 12, length, length, sharpness=1.0)),
    }
    print(f"Medians of {options.rounds} openings.\n")
    print("| Weights | Tokens | Size, MB | Usable, s | All thumbnails, s |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        for name, make in sources.items():
            for length in (128, 512):
                path = make(length).save(Path(folder, "page.html"))
                times = [opening_times(browser, path) for _ in range(options.rounds)]
                usable, complete = map(statistics.median, zip(*times, strict=True))
                print(f"| {name} | {length} | {path.stat().st_size / 1e6:.1f} | {usable:.1f} | {complete:.1f} |")


if __name__ == "__main__":
    main()
