import re

from tests.support.server import Member
from tuneyard.jobs.models import Job


def listed(browser, **query):
    return re.findall(r'data-job="(\w+)"', browser.get("/jobs", query).text)


def test_filters_narrow_the_list_and_an_empty_one_says_why(ada, machine):
    browser = ada.browser()
    assert "Start your first job" in browser.get("/jobs").text
    dataset = ada.upload()
    done = machine.complete(ada.validated_job(name="Tickets", datasets=[dataset]))
    waiting = ada.validated_job(name="Sums", datasets=[dataset])
    Job.objects.filter(pk=done).update(evaluation={"verdict": "better", "metric": "accuracy", "base": 0.5, "tuned": 1})

    assert listed(browser) == listed(browser, q=" ", status="", before="nonsense") == [waiting, done]
    assert listed(browser, q="tick") == listed(browser, verdict="better") == [done]
    assert listed(browser, status="queued", method="sft", user="ada", model="tiny") == [waiting]
    assert "accuracy 50.0% → 100.0%" in browser.get("/jobs").text
    assert "No job matches" in browser.get("/jobs", {"q": "\0"}).text
    assert "status: Input should be" in browser.get("/jobs", {"status": "done"}).text
    assert listed(Member("bo").browser(), q=done) == []
