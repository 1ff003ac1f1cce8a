import pytest

from tests.support.environments import COUNTER, ENVIRONMENT, goals
from tests.support.in_process import connect_in_process
from tuneyard.client import Client
from tuneyard.platform.models import ApiKey

pytestmark = pytest.mark.usefixtures("sandbox")


def spec(member, rows=None, environment=ENVIRONMENT, **grpo):
    return member.spec(datasets=[member.upload(rows or goals(60))], grpo={"environment": environment} | grpo)


def test_rows_need_no_answer_may_share_a_prompt_and_are_counted_with_the_tools(ada, machine):
    job = ada.job(ada.validated_job(**spec(ada, environment=ENVIRONMENT | {"class": "Counter"})))

    assert (job["status"], job["spec"]["grpo"]["environment"]["class"]) == ("queued", "Counter")
    assert [reward["type"] for reward in job["spec"]["grpo"]["rewards"]] == ["environment"]
    assert (job["preflight"]["evaluation_rows"], job["preflight"]["duplicate_rows"]) == (12, 0)
    assert job["preflight"]["longest_row"] > 300


def test_an_episode_is_tried_before_the_job_is_queued(ada, machine):
    given = spec(ada, [{"prompt": "Count.", "target": 2}])

    [problem] = [one for one in ada.call("POST", "jobs/preflight", given)["problems"] if one["level"] == "error"]

    assert "`reset` takes `goal`, and the row has no such column" in problem["message"]
    assert ada.job(ada.validated_job(**given))["error"]["message"] == problem["message"]
    ApiKey.objects.update(read_only=True)
    ada.refusal("POST", "jobs/preflight", given, 403)


@pytest.mark.parametrize(
    ("grpo", "words"),
    [
        ({"environment": {"source": COUNTER.replace("amount: How much.", "")}}, "an Args: line for each argument"),
        ({"environment": {"source": COUNTER.replace("get_reward", "_reward")}}, "nothing scores an episode"),
        ({"environment": {"url": "http://127.0.0.1:9"}}, "private address"),
        ({"environment": {"max_turns": 2}}, "Give either the source"),
        ({"environment": None, "rewards": [{"type": "environment"}]}, "has no grpo.environment"),
        ({"json_schema": "{}"}, "could call no tool"),
    ],
)
def test_an_environment_that_cannot_work_is_refused(ada, machine, grpo, words):
    assert words in ada.refusal("POST", "jobs", spec(ada, **grpo))["message"]


def test_the_client_plays_an_episode_with_its_own_calls(ada, monkeypatch):
    connect_in_process(monkeypatch, ada)
    calls = [{"name": "add", "arguments": {"amount": 1}}] * 2

    played = Client().try_episode(ENVIRONMENT, goals(1)[0] | {"hint": " Go."}, calls)

    assert ([turn.text for turn in played.turns], played.reward, played.error) == (["Go.", "1", "0"], 1, None)
    assert played.tools[0]["function"]["name"] == "add"


def test_rows_that_are_all_equal_are_each_a_task(ada, machine):
    report = ada.job(ada.validated_job(**spec(ada, [{"prompt": "Count.", "goal": 2}] * 60)))["preflight"]

    assert (report["evaluation_rows"], report["duplicate_rows"]) == (12, 0)
    assert "warning" not in [problem["level"] for problem in report["problems"]]
