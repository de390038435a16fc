"""Headless Chromium, kept from every host but loopback."""

from contextlib import contextmanager

import pytest

from tests.support.programs import program

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    executable = program("chromium")
    playwright.expect.set_options(timeout=90_000)
    with (
        playwright.sync_playwright() as driver,
        driver.chromium.launch(executable_path=executable, args=_FLAGS) as browser,
    ):
        yield browser


@contextmanager
def visiting(browser, url, **options):
    """A page on which no script fails, nothing is blocked, and nothing comes from elsewhere."""
    faults = []
    with browser.new_page(**options) as page:
        page.set_default_timeout(90_000)
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(url) or faults.append(sent.url))
        page.goto(url)
        yield page
    assert not faults
