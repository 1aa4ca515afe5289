"""The Chromium on PATH, for the tests and benchmarks of the pages."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.review import TIMEOUT_SECONDS

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
_OFFLINE_FLAGS = ("--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync")

expect.set_options(timeout=1000 * TIMEOUT_SECONDS)


@contextmanager
def launch_chromium():
    with sync_playwright() as driver, driver.chromium.launch(executable_path=CHROMIUM, args=_OFFLINE_FLAGS) as browser:
        yield browser


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("there is no Chromium on PATH")
    with launch_chromium() as browser:
        yield browser


@contextmanager
def open_tab(browser, url, **context_options):
    """Yield a tab on `url`. Fail on a script error, a policy violation, or a request to another origin."""
    problems = []
    with browser.new_context(**context_options) as context:
        context.set_default_timeout(1000 * TIMEOUT_SECONDS)
        tab = context.new_page()
        tab.on("pageerror", problems.append)
        tab.on("request", lambda request: request.url.startswith(url) or problems.append(request.url))
        tab.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message.text))
        tab.goto(url)
        yield tab
    assert problems == []


@contextmanager
def serve_and_open_tab(browser, server, **context_options):
    with server.serve_in_background() as url, open_tab(browser, url, **context_options) as tab:
        yield tab


def wait_for_state(tab, state):
    """Wait until the page's state machine is in `state`."""
    expect(tab.locator("body")).to_have_attribute("data-state", state)
