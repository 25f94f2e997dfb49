"""Chromium and Firefox, driven through Playwright. The page's benchmark uses this too."""

import os
import shutil
from contextlib import contextmanager
from importlib.util import find_spec

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def find_chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


def find_firefox():
    return next(filter(None, map(shutil.which, ("firefox", "firefox-esr"))), None)


def why_no_browser(name="chromium"):
    if find_spec("playwright") is None:
        return "browser tests need Playwright: pip install playwright"
    return None if (find_chromium if name == "chromium" else find_firefox)() else f"browser tests need {name} on PATH"


def is_ci():
    return os.environ.get("CI", "").lower() in ("true", "1")


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_chromium(), args=FLAGS)


@contextmanager
def firefox():
    """The system's own, through WebDriver BiDi."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.firefox.launch(channel="moz-firefox", executable_path=find_firefox())


def new_context(browser, size=(1280, 800), is_phone=False):
    """Stock Firefox cannot be told to go offline or to act as a phone."""
    phone = {"is_mobile": True, "has_touch": True, "device_scale_factor": 2} if is_phone else {}
    options = {"offline": True, **phone} if browser.browser_type.name == "chromium" else {}
    return browser.new_context(viewport={"width": size[0], "height": size[1]}, **options)
