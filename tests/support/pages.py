"""Fixtures for the pages in Chromium. A module that imports them has a platform as its `embedded` fixture."""

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.processes import find_program

expect.set_options(timeout=120_000)

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    chromium = find_program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def page(browser, embedded):
    """Signed in. A script or console error, or a request to another host, fails the test."""
    faults = []
    with browser.new_context(base_url=embedded.url) as context:
        page = context.new_page()
        page.set_default_timeout(120_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on(
            "request", lambda sent: sent.url.startswith((embedded.url, "data:", "blob:")) or faults.append(sent.url)
        )
        # A request that a test breaks on purpose is logged too.
        page.on("console", lambda line: line.type != "error" or "net::ERR" in line.text or faults.append(line.text))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto("/")
        page.get_by_label("Username").fill(embedded.credentials["username"])
        page.get_by_label("Password").fill(embedded.credentials["password"])
        page.get_by_role("button", name="Sign in").click()
        page.wait_for_url("/jobs")
        yield page
    assert not faults, faults
