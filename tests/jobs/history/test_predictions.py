"""The rows behind a verdict, from a worker's report to the API and the page."""

import csv
import io

import pytest
from django.utils.html import strip_tags

from tests.support.server import Member, streamed
from tuneyard.jobs.models import Dataset, Prediction

MARKUP = "=1+1<img src=x>"
TASK = {"kind": "labels", "metric": "accuracy", "rows": 4, "is_right_or_wrong": True, "interval": [-0.5, 0.25]}
TASK |= {"base": 0, "prompted_base": 0.75, "tuned": 0.5, "baseline_prompt": MARKUP}
ADVICE = {"cause": "It trained too little.", "settings": {"training": {"epochs": 7}}}
VERDICT = {"type": "evaluation", "metric": "loss", "verdict": "no_clear_change", "rows": 4, "base": 2, "tuned": 1}
VERDICT |= {"task": TASK, "advice": ADVICE}


def row(number, change, expected, label):
    tuned = {"text": label or MARKUP, "label": label, "score": label == expected}
    base = {"text": "Hm\0", "score": 0}
    return {"number": number, "line": 10 + number, "prompt": MARKUP, "reference": expected, "change": change} | {
        "base": base,
        "prompted_base": base,
        "tuned": tuned,
    }


ROWS = [
    row(1, "fixed", "1", "1"),
    row(2, "broken", "1", "null"),
    row(3, "broken", "null", None),
    row(4, "same", "1", "1"),
]


@pytest.fixture
def run(ada, machine):
    run = machine.take(ada.validated_job())
    run.report({"type": "predictions", "rows": ROWS[:3]}, {"type": "predictions", "rows": ROWS[3:]})
    return run


@pytest.fixture
def job_id(run):
    run.report(VERDICT)
    return run.assignment["work_id"]


def numbers(member, job_id, query=""):
    return [found["number"] for found in member.call("GET", f"jobs/{job_id}/predictions{query}")["results"]]


def words(member, path):
    page = member.browser().get(path)
    assert page.status_code == 200
    assert "<img src=x>" not in page.text
    return " ".join(strip_tags(page.text.replace("><", "> <")).split())


def test_the_rows_are_listed_and_filtered_and_are_no_part_of_the_history(ada, job_id):
    found = {show: numbers(ada, job_id, f"?show={show}") for show in ("all", "fixed", "broken", "wrong")}

    assert found == {"all": [1, 2, 3, 4], "fixed": [1], "broken": [2, 3], "wrong": [2, 3]}
    assert ada.job(job_id)["evaluation"]["task"].items() >= TASK.items()
    assert "predictions" not in {event["type"] for event in ada.call("GET", f"jobs/{job_id}/events")["results"]}
    assert ada.send("GET", f"jobs/{job_id}/predictions?show=best").status_code == 400


def test_another_team_finds_none_of_it(job_id):
    eve = Member("eve")

    assert eve.browser().get(f"/jobs/{job_id}/predictions").status_code == 404
    assert {eve.send("GET", f"jobs/{job_id}/predictions{end}").status_code for end in ("", "/csv")} == {404}


def test_rows_show_only_with_their_verdict_and_a_later_attempt_drops_them(ada, run):
    assert numbers(ada, run.assignment["work_id"]) == []

    run.report({"type": "plan", "first_step": 1, "total_steps": 2})

    assert not Prediction.objects.exists()


def test_the_download_is_a_table_without_formulas(ada, job_id):
    content = streamed(ada.send("GET", f"jobs/{job_id}/predictions/csv?show=broken"))

    table = list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"))))

    assert [(line["line"], line["tuned_reply"], line["tuned_score"]) for line in table] == [
        ("12", "null", "0.0"),
        ("13", f"'{MARKUP}", "0.0"),
    ]


def test_the_pages_lead_with_the_task_against_the_stronger_baseline(ada, job_id):
    page = words(ada, f"/jobs/{job_id}")

    assert "No clear change from prompting the base model" in page
    assert "got 2 of 4 held-out rows right, against 3 for the base model with a prompt and 0 without one." in page
    assert "Expected 1 2 No label 1 1 2 1 2 null 1 " in page
    assert "All 4 Fixed 1 Broken 2 Wrong 2" in page
    assert words(ada, f"/jobs/{job_id}/predictions?show=fixed&page=x").count("Prompt, line") == 1
    assert "accuracy 75.0% → 50.0%" in words(ada, "/jobs")


def test_the_advice_opens_the_form_with_its_settings(ada, job_id):
    link = f"/jobs/new?clone={job_id}&amp;advised=1"

    assert link in ada.browser().get(f"/jobs/{job_id}").text
    assert 'name="training.epochs" value="7"' in ada.browser().get(link.replace("&amp;", "&")).text


def test_one_click_starts_the_advised_job_unless_the_form_has_something_to_say(ada, job_id):
    before = ada.job(job_id)["spec"]

    started = ada.job(ada.browser().post(f"/jobs/{job_id}/advised").url.rpartition("/")[2])

    assert started["id"] != job_id
    assert (started["spec"]["training"]["epochs"], started["spec"]["datasets"]) == (7, before["datasets"])
    Dataset.objects.update(status=Dataset.Status.DELETED)
    assert ada.browser().post(f"/jobs/{job_id}/advised").url == f"/jobs/new?clone={job_id}&advised=1"


@pytest.mark.parametrize(
    ("metric", "field", "said"),
    [
        ({"type": "contains", "reference": "{{ row.topic }}"}, "evaluation.metrics.0", "It reads row.topic, but SFT"),
        ({"type": "regex", "pattern": "("}, "evaluation.metrics.0.pattern", "missing )"),
        ({"type": "contains", "weight": 0}, "evaluation.metrics", "Every metric has weight 0"),
    ],
)
def test_a_metric_that_cannot_score_is_refused_with_the_job(ada, machine, metric, field, said):
    refused = ada.send("POST", "jobs", ada.spec(evaluation={"metrics": [metric]}))

    assert refused.status_code == 400
    assert said in str(refused.json()["error"]["fields"][field])
