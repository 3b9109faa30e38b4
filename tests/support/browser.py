"""Playwright fixtures for Chromium."""

import pytest
from playwright.sync_api import expect, sync_playwright

from cognition_protocols.sandbox.process import find_browser_executable

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_browser_executable())


@pytest.fixture
def visit(browser):
    """A function that opens a URL. Console messages, dialogs and other requests fail the test."""
    errors, contexts = [], []

    def visit(url, width=1280, height=800):
        base_url = url.partition("#")[0]
        contexts.append(browser.new_context(viewport={"width": width, "height": height}))
        page = contexts[-1].new_page()
        page.set_default_timeout(120_000)
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda payload: errors.append(str(payload)))
        page.on(
            "request",
            lambda request: request.url.startswith(base_url) or errors.append(request.url),
        )
        page.goto(url)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert not errors, "\n".join(errors)
