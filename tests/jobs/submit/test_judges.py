import json

import pytest

from tests.support.rest import answer_rows
from tests.support.server import Machine, Member
from tests.support.teachers import KEY, teaching
from tuneyard.jobs.models import Job, Judge
from tuneyard.platform.models import ApiKey, Membership

JUDGE = {"type": "judge", "rubric": "Be kind."}


@pytest.fixture
def server(settings):
    with teaching(settings, lambda question: '{"reason": "Kind.", "score": 0.5}') as server:
        yield server


def judged(member, judge):
    return member.validated_job(datasets=[member.upload(answer_rows())], grpo={"rewards": [JUDGE | judge]})


def test_a_key_reaches_only_the_attempt_and_its_owners_later_jobs(ada, machine, server):
    job_id = judged(ada, server.spec)
    assignment = machine.take(job_id).assignment

    assert json.loads(assignment.pop("secrets")["JUDGE_KEYS"]) == {server.spec["url"]: KEY}
    assert assignment["task"]["policy"] == {"allowed": [f"127.0.0.1:{server.port}"]}
    assert KEY not in str([assignment, ada.job(job_id), Job.objects.values()[0], Judge.objects.values()[0]])
    keyless = server.spec | {"api_key": None}
    assert Judge.objects.get(job=judged(ada, keyless)).encrypted_api_key
    bob = Member("bob")
    assert not Judge.objects.get(job=judged(bob, keyless)).encrypted_api_key
    Membership.objects.filter(pk=bob.membership.pk).update(user=ada.user)
    assert not Judge.objects.get(job=judged(bob, keyless)).encrypted_api_key
    assert not Judge.objects.get(job=judged(ada, keyless | {"url": server.spec["url"] + "2"})).encrypted_api_key


def test_a_trial_gives_the_score_and_the_reason_and_needs_a_key_that_may_spend(ada, server):
    trial = {"reward": JUDGE | server.spec, "row": {"prompt": "Hi"}, "completion": "Hello"}

    found = ada.call("POST", "rewards/test", trial)

    assert (found["score"], found["notes"]) == (0.5, ["Kind."])
    assert json.loads(server.questions[0]) == {"conversation": [{"role": "user", "content": "Hi"}], "reply": "Hello"}
    server.key = "another"
    assert "Check the api_key" in ada.call("POST", "rewards/test", trial)["error"]
    ApiKey.objects.update(read_only=True)
    ada.refusal("POST", "rewards/test", trial, 403)


@pytest.mark.parametrize(
    ("judge", "field", "words"),
    [
        ({"model": "gpt-4o"}, ".model", "give its url too"),
        ({"model": "big", "url": "http://127.0.0.1:9/v1"}, ".url", "private address"),
        ({"model": "big", "url": "https://me:pw@api.example.com/v1"}, ".url", "no password"),
        ({"model": "tiny", "api_key": "k"}, "", "Give its url"),
        ({"model": "tiny", "min_score": 1}, "", "must be above min_score"),
    ],
)
def test_a_judge_that_cannot_be_asked_is_refused(ada, machine, judge, field, words):
    spec = ada.spec(evaluation={"metrics": [JUDGE | judge]})

    assert words in ada.refusal("POST", "jobs", spec)["fields"][f"evaluation.metrics.0{field}"]


def test_a_tuned_judge_is_sent_to_the_worker_counted_in_memory_and_kept_while_it_is_needed(ada, machine):
    teacher = machine.complete(ada.validated_job())
    job_id = judged(ada, {"model": teacher})
    without = ada.validated_job(datasets=[ada.upload(answer_rows())], method="grpo")

    assert ada.job(job_id)["preflight"]["memory_gib"] > ada.job(without)["preflight"]["memory_gib"]
    assert "are the judge of" in ada.refusal("DELETE", f"jobs/{teacher}", status=409)["message"]
    run = machine.take(job_id)
    assert run.assignment["task"]["judges"][teacher]["adapter"] == "judges/0/adapter"
    assert run.weights() == {"judges/0/adapter/adapter.safetensors": "step 10"}
    run.finish("failed")
    ada.call("DELETE", f"jobs/{teacher}")


def test_another_teams_job_is_no_judge(ada, machine):
    theirs = machine.complete(Member("bob").validated_job())

    assert (
        "no job or checkpoint"
        in ada.refusal("POST", "jobs", ada.spec(evaluation={"metrics": [JUDGE | {"model": theirs}]}))["message"]
    )


def test_a_judges_folder_must_be_on_every_worker_that_the_job_may_get(ada, machine, tmp_path):
    Machine(tmp_path, name="bare")
    spec = ada.spec(evaluation={"metrics": [JUDGE | {"model": "tiny"}]})

    assert "may run on bare" in ada.refusal("POST", "jobs", spec)["message"]
