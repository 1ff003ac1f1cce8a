import re

import pytest

from tuneyard.frontend import job_log
from tuneyard.jobs.models import Job


@pytest.fixture
def url(ada, machine):
    job_id = ada.validated_job()
    run = machine.take(job_id)
    run.report({"type": "log", "level": "warning", "message": "Slow to STORE."})
    run.train(1, 5)
    run.commit("checkpoint", 5)
    run.report(*({"type": "log", "message": f"Line {number}"} for number in range(job_log.PAGE_LINES + 9)))
    return f"/jobs/{job_id}/log"


def texts(page):
    return [line["text"] for line in page["lines"]]


def test_pages_and_the_file_hold_each_line_once_and_in_order(ada, url, monkeypatch):
    monkeypatch.setattr(job_log, "_DOWNLOAD_BATCH", 50)
    browser = ada.browser()
    last = browser.get(url).json()
    first = browser.get(url, {"before": last["lines"][0]["number"]}).json()

    assert (last["hasEarlier"], first["hasEarlier"]) == (True, False)
    assert texts(first)[-2:] + texts(last)[:1] == ["Line 7", "Line 8", "Line 9"]
    assert texts(browser.get(url, {"after": last["lines"][-2]["number"]}).json()) == ["Line 208"]
    file = b"".join(job_log.as_file(Job.objects.get())).decode()
    assert re.findall(r"(?m)^\d{4}-\S+Z \w+ +(.+)$", file) == texts(first) + texts(last)


def test_a_search_also_finds_events_that_are_put_into_words(ada, url):
    found = ada.browser().get(url, {"q": "store"}).json()

    assert texts(found) == ["Slow to STORE.", "Stored the checkpoint of step 5."]
    assert "before" in ada.browser().get(url, {"before": 2**63}).json()["error"]["message"]
