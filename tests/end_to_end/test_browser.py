"""The pages in Chromium, against `tuneyard up`."""

import re
import zipfile

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.processes import find_program
from tests.support.rest import Rest, chat_rows, jsonl, loss_of_reply

expect.set_options(timeout=120_000)

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
CHART_POINTS = "document.querySelector('#chart-loss')?.data?.[0].x.length ?? 0"


@pytest.fixture(scope="module")
def browser():
    chromium = find_program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def page(browser, embedded):
    """Signed in. A script error, or a request to another host, fails the test."""
    faults = []
    with browser.new_context(base_url=embedded.url) as context:
        page = context.new_page()
        page.set_default_timeout(120_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on(
            "request", lambda sent: sent.url.startswith((embedded.url, "data:", "blob:")) or faults.append(sent.url)
        )
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto("/")
        page.get_by_label("Username").fill(embedded.credentials["username"])
        page.get_by_label("Password").fill(embedded.credentials["password"])
        page.get_by_role("button", name="Sign in").click()
        page.wait_for_url("/jobs")
        yield page
    assert not faults


def choose_file(page, name, content):
    page.locator("#file").set_input_files({"name": name, "mimeType": "application/octet-stream", "buffer": content})


def test_from_signing_in_to_a_downloaded_adapter(page, embedded, tiny_model, tmp_path):
    page.get_by_role("link", name="Account").click()
    page.get_by_label("Name").fill("laptop")
    page.get_by_role("button", name="Create key").click()
    key = page.locator("#shown-once").inner_text()
    page.get_by_role("link", name="Account").click()
    assert key not in page.content()

    page.get_by_role("link", name="Jobs").click()
    page.get_by_role("link", name="New job").click()
    page.get_by_label("Job name").fill("Route <b>tickets</b>")
    choose_file(page, "tickets.jsonl", jsonl(chat_rows()))
    expect(page.locator(".picked")).to_contain_text("24 of 24 rows usable")
    expect(page.locator("#check")).to_contain_text("Training rows")
    page.get_by_text("Hyperparameters").click()
    page.get_by_label("Steps", exact=True).fill("150")
    page.get_by_label("Learning rate").fill("fast")
    page.get_by_role("button", name="Start the job").click()
    expect(page.get_by_label("Learning rate")).to_have_attribute("aria-invalid", "true")
    page.get_by_label("Learning rate").fill("2e-3")
    page.get_by_role("button", name="Start the job").click()

    page.wait_for_url(re.compile("/jobs/job_"))
    page.evaluate("window.neverReloaded = true")
    expect(page.get_by_role("heading", level=1)).to_contain_text("Route <b>tickets</b>")
    # Holding the trainer still makes sure that the chart is seen half drawn, however fast the machine.
    rest, job_id = Rest(embedded.url, key), page.url.rpartition("/")[2]
    rest.wait(job_id, lambda job: job["step"] > 0)
    trainer = embedded.program.descendant("tuneyard.training")
    trainer.suspend()
    page.wait_for_function(f"({CHART_POINTS}) > 0")
    assert page.evaluate(CHART_POINTS) < 150
    expect(page.locator("#status")).to_have_text("Running")
    trainer.resume()
    expect(page.locator("#status")).to_have_text("Succeeded")
    page.wait_for_function(f"({CHART_POINTS}) === 150")
    expect(page.locator("#checkpoints")).to_contain_text("Adapter and tokenizer")
    expect(page.get_by_role("log")).to_contain_text("Stored the result of step 150.")
    assert page.evaluate("window.neverReloaded")

    with page.expect_download() as download:
        page.get_by_role("link", name="Download adapter").click()
    zipfile.ZipFile(download.value.path()).extractall(tmp_path)
    [adapter] = tmp_path.iterdir()
    base, tuned = loss_of_reply(tiny_model, adapter)
    assert tuned < 0.5 * base


def test_a_bad_file_shows_its_lines_and_can_go_on_without_them(page, embedded):
    jobs_before = embedded.rest.all("jobs")
    page.goto("/jobs/new")
    choose_file(page, "broken.jsonl", jsonl(chat_rows(5)) + b'{"messages": [\n' + jsonl(chat_rows(1)))
    expect(page.locator(".picked")).to_contain_text("Error, line 6:")

    page.get_by_role("button", name="Start the job").click()
    expect(page.locator("#check")).to_contain_text("1 of 7 rows are unusable")
    assert embedded.rest.all("jobs") == jobs_before

    page.get_by_role("button", name="Go on with the 6 good rows").click()
    expect(page.locator("#check")).to_contain_text("skipped")


def test_a_new_storage_an_example_and_a_gpu_type_that_is_offline(page):
    page.goto("/jobs/new")
    page.get_by_label("Job name").fill("Waits for an H100")
    page.get_by_role("button", name="New storage").click()
    page.get_by_label("Storage name").fill("experiments")
    page.get_by_role("button", name="Create storage").click()
    expect(page.locator("[name='resources.storage'] :checked")).to_have_text("experiments")
    page.get_by_role("radio", name="GRPO").check()
    page.get_by_role("button", name="Use the GRPO example").click()
    expect(page.locator(".picked")).to_contain_text("Ready")
    page.get_by_role("radio", name="H100").check()
    expect(page.get_by_text("The job will wait until one is")).to_be_visible()

    page.get_by_role("button", name="Start the job").click()

    expect(page.locator("#activity")).to_contain_text("No H100 worker is online in local")
    expect(page.get_by_role("heading", level=1)).to_contain_text("Waits for an H100")
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#status")).to_have_text("Cancelled")


def test_an_unknown_table_is_mapped_over_a_preview_and_shown_as_tokens(page):
    page.goto("/datasets")
    choose_file(page, "capitals.csv", b"land,city\nPeru,Lima\nChad,N'Djamena\n")
    expect(page.get_by_role("row", name="capitals.csv")).to_contain_text("Invalid")
    page.get_by_role("link", name="capitals.csv").click()

    page.get_by_label("Prompt template").fill("Capital of {land}?")
    page.get_by_label("Completion column").fill("city")
    expect(page.locator("#preview")).to_contain_text("Capital of Chad?")
    page.get_by_role("button", name="Read the whole file this way").click()
    expect(page.locator("#status")).to_have_text("Ready")

    page.get_by_label("Model").fill("tiny")
    page.get_by_role("button", name="Show tokens").click()
    expect(page.locator("pre.tokens")).to_contain_text("Capital of Peru?")
    assert "".join(page.locator("pre.tokens .trained").all_inner_texts()) == "Lima<|im_end|>"
    page.get_by_role("button", name="Next").click()
    expect(page.locator("#token-view")).to_contain_text("Row 2 of 2, from line 3")


def test_an_upload_goes_on_after_a_dropped_connection(page):
    page.goto("/datasets")
    page.route("**/parts/1", lambda route: route.abort(), times=2)

    choose_file(page, "dropped.jsonl", jsonl(chat_rows(3)))

    expect(page.get_by_role("row", name="dropped.jsonl")).to_contain_text("Ready")


def test_the_api_docs_load_from_this_server_alone(page):
    page.get_by_role("link", name="API").click()

    expect(page.get_by_text("/api/v1/jobs/{id}/cancel").first).to_be_visible()
