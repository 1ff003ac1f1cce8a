"""A file that stops with a question is answered on its page, in Chromium."""

import json
import re
import subprocess

import pytest
from playwright.sync_api import expect

from tests.data.reading.helpers import zipped
from tests.support import pages
from tests.support.hub import REVISION
from tests.support.pictures import picture
from tests.support.platforms import TUNEYARD
from tests.support.processes import clean_environment

browser, page = pages.browser, pages.page

pytestmark = pytest.mark.slow


def upload(page, name, content):
    page.goto("/datasets")
    page.locator("#file").set_input_files({"name": name, "mimeType": "application/octet-stream", "buffer": content})
    expect(page.get_by_role("row", name=name)).to_contain_text("Invalid")
    page.get_by_role("link", name=name).click()


def read_it_so(page):
    page.get_by_role("button", name="Read the whole file this way").click()
    expect(page.locator("#status")).to_have_text("Ready")


def test_an_encoding_is_chosen_by_its_text(page):
    upload(page, "desk.csv", "prompt,completion\nГде ключ?,<b>На столе</b>\nСпасибо,Не за что\n".encode("cp1251"))
    right = page.get_by_role("button", name="Где ключ?,<b>На столе</b>")
    expect(right).to_contain_text("cp1251")

    right.click()

    expect(page.locator("#preview pre").first).to_contain_text("Не за что")
    expect(right).to_have_attribute("aria-pressed", "true")
    assert pages.flaws(page) == []
    read_it_so(page)


def test_a_file_of_a_zip_its_header_and_its_columns_are_settled_in_turn(page):
    table = "What was asked?,What was said?,Who said it?\nIs it far?,It is near.,Ann\nIs it late?,It is early.,Bo\n"
    upload(page, "desk.zip", zipped({"train.csv": table, "test.csv": table}))
    page.get_by_label("Files of the zip").fill("train.csv")
    expect(page.locator("#preview")).to_contain_text("could be the column names or a row")

    page.get_by_label("Prompt column").fill("What was asked?")
    page.get_by_label("Completion column").fill("What was said?")
    page.get_by_label("Leave out").fill("Who said it?")

    expect(page.locator("#preview")).to_contain_text("as they would be trained")
    read_it_so(page)
    expect(page.get_by_label("Leave out")).to_have_value("Who said it?")


def test_the_job_forms_model_follows_the_images_until_one_is_chosen(page):
    page.goto("/jobs/new")
    # This server's worker offers a folder, which the form would keep.
    page.locator("#model").evaluate("(model) => (model.dataset.forImages = 'Qwen/Qwen3.5-4B')")
    model, content = page.locator("#model"), zipped({"dark/1.png": picture("black"), "light/1.png": picture("white")})
    file, first = {"name": "parts.zip", "mimeType": "application/zip", "buffer": content}, model.input_value()

    page.locator("#file").set_input_files(file)
    expect(model).to_have_value("Qwen/Qwen3.5-4B")

    page.locator("#data [data-remove]").click()
    expect(model).to_have_value(first)

    model.select_option(first)
    page.locator("#file").set_input_files(file)
    expect(page.locator("#check")).to_contain_text("cannot show images to this model")
    expect(model).to_have_value(first)


def test_a_hub_dataset_shows_its_revision_and_is_fetched_again(page, embedded, hub, monkeypatch):
    def publish(revision, rows):
        monkeypatch.setattr("tests.support.hub.REVISION", revision)
        hub.datasets["acme/codes"] = {"train.csv": b"prompt,completion\n" + rows}

    publish(REVISION, b"Agent?,007\n")
    first = embedded.rest.settled(embedded.rest.call("POST", "datasets", json={"hub": "acme/codes"}))
    page.goto(f"/datasets/{first['id']}")
    expect(page.locator(".heading")).to_contain_text(f"at revision {REVISION[:12]}")

    publish("b" * 40, b"Agent?,007\nHis chief?,001\n")
    page.get_by_role("button", name="Fetch the latest").click()

    expect(page.locator(".heading")).to_contain_text("at revision bbbbbbbbbbbb", timeout=60_000)
    expect(page.locator("#status")).to_have_text("Ready", timeout=60_000)
    expect(page.locator("#preview")).to_contain_text("001")
    publish("c" * 40, b"Agent?,007\nHis chief?,001\nNext?,008\n")
    environment = clean_environment(TUNEYARD_URL=embedded.url, TUNEYARD_API_KEY=embedded.credentials["api_key"])
    printed = subprocess.check_output([TUNEYARD, "datasets", "refresh", first["id"], "--json"], env=environment)
    assert (json.loads(printed)["hub_revision"], json.loads(printed)["rows"]) == ("c" * 40, 3)


def test_an_endpoint_that_is_no_store_is_said_so_at_its_field(browser, embedded, hub):
    with pages.visit(browser, embedded, "admin", refused="/api/v1/storages") as page:
        page.goto("/storages")
        page.get_by_role("button", name="New storage").click()
        page.get_by_label("Storage name").fill("ours")
        page.get_by_role("radio", name="Our own S3 bucket").check()
        for name, value in {"bucket": "b", "endpoint": hub.url, "access_key_id": "a", "secret_access_key": "s"}.items():
            page.locator(f"[name='storage.s3.{name}']").fill(value)

        page.get_by_role("button", name="Create storage").click()

        field = page.locator("[name='storage.s3.endpoint']")
        expect(field).to_have_accessible_description(re.compile("not as an S3 store does"), timeout=60_000)
