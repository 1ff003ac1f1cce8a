"""Forms, dialogs and buttons in Chromium, on the showroom's data: under double clicks, reloads and two tabs too."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support import pages
from tests.support.rest import chat_rows, jsonl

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


def names(showroom, route):
    return [item["name"] for item in showroom.rest.all(route)]


def test_a_double_click_and_a_reload_make_one_key_and_show_it(page):
    page.goto("/account")
    page.get_by_label("Name").fill("pressed twice")
    page.reload()

    page.get_by_role("button", name="Create key").dblclick()

    expect(page.locator("#shown-once")).to_contain_text("ty_")
    expect(page).to_have_url("/account")
    page.reload()
    expect(page.get_by_role("row", name="pressed twice")).to_have_count(1)
    expect(page.get_by_label("Name")).to_be_empty()


def test_a_wrong_password_is_brought_into_view(page):
    page.set_viewport_size({"width": 800, "height": 400})
    page.goto("/account")
    for field in page.locator("[action='/account/password'] [type=password]").all():
        field.fill("not what it was")

    page.get_by_role("button", name="Change").click()

    expect(page.get_by_text("old password was entered incorrectly")).to_be_in_viewport()
    expect(page.get_by_label("Old password")).to_be_focused()


def test_an_upload_and_a_job_go_to_their_pages_team_whatever_another_tab_switches_to(page, showroom):
    other = page.context.new_page()

    def switch_to_a_new_team(name):
        other.goto("/team")
        other.get_by_label("Name of a new team").fill(name)
        other.get_by_role("button", name="Create a team").click()
        expect(other.locator("h1")).to_have_text(name)

    page.goto("/datasets")
    switch_to_a_new_team("Second")
    page.locator("#file").set_input_files(
        {"name": "ours.jsonl", "mimeType": "text/plain", "buffer": jsonl(chat_rows(2))}
    )
    expect(page.get_by_role("row", name="ours.jsonl")).to_be_visible()

    page.goto(f"/jobs/new?datasets={showroom.ids['sft_dataset']}")
    page.get_by_label("Job name").fill("In the first team")
    switch_to_a_new_team("Third")
    page.get_by_role("button", name="Start the job").click()

    expect(page.locator("h1")).to_contain_text("In the first team")
    assert "ours.jsonl" in names(showroom, "datasets")
    assert "In the first team" in names(showroom, "jobs")


def test_the_job_form_survives_enter_a_reload_and_the_back_button_and_stores_no_key(page, showroom):
    page.goto("/jobs/new")
    page.get_by_label("Add one of your datasets").select_option(showroom.ids["grpo_dataset"])
    expect(page.locator("#data li")).to_contain_text("arithmetic.jsonl")
    page.get_by_role("radio", name="GRPO").check()
    page.get_by_role("button", name="regex", exact=True).dblclick()
    page.get_by_label("Pattern").fill("[0-9]+")
    page.get_by_role("radio", name="A100").check()
    page.get_by_text("Hyperparameters").click()
    page.get_by_label("Longest reply, in tokens").fill("16")
    page.get_by_text("Weights & Biases, SwanLab or MLflow").click()
    page.get_by_label("Log this job to W&B").check()
    page.locator("[name='tracking.wandb.api_key']").fill("a-secret-key")
    page.get_by_label("Job name").fill("Typed once")
    page.keyboard.press("Enter")

    def expect_what_was_typed():
        expect(page.locator("#data li")).to_contain_text("arithmetic.jsonl")
        for label, value in {"Job name": "Typed once", "Pattern": "[0-9]+", "Longest reply, in tokens": "16"}.items():
            expect(page.get_by_label(label)).to_have_value(value)
        for choice in ("GRPO", "A100"):
            expect(page.get_by_role("radio", name=choice)).to_be_checked()
        expect(page.locator("#check")).to_contain_text("Training rows")

    page.reload()
    expect_what_was_typed()
    assert "a-secret-key" not in page.evaluate("JSON.stringify([sessionStorage, localStorage, history.state])")
    assert "Typed once" not in names(showroom, "jobs")

    page.get_by_label("Log this job to W&B").uncheck()
    started = set()
    for _ in range(2):
        page.get_by_role("button", name="Start the job").dblclick()
        page.wait_for_url(re.compile("/jobs/job_"))
        started.add(page.url)
        page.go_back()
        expect_what_was_typed()
    assert (len(started), names(showroom, "jobs").count("Typed once")) == (1, 1)

    page.get_by_role("link", name="Jobs").click()
    page.get_by_role("link", name="New job").click()
    expect(page.locator("#check")).to_contain_text("Add a file")
    expect(page.get_by_label("Job name")).to_be_empty()


def test_a_region_keeps_the_gpu_type_and_an_example_is_added_once(page, showroom):
    page.goto("/jobs/new")
    example = page.get_by_role("button", name="Use the SFT example")
    before = len(names(showroom, "datasets"))
    example.dblclick()
    expect(page.locator("#data li")).to_have_count(1)
    example.click()
    page.get_by_role("radio", name="A40").check()

    page.get_by_label("Region", exact=True).select_option("singapore")

    expect(page.get_by_text("is online in singapore")).to_be_visible()
    expect(page.get_by_role("radio", name="A40")).to_be_checked()
    assert (page.locator("#data li").count(), len(names(showroom, "datasets"))) == (1, before + 1)


def test_a_job_that_would_fail_is_not_started(page, showroom):
    page.goto(f"/jobs/new?datasets={showroom.ids['sft_dataset']}")
    page.get_by_label("Job name").fill("Too short")
    page.get_by_text("Hyperparameters").click()
    page.locator("[name='training.max_tokens']").fill("8")

    page.get_by_role("button", name="Start the job").click()

    expect(page.get_by_text("The job was not started")).to_be_focused()
    expect(page.locator("#check")).to_contain_text("longer than 8 tokens")
    assert "Too short" not in names(showroom, "jobs")


def test_rows_that_are_bad_only_for_the_method_can_be_skipped(page, showroom):
    page.goto(f"/jobs/new?datasets={showroom.ids['partly_grpo_dataset']}")
    page.get_by_role("radio", name="GRPO").check()

    with page.expect_response(lambda got: got.request.method == "PATCH"):
        page.locator("#check").get_by_role("button", name="Go on with the good rows").click()

    assert showroom.rest.call("GET", f"datasets/{showroom.ids['partly_grpo_dataset']}")["skip_bad_rows"]


def test_a_rewards_score_goes_when_the_reward_is_edited(page, showroom):
    page.goto(f"/jobs/new?datasets={showroom.ids['grpo_dataset']}")
    page.get_by_role("radio", name="GRPO").check()
    page.get_by_role("button", name="contains", exact=True).click()
    page.get_by_role("group", name="math reward").get_by_role("button", name="Remove").click()
    page.get_by_text("Try them on a reply").click()
    page.get_by_label("Reply", exact=True).fill("7")
    page.get_by_role("button", name="Try it").click()
    expect(page.locator("#trial-scores tbody tr")).to_have_count(1)

    page.get_by_role("group", name="contains reward").get_by_label("Weight").fill("2")

    assert page.locator("#trial-scores").inner_text() == ""


def test_an_export_that_gets_no_answer_says_so_in_its_dialog(page, showroom):
    page.goto(f"/jobs/{showroom.ids['succeeded']}")
    page.locator("#job-heading").get_by_role("button", name="Export").click()
    start = page.get_by_role("button", name="Start the export")
    expect(start).to_be_visible()
    # htmx logs the failure, which would fail the test.
    page.evaluate("console.error = () => {}")
    page.route("**/exports/new", lambda route: route.abort())

    start.click()

    expect(page.get_by_role("dialog").get_by_text("The server did not answer")).to_be_in_viewport()


def test_a_range_is_typed_end_by_end_and_a_prompt_survives_a_reload(page, showroom):
    page.goto(f"/jobs/{showroom.ids['succeeded']}?from=10&to=20")
    page.get_by_label("Prompt", exact=True).fill("A long question")
    page.locator("#chart-controls [name=from]").fill("30")
    for key in ("Tab", "4", "0", "Tab"):
        page.keyboard.press(key)

    assert page.url.endswith("?from=30&to=40")
    page.reload()
    expect(page.get_by_label("Prompt", exact=True)).to_have_value("A long question")


def test_a_cancelled_jobs_attempt_ends_on_its_page_and_a_deleted_job_is_unticked(page, showroom):
    page.get_by_label("Compare Maths tutor", exact=True).check()
    page.get_by_role("link", name="Maths tutor", exact=True).click()
    attempt = page.locator("section:has(> h2:text-is('Attempts')) .badge")
    page.get_by_role("button", name="Cancel").click()
    expect(attempt).to_have_text("Stopping")

    showroom.as_supervisor("finish", {"outcome": "stopped"})

    expect(attempt).to_have_text("Stopped")
    page.locator("#job-heading").get_by_role("button", name="Delete").click()
    page.wait_for_url("/jobs")
    page.wait_for_load_state()
    expect(page.locator("#ticked")).to_be_hidden()


def test_the_api_pages_forms_run_as_they_are_drawn(page, showroom):
    page.goto("/api/docs")
    for name, status in {"list_jobs": 200, "create_dataset": 201}.items():
        operation = page.locator(f".opblock[id$='-{name}']")
        operation.get_by_role("button").first.click()
        operation.get_by_role("button", name="Try it out").click()
        if status == 201:
            rows = {"name": "tried.jsonl", "mimeType": "text/plain", "buffer": jsonl(chat_rows(2))}
            operation.locator("[type=file]").set_input_files(rows)
        with page.expect_response(re.compile("/api/v1/")) as answer:
            operation.get_by_role("button", name="Execute").click()

        assert (answer.value.status, "?" in answer.value.url) == (status, False), answer.value.text()
        assert answer.value.request.headers["x-tuneyard-team"] == showroom.ids["team"]
        operation.get_by_role("button").first.click()


def test_from_a_forgotten_password_and_no_team_back_to_a_higher_role(page, browser, showroom):
    def invitation(role):
        page.goto("/team")
        page.get_by_label("Invite someone as").select_option(role)
        page.get_by_role("button", name="Make an invitation link").dblclick()
        return page.locator("#shown-once").inner_text()

    page.goto("/team")
    page.get_by_role("row", name="vera").get_by_role("button", name="Remove").click()
    expect(page.get_by_text("vera has left")).to_be_visible()
    with pages.visit(browser, showroom) as vera:

        def sign_in(password):
            vera.goto("/sign-in")
            vera.get_by_label("Username").fill("vera")
            vera.get_by_label("Password").fill(password)
            vera.get_by_role("button", name="Sign in").click()

        sign_in("a guess")
        expect(vera.get_by_text("Ask a site admin to set a new one")).to_be_visible()
        guess = {
            "username": "vera",
            "password": "no",
            "csrfmiddlewaretoken": vera.locator("[name^=csrf]").input_value(),
        }
        assert [vera.request.post("/sign-in", form=guess).status for _ in range(10)][-1] == 429
        page.goto("/admin/platform/user/")
        for link in ("vera", "Reset password"):
            page.get_by_text(link, exact=True).click()
        for field in page.locator("[type=password]").all():
            field.fill("one to remember")
        page.keyboard.press("Enter")
        expect(page.get_by_text("Password changed successfully")).to_be_visible()

        sign_in("one to remember")
        vera.get_by_role("link", name="Account").click()
        expect(vera.get_by_label("Old password")).to_be_visible()
        for role in ("viewer", "member"):
            vera.goto(invitation(role))
            vera.get_by_role("button", name="Join as vera").dblclick()
            vera.wait_for_url("/jobs")
        expect(vera.get_by_role("link", name="New job")).to_be_visible()
