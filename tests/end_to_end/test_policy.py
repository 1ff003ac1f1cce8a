"""The pages that libraries draw, under the content security policy. Chromium logs a violation, which fails the test."""

import pytest
from playwright.sync_api import expect

from tests.support import pages

browser, page = pages.browser, pages.page
pytestmark = pytest.mark.slow


def test_the_admin_site_works(page):
    page.goto("/admin/")
    for link in ("Users", "admin", "Teams", "Default"):
        page.get_by_role("link", name=link, exact=True).first.click()
    page.get_by_text("Add another Membership").click()

    expect(page.locator("#id_memberships-1-role")).to_be_visible()


def test_the_api_docs_can_send_a_request(page):
    page.goto("/api/docs")
    operation = page.locator("[id$=list_regions]")
    operation.get_by_role("button").first.click()
    for button in ("Try it out", "Execute"):
        operation.get_by_role("button", name=button).click()

    expect(operation.locator(".live-responses-table")).to_contain_text('"has_store": true')


def test_a_script_that_got_into_a_page_would_not_run(browser, embedded):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(f"{embedded.url}/sign-in")

        page.evaluate("document.body.append(Object.assign(document.createElement('script'), {text: 'ran = true'}))")

        assert page.evaluate("window.ran") is None
