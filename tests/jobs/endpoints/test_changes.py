import pytest
from django.utils import timezone

from tests.support.chats import Talker
from tests.support.server import Caller, Member
from tuneyard.common.errors import UserError
from tuneyard.jobs.cleanup import retention
from tuneyard.jobs.models import Checkpoint, Endpoint, Job, ModelVersion
from tuneyard.jobs.storage import sources
from tuneyard.platform.models import ApiKey, Membership, Role, Secret, User

HELLO = {"model": "support", "messages": [{"role": "user", "content": "Hi"}]}
PATH = "endpoints/support"


@pytest.fixture
def jobs(ada, machine):
    """Three results, of which the endpoint serves the first."""
    dataset = ada.upload()
    ids = [machine.complete(ada.validated_job(datasets=[dataset])) for _ in range(3)]
    ada.call("POST", "endpoints", {"name": "support", "model": ids[0]})
    return ids


@pytest.fixture
def talker(machine, tiny_model, monkeypatch):
    return Talker(machine, tiny_model, monkeypatch)


def result_of(job_id):
    return Job.objects.get(pk=job_id).checkpoints.get(kind="result").id


def test_a_switch_applies_to_the_next_request_and_a_reply_that_has_begun_ends(ada, jobs, talker):
    v1 = Caller(ada.token, "/v1")
    talker.steps = [talker.take, lambda: ada.call("PATCH", PATH, {"model": jobs[1]}), lambda: talker.end("Old")]
    talker.will_say("New")

    replies = [v1.call("POST", "chat/completions", HELLO) for _ in range(2)]

    assert [(item["model"], item["choices"][0]["message"]["content"]) for item in replies] == [
        ("support", "Old"),
        ("support", "New"),
    ]
    assert [sample["folder"].rpartition("/")[2] for sample in talker.asked] == [result_of(id) for id in jobs[:2]]


def test_each_rollback_goes_one_switch_further_back_and_a_repeated_one_does_not(ada, jobs):
    for id in (jobs[1], jobs[2], jobs[2]):
        ada.call("PATCH", PATH, {"model": id})

    models = [ada.call("POST", f"{PATH}/rollback", body)["model"] for body in [{"from_version": 3}] * 2 + [None]]

    assert models == [jobs[1], jobs[1], jobs[0]]
    assert "no earlier version" in ada.refusal("POST", f"{PATH}/rollback", {}, 409)["message"]
    assert "at version 5, not 2" in ada.refusal("POST", f"{PATH}/rollback", {"from_version": 2}, 409)["message"]
    history = ada.call("GET", PATH)["history"]
    assert [(item["version"], item["undoes"], item["changed_by"]) for item in history[:3]] == [
        (5, 4, "ada"),
        (4, 3, "ada"),
        (3, None, "ada"),
    ]


def test_what_is_served_cannot_be_deleted_and_what_was_served_can(ada, jobs):
    ada.call("PATCH", PATH, {"model": jobs[1]})

    assert "The endpoint 'support' serves" in ada.refusal("DELETE", f"jobs/{jobs[1]}", status=409)["message"]
    assert Caller(ada.token, "/v1").send("DELETE", "models/support").status_code >= 400
    assert ada.send("DELETE", f"jobs/{jobs[0]}").status_code == 204

    assert [item["is_deleted"] for item in ada.call("GET", PATH)["history"]] == [False, True]
    assert "have been deleted" in ada.refusal("POST", f"{PATH}/rollback", {}, 409)["message"]
    assert "Deleted" in ada.browser().get(f"/{PATH}").text
    assert [ada.send("DELETE", path).status_code for path in (PATH, f"jobs/{jobs[1]}")] == [204, 204]


def test_a_running_job_keeps_the_checkpoints_of_a_history(ada, machine):
    job_id = ada.validated_job(training={"keep_checkpoints": 1})
    run = machine.take(job_id)
    for step in (1, 2, 3, 4):
        run.commit("checkpoint", step)
        if step < 3:
            method, path, name = ("POST", "endpoints", {"name": "support"}) if step == 1 else ("PATCH", PATH, {})
            ada.call(method, path, {"model": ada.checkpoints(job_id)[step]} | name)

    retention.tidy(job_id)

    assert sorted(ada.checkpoints(job_id)) == [1, 2, 4]


