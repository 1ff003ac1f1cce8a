import pytest

from tests.frontend.views.test_jobs import words
from tests.support.rest import answer_rows, chat_rows
from tests.support.server import Member
from tuneyard.jobs.models import Job


def judged(member, dataset, metric="loss", **settings):
    job_id = member.validated_job(datasets=[dataset], **settings)
    verdict = {"metric": metric, "verdict": "better", "rows": 20, "base": 2, "tuned": 1, "interval": [-1.2, -0.8]}
    Job.objects.filter(pk=job_id).update(evaluation=verdict)
    return job_id


def compare(member, *ids, **options):
    return member.browser().get("/jobs/compare", {"job": ids}, **options)


@pytest.fixture
def dataset(ada, machine):
    return ada.upload()


def test_only_settings_that_differ_are_set_apart(ada, dataset):
    ids = [judged(ada, dataset, training={"learning_rate": rate}) for rate in (1e-4, 1e-4, 3e-4)]

    page = compare(ada, *ids)

    assert [(row.path, row.texts) for row in page.context["differing"]] == [
        ("training.learning_rate", ["0.0001", "0.0001", "0.0003"])
    ]
    assert "The verdicts are comparable" in words(page)


def test_verdicts_on_other_rows_are_not_comparable(ada, dataset):
    more_rows = ada.upload(chat_rows(30))
    first, same, reseeded = (judged(ada, dataset, training={"seed": seed}) for seed in (0, 0, 1))
    given = [judged(ada, dataset, training={"seed": seed}, evaluation={"dataset": more_rows}) for seed in (0, 1)]
    other_data = compare(ada, first, judged(ada, more_rows))

    assert "scored on different rows (A and C against B)" in words(compare(ada, first, reseeded, same))
    assert "scored on different rows" in words(other_data)
    assert "datasets" in [row.path for row in other_data.context["differing"]]
    assert compare(ada, *given).context["objections"] == []


def test_verdicts_of_other_measures_are_not_comparable(ada, dataset):
    prompts = ada.upload(answer_rows())
    math, formatted = (
        judged(ada, prompts, "reward", method="grpo", grpo={"rewards": [{"type": kind}]}) for kind in ("math", "format")
    )

    assert "different things: loss and reward (A against B)" in words(compare(ada, judged(ada, dataset), math))
    assert compare(ada, math, formatted).context["objections"] == [
        "Their rewards, or their longest replies, differ (A against B)."
    ]


def test_an_address_may_name_too_few_too_many_or_another_teams_jobs(ada, dataset):
    job_id = ada.validated_job(datasets=[dataset])
    bo = Member("bo")

    assert "Nothing to compare yet" in words(compare(ada))
    assert "No verdict yet" in words(compare(ada, job_id, job_id))
    assert "1 of the jobs in this address has been deleted" in words(compare(ada, job_id, "job_\0"))
    assert "At most 8 jobs" in words(compare(ada, job_id, *"abcdefgh", follow=True))
    assert compare(bo, job_id).status_code == 404
