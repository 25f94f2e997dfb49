"""The viewer in a real JupyterLab, served on the loopback interface."""

import json
import os
import secrets
import subprocess
import sys
import time
from importlib.util import find_spec

import pytest

from tests.viewer.browser import chromium, is_ci, why_no_browser

CELL = "import numpy as np, headwise as hw\nhw.view(np.eye(3)[[[0, 1, 2], [2, 0, 1]]], list('{}'))"


@pytest.fixture
def lab(tmp_path):
    if reason := why_no_browser() or (None if find_spec("jupyterlab") else "this test needs JupyterLab"):
        (pytest.fail if is_ci() else pytest.skip)(reason)
    cells = [
        {
            "cell_type": "code",
            "id": words,
            "source": CELL.format(words),
            "metadata": {},
            "outputs": [],
            "execution_count": None,
        }
        for words in ("abc", "xyz")
    ]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    (tmp_path / "heads.ipynb").write_text(
        json.dumps({"cells": cells, "metadata": kernel, "nbformat": 4, "nbformat_minor": 5})
    )
    token, folders = (
        secrets.token_hex(),
        {f"JUPYTER_{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "DATA", "RUNTIME")},
    )
    flags = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        f"--IdentityProvider.token={token}",
        "--expose-app-in-browser",
    ]
    flags += [
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *flags], cwd=tmp_path, env=os.environ | folders
    ) as server:
        try:
            while (
                not (found := [path.read_text() for path in tmp_path.glob("RUNTIME/jpserver-*.json")]) or not found[0]
            ):
                assert server.poll() is None
                time.sleep(0.2)
            yield f"http://127.0.0.1:{json.loads(found[0])['port']}/lab/tree/heads.ipynb?token={token}"
        finally:
            server.terminate()


@pytest.mark.slow
def test_two_views_work_side_by_side_and_leave_the_notebook_alone(lab):
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1500, "height": 2000})
        page.set_default_timeout(120_000)
        page.goto(lab)
        page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'")
        page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
        first, second = (page.frame_locator('iframe[title="Attention heads"]').nth(number) for number in range(2))
        second.locator('[data-head="0.1"]').click()
        second.get_by_role("heading", name="Head 0.1").wait_for()
        first.get_by_role("heading", name="Head 0.0").wait_for()
        assert [each.locator("#keys li").all_text_contents() for each in (first, second)] == [list("abc"), list("xyz")]
        assert "#" not in page.url
        with page.expect_download() as download:
            second.locator("#save").click()
        assert download.value.path().read_bytes().startswith(b"\x89PNG")