def test_a_bad_name_or_model_is_refused_and_the_same_request_twice_is_not(ada, jobs):
    def refusal(status=400, **given):
        return ada.refusal("POST", "endpoints", {"name": "other", "model": jobs[0]} | given, status)["message"]

    for name in ("Support", "a/b", "", "..", "a\n", "a" * 64):
        assert "name: Give up to 63" in refusal(name=name)
    for name in ("tiny", "qwen3-8b", jobs[0]):
        assert "already names a model" in refusal(name=name)
    assert "not a result or a checkpoint" in refusal(model="tiny")
    assert "has no result" in refusal(model=ada.validated_job())
    assert "Switch that" in refusal(409, name="support", model=jobs[1])
    assert ada.call("POST", "endpoints", {"name": "support", "model": jobs[0]})["version"] == 1


def test_a_key_for_endpoints_calls_and_sees_only_its_teams_endpoints(ada, jobs, talker):
    v1 = Caller(ApiKey.issue(ada.membership, "app", endpoints_only=True)[1], "/v1")
    talker.will_say("Yes")

    assert v1.call("POST", "chat/completions", HELLO)["choices"][0]["message"]["content"] == "Yes"
    assert [item["id"] for item in v1.call("GET", "models")["data"]] == ["support"]
    for model in ("tiny", jobs[0]):
        assert v1.refusal("POST", "chat/completions", HELLO | {"model": model}, 404)["code"] == "model_not_found"
    assert v1.refusal("GET", "files", status=403)["code"] == "endpoints_only_key"
    assert Caller(Member("grace").token, "/v1").send("POST", "chat/completions", HELLO).status_code == 404


def test_the_pages_make_switch_and_roll_back(ada, jobs):
    browser = ada.browser()
    assert "Give up to 63" in browser.post("/endpoints", {"name": "Two words", "model": result_of(jobs[0])}).text

    page = browser.post("/endpoints", {"name": "second", "model": result_of(jobs[0]), "keep_warm": "on"}).url
    browser.post(page, {"model": result_of(jobs[1])})
    assert "Roll back to version 1" in browser.get(page).text
    browser.post(f"{page}/rollback", {"version": 2})

    endpoint = ada.call("GET", "endpoints/second")
    assert (endpoint["version"], endpoint["model"], endpoint["keep_warm"]) == (3, jobs[0], True)


@pytest.mark.parametrize(
    ("method", "path", "body"), [("PATCH", PATH, {"keep_warm": True}), ("POST", f"{PATH}/rollback", {})]
)
def test_whoever_has_a_gated_model_loaded_needs_their_own_right_to_it(ada, jobs, monkeypatch, method, path, body):
    def check_access(name, revision, token):
        if token is None:
            raise UserError("Hugging Face refused it.", code="model_refused")

    ada.call("PATCH", PATH, {"model": jobs[1]})
    ModelVersion.objects.update(restricted=True)
    monkeypatch.setattr(sources, "check_access", check_access)
    user = User.objects.create_user("grace")
    membership = Membership.objects.create(user=user, team=ada.team, role=Role.OWNER)
    grace = Caller(ApiKey.issue(membership, "tests")[1], "/api/v1")

    assert grace.refusal(method, path, body)["code"] == "model_refused"
    user.save_secret(Secret.Kind.HUB, "hf_token")
    grace.call(method, path, body)

    assert Endpoint.objects.get().changed_by == user
    assert not ada.call("PATCH", PATH, {"keep_warm": False})["keep_warm"]


def test_a_rollback_does_not_go_to_weights_that_are_set_to_expire(ada, jobs):
    ada.call("PATCH", PATH, {"model": jobs[1]})
    Checkpoint.objects.filter(job=jobs[0]).update(expires_at=timezone.now())

    assert "set to expire" in ada.refusal("POST", f"{PATH}/rollback", {})["message"]
