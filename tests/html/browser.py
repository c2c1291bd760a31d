"""Real headless Chromium, for any test of a page: `from tests.html.browser import chromium, open_page`."""

import os
import shutil
from contextlib import contextmanager

import pytest

LAPTOP = {"width": 1280, "height": 800}
PHONE = {"width": 390, "height": 844}


@contextmanager
def launched():
    """FLOPWATCH_CHROMIUM, else a Chromium on PATH, else the one from `playwright install chromium`."""
    from playwright.sync_api import sync_playwright

    names = ("chromium", "chromium-browser", "google-chrome")
    path = os.environ.get("FLOPWATCH_CHROMIUM") or next(filter(None, map(shutil.which, names)), None)
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=[*quiet, "--disable-gpu", "--no-first-run"])
        try:
            yield browser
        finally:
            browser.close()


# Not for the whole session: Playwright holds the thread's event loop for as long as it runs.
@pytest.fixture(scope="module")
def chromium():
    """One tab, since each new one costs a process."""
    pytest.importorskip("playwright")
    with launched() as browser:
        yield browser.new_page()


@pytest.fixture
def open_page(chromium, tmp_path):
    """Opens HTML text as a file. The test fails if the page logs a problem, throws, or requests anything."""
    page, problems, opened = chromium, [], []

    def on_console(message):
        if message.type in ("error", "warning"):
            problems.append(message.text)

    def on_request(request):
        if request.url.partition("#")[0] not in opened:
            problems.append(f"requested {request.url}")

    def on_error(error):
        problems.append(str(error))

    def open_(html, viewport=LAPTOP, color_scheme="light", fragment=""):
        path = tmp_path / f"page-{len(opened)}.html"
        path.write_text(html, encoding="utf-8")
        opened.append(path.as_uri())
        page.set_viewport_size(viewport)
        page.emulate_media(color_scheme=color_scheme)
        page.goto(opened[-1] + fragment)
        return page

    listeners = {"console": on_console, "request": on_request, "pageerror": on_error}
    for event, listener in listeners.items():
        page.on(event, listener)
    yield open_
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert problems == []
