"""Opening report.html in Chromium."""

import base64
import gzip
import json
import re
import shutil
from contextlib import contextmanager

_TIMEOUT_MILLISECONDS = 180_000
_CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def find_chromium():
    return shutil.which("chromium") or shutil.which("google-chrome")


@contextmanager
def launch_browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_chromium(), args=_CHROMIUM_FLAGS)


@contextmanager
def open_report(browser, directory, width=1280):
    """Yield the drawn page. Fail on exit if it logged an error or requested anything but itself."""
    page, errors = browser.new_page(offline=True, viewport={"width": width, "height": 800}), []
    page.set_default_timeout(_TIMEOUT_MILLISECONDS)
    page.on("pageerror", errors.append)
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or errors.append(request.url))
    try:
        page.goto((directory / "report.html").as_uri())
        wait_until_drawn(page)
        yield page
    finally:
        page.close()
        assert not errors, errors


def wait_until_drawn(page):
    page.wait_for_selector("body[aria-busy=false]")


def choose_option(page, name, label):
    """Choose an option of the select `name` by its label, and wait for the page to respond."""
    page.select_option(f"select[name={name}]", label=label)
    wait_until_drawn(page)


def read_payloads(directory):
    """Return the page's compressed data by name, which a search of its text would miss."""
    matches = re.findall(r'id="payload-([\w-]+)">([^<]*)<', (directory / "report.html").read_text("utf-8"))
    assert matches
    return {name: json.loads(gzip.decompress(base64.b64decode(content))) for name, content in matches}
