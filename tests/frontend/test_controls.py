"""Dialogs, searches and buttons in Chromium, on the showroom's data."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support import pages

browser, showroom = pages.browser, pages.showroom
pytestmark = pytest.mark.slow

# As on a server that is reached over plain HTTP.
WITHOUT_CLIPBOARD_API = """
window.realClipboard = navigator.clipboard;
Object.defineProperty(navigator, "clipboard", { value: undefined });
"""


@pytest.fixture
def page(browser, showroom):
    permissions = ["clipboard-read", "clipboard-write"]
    with pages.visit(browser, showroom, "ada", refused="/api/v1/datasets", permissions=permissions) as page:
        yield page


def test_a_dataset_is_found_by_name_and_copied_to_another_region(page, showroom):
    page.goto("/datasets")
    page.get_by_role("searchbox").fill("no such name")
    page.keyboard.press("Enter")
    expect(page.get_by_text("No dataset matches")).to_be_visible()
    page.get_by_role("searchbox").fill(" ARITH ")
    page.keyboard.press("Enter")
    expect(page.locator("#list tbody a")).to_have_text(["arithmetic.jsonl"])

    page.get_by_role("link", name="arithmetic.jsonl").click()
    page.get_by_role("button", name="Copy to another region").click()
    page.get_by_role("dialog").get_by_role("button", name="Copy").click()

    expect(page.locator(".heading")).to_contain_text(re.compile("singapore.*a copy of", re.DOTALL))
    original = page.get_by_role("link", name="another dataset")
    expect(original).to_have_attribute("href", f"/datasets/{showroom.ids['grpo_dataset']}")


def test_a_hugging_face_dataset_is_refused_beside_its_id_and_then_added(page, showroom):
    page.goto("/jobs/new")
    page.get_by_role("button", name="take a Hugging Face dataset").click()
    dialog, name = page.get_by_role("dialog"), page.get_by_label("Dataset id")
    name.fill("not an id")
    dialog.get_by_role("button", name="Add dataset").click()
    expect(name).to_have_attribute("aria-invalid", "true")
    expect(name).to_be_focused()

    dialog.get_by_role("button", name="gsm8k").click()
    dialog.get_by_role("button", name="Add dataset").click()

    expect(dialog).to_be_hidden()
    expect(page.locator("#data li")).to_contain_text("gsm8k")
    expect(page.locator("#check")).to_contain_text("has not been read yet")


@pytest.mark.parametrize("script", ["window.realClipboard = navigator.clipboard", WITHOUT_CLIPBOARD_API])
def test_the_copy_buttons_fill_the_clipboard(page, showroom, script):
    page.add_init_script(script)

    def copied(button):
        pressed = button.element_handle()
        pressed.click()
        expect(page.locator(":focus")).to_have_text("Copied")
        return page.evaluate("realClipboard.readText()")

    page.goto("/models?q=rank")
    assert copied(page.get_by_role("button", name="Copy name")).startswith("ft:tiny")

    page.goto(f"/jobs/{showroom.ids['cancelled']}")
    page.get_by_text("As JSON").click()
    assert json.loads(copied(page.locator("#settings").get_by_role("button")))["name"] == "Wrong file"

    page.goto(f"/jobs/new?datasets={showroom.ids['sft_dataset']}")
    page.get_by_role("button", name="Copy as curl").click()
    page.get_by_role("radio", name="YAML").check()
    assert copied(page.get_by_role("dialog").get_by_role("button", name="Copy")).startswith("# Save as job.yaml")


def test_a_form_can_still_be_sent_after_signing_in_again_in_another_tab(browser, showroom):
    with pages.visit(browser, showroom, "ada", refused="/jobs/new") as page:
        page.goto(f"/jobs/new?datasets={showroom.ids['sft_dataset']}")
        expect(page.locator("#check")).to_contain_text("Training rows")
        page.locator("#job-form [name=name]").fill("Typed before")
        other = page.context.new_page()
        other.goto("/jobs")
        other.get_by_role("button", name="Sign out").click()
        other.wait_for_url("/sign-in")
        page.get_by_role("button", name="Start the job").click()
        expect(page.locator("#page-error")).to_contain_text("You are signed out")
        pages.sign_in(other, showroom, "ada")

        page.get_by_role("button", name="Start the job").click()

        page.wait_for_url(re.compile("/jobs/job_"))
        expect(page.locator("h1")).to_contain_text("Typed before")
