"""Fixtures for the pages in Chromium."""

from contextlib import contextmanager

import pytest
from axe_playwright_python.sync_playwright import Axe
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
def visit(browser, platform, username=None, refused=None, **options):
    """A page, signed in if a name is given. A script or console error, or a request to another host, fails the test.

    `refused` is a path that the test gives bad input on purpose.
    """
    faults = []
    with browser.new_context(base_url=platform.url, **options) as context:
        page = context.new_page()
        page.set_default_timeout(120_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on(
            "request", lambda sent: sent.url.startswith((platform.url, "data:", "blob:")) or faults.append(sent.url)
        )
        page.on("console", lambda line: _is_fault(line, page, refused) and faults.append(f"{page.url}: {line.text}"))
        page.on("dialog", lambda dialog: dialog.accept())
        if username:
            sign_in(page, platform, username)
        yield page
    assert not faults, faults


def sign_in(page, platform, username):
    page.goto("/")
    page.get_by_label("Username").fill(username)
    page.get_by_label("Password").fill(platform.credentials["password"])
    page.get_by_role("button", name="Sign in").click()
    page.wait_for_url("/jobs")


def _is_fault(line, page, refused):
    # Chromium also logs a request that a test breaks on purpose, and the status of an error page.
    is_expected = "status of 40" in line.text and line.location["url"].endswith((page.url, refused or page.url))
    is_from_htmx = refused and line.text.startswith(f"Response Status Error Code 401 from {refused},")
    return line.type == "error" and "net::ERR" not in line.text and not is_expected and not is_from_htmx


def flaws(page):
    """Serious findings of axe, wide and light and then at 390 px and dark, and any sideways overflow."""
    found, size, axe = [], page.viewport_size, Axe()
    # The other rules do not depend on the colours or on the width.
    again = {"runOnly": ["color-contrast", "link-in-text-block", "scrollable-region-focusable", "link-name"]}
    for scheme, width, rules in (("light", 1280, {}), ("dark", 390, again)):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        for violation in axe.run(page, options={"resultTypes": ["violations"], **rules}).response["violations"]:
            if violation["impact"] in ("serious", "critical"):
                found.append(f"{page.url} {scheme}: {violation['id']} at {violation['nodes'][0]['html'][:200]}")
        if page.evaluate("document.documentElement.scrollWidth") > width:
            found.append(f"{page.url} is wider than {width} px")
        axe = Axe(axe_script="null")  # It is on the page now.
    page.set_viewport_size(size)
    page.emulate_media(color_scheme="light")
    return found


@pytest.fixture
def page(browser, embedded):
    """For a module that has a platform as its `embedded` fixture."""
    with visit(browser, embedded, embedded.credentials["username"]) as page:
        yield page


@pytest.fixture(scope="module")
def showroom(tmp_path_factory, tiny_model):
    with Showroom(tmp_path_factory.mktemp("showroom"), tiny_model.parent) as showroom:
        yield showroom
