"""Chromium, as found on PATH, under Playwright.

A conftest imports the fixtures: `from tests.support.browser import browser, new_page, page`.
"""

import re
import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.waiting import DEADLINE_S

_PROGRAMS = ("chromium", "chromium-browser", "google-chrome")
# The first two would start a renderer for each window's address bar, and double the cost of a page.
# Giving any replaces Playwright's own list, from which the others are.
_UNWANTED_FEATURES = """
    WebUIOmniboxPopup WebUIOmniboxAimPopup AimEnabled DestroyProfileOnBrowserClose HttpsUpgrades
    HttpsFirstBalancedModeAutoEnable LensOverlay MediaRouter NetworkTimeServiceQuerying
    OptimizationHints PaintHolding PreconnectToSearch AvoidUnnecessaryBeforeUnloadCheckSync
"""
_FLAGS = [
    f"--disable-features={','.join(_UNWANTED_FEATURES.split())}",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
_REPORT_VIOLATIONS = """addEventListener("securitypolicyviolation",
    (event) => console.error(`CSP violation: ${event.violatedDirective} ${event.blockedURI}`))"""


class Problems(list):
    """What went wrong in a page: console errors, exceptions, pop-ups, requests to other hosts."""

    def __init__(self):
        super().__init__()
        self._expected = []

    def allow(self, pattern):
        """Chromium logs every failed request as an error, such as "status of 401"."""
        self._expected.append(pattern)

    def unexpected(self):
        return [text for text in self if not any(re.search(p, text) for p in self._expected)]

    def watch(self, page):
        page.problems = self
        page.on("console", lambda line: self._note(line.type == "error", line.text))
        page.on("pageerror", lambda error: self.append(f"exception: {error.stack}"))
        page.on("dialog", self._dismiss)
        page.on("request", lambda request: self._note_host(request.url))
        page.on("websocket", lambda socket: self._note_host(socket.url))

    def _note(self, is_problem, text):
        if is_problem:
            self.append(text)

    def _note_host(self, url):
        is_local = urlsplit(url).hostname in (None, "127.0.0.1", "localhost")
        self._note(not is_local, f"request to another host: {url}")

    def _dismiss(self, dialog):
        self.append(f"pop-up: {dialog.message}")
        dialog.dismiss()


@pytest.fixture(scope="module")
def browser():
    """Not for the whole session: while Playwright is open, `asyncio.run` fails in this thread."""
    program = next(filter(None, map(shutil.which, _PROGRAMS)), None)
    if program is None:
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=DEADLINE_S * 1000)
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=program, args=_FLAGS)
        yield chromium
        chromium.close()


@pytest.fixture
def new_page(browser):
    """Opens pages that share nothing, with the options of Playwright's `new_context`.

    The test fails if one has a problem that `page.problems.allow(pattern)` did not announce.
    """
    contexts, problems = [], Problems()

    def open_page(**options):
        contexts.append(context := browser.new_context(**{"locale": "en-US"} | options))
        context.set_default_timeout(DEADLINE_S * 1000)
        context.add_init_script(_REPORT_VIOLATIONS)
        context.on("page", problems.watch)
        return context.new_page()

    yield open_page
    unexpected = problems.unexpected()
    for context in contexts:
        context.close()
    assert unexpected == []


@pytest.fixture
def page(new_page):
    return new_page()
