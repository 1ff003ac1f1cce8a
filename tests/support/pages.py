"""Fixtures for the pages in Chromium."""

from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.processes import find_program
from tests.support.showroom import Showroom

expect.set_options(timeout=120_000)

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    chromium = find_program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@contextmanager
def visit(browser, platform, username=None, **options):
    """A page, signed in if a name is given. A script or console error, or a request to another host, fails the test."""
    faults = []
    with browser.new_context(base_url=platform.url, **options) as context:
        page = context.new_page()
        page.set_default_timeout(120_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on(
            "request", lambda sent: sent.url.startswith((platform.url, "data:", "blob:")) or faults.append(sent.url)
        )
        page.on("console", lambda line: _is_fault(line, page) and faults.append(f"{page.url}: {line.text}"))
        page.on("dialog", lambda dialog: dialog.accept())
        if username:
            page.goto("/")
            page.get_by_label("Username").fill(username)
            page.get_by_label("Password").fill(platform.credentials["password"])
            page.get_by_role("button", name="Sign in").click()
            page.wait_for_url("/jobs")
        yield page
    assert not faults, faults


def _is_fault(line, page):
    # Chromium also logs a request that a test breaks on purpose, and the status of an error page.
    is_own_status = "status of 40" in line.text and line.location["url"] == page.url
    return line.type == "error" and "net::ERR" not in line.text and not is_own_status


@pytest.fixture
def page(browser, embedded):
    """For a module that has a platform as its `embedded` fixture."""
    with visit(browser, embedded, embedded.credentials["username"]) as page:
        yield page


@pytest.fixture(scope="module")
def showroom(tmp_path_factory, tiny_model):
    with Showroom(tmp_path_factory.mktemp("showroom"), tiny_model.parent) as showroom:
        yield showroom
