import re

import pytest
from django.utils.html import strip_tags

from tests.support.batches import CHAT, Answering, batch_file, request, settle
from tests.support.server import Caller
from tuneyard.jobs.generations.validation import validate_generation
from tuneyard.jobs.models import Dataset


@pytest.fixture
def batch(ada, machine):
    file = batch_file(ada, [request("good", "Hello"), request("bad", "Hello", temperature=-1)])
    made = Caller(ada.token, "/v1").call("POST", "batches", {"input_file_id": file, "endpoint": CHAT})["id"]
    validate_generation(made)
    return made


def files_in(page):
    return {label: path for path, label in re.findall(r'href="(/datasets/data_\w+)">(\w+)<', page)}


def test_an_ended_batch_shows_its_counts_and_the_files_that_are_left(ada, machine, tiny_model, batch):
    Answering(machine, batch, tiny_model).finish(lambda prompt: ["Hi"])
    settle(batch)
    browser = ada.browser()

    page = browser.get("/batches").text
    assert re.search(r"Completed\s+1 of 2\s+1\s", strip_tags(page))
    files = files_in(page)
    assert list(files) == ["Requests", "Output", "Errors"]
    assert "Cancel" not in page
    assert "hx-trigger" not in page

    for path in files.values():
        file_page = browser.get(path).text
        assert f'href="/api/v1{path}/download"' in file_page
        assert not re.search("How it is read|Train on it|Have a teacher|Usable rows", file_page)
        assert browser.get(f"{path}/teacher").status_code == 404

    ada.call("DELETE", files["Errors"].lstrip("/"))
    assert list(files_in(browser.get("/batches").text)) == ["Requests", "Output"]


def test_a_batch_is_found_from_the_usage_page_and_cancelled(ada, batch):
    browser = ada.browser()
    link = re.search(r'href="(/batches\?[^"]+)"', browser.get("/usage").text)[1]
    assert f'action="/batches/{batch}/cancel"' in browser.get(link).text

    cancelled = browser.post(f"/batches/{batch}/cancel", {"drawn_at": link}, follow=True)
    assert cancelled.redirect_chain == [(link, 302)]
    assert "Cancelling" in cancelled.text

    settle(batch)
    assert "Cancelled" in browser.get(link).text


def test_the_batch_behind_a_teachers_dataset_is_not_listed_or_cancelled_here(ada, machine):
    made = ada.call("POST", "datasets", {"generate": {"dataset": ada.upload(), "model": "tiny"}})["id"]
    browser = ada.browser()

    assert "No batches yet" in browser.get("/batches").text
    assert browser.post(f"/batches/{Dataset.objects.get(pk=made).made_by_id}/cancel").status_code == 404
