"""Jobs that a judge scores."""

import json

import pytest

from tests.support.teachers import KEY, teaching
from tests.training.jobs import SEVENS, Job, chat
from tuneyard.spec.events import EarlyStop, Evaluated, Predictions, Rollouts
from tuneyard.spec.judges import KEYS_VARIABLE, LocalJudge
from tuneyard.spec.verdict_text import explanation

pytestmark = pytest.mark.slow


@pytest.fixture
def server(monkeypatch):
    with teaching() as server:
        monkeypatch.setenv(KEYS_VARIABLE, json.dumps({server.spec["url"]: KEY}))
        server.judge = {"type": "judge", "rubric": "Be kind."} | server.spec
        yield server


def free_text_job(root, model, judge, steps):
    rows = [
        chat(f"Earlier {number}", "a", "Note", f"aaaa aaaa aaaa {'a' * number} and so on it goes for a while")
        for number in range(24)
    ]
    evaluation = {"fraction": 0.5, "metrics": [judge], "sample_tokens": 8}
    return Job.create(root, model, rows, training={"max_steps": steps, "learning_rate": 0.01}, evaluation=evaluation)


def test_free_text_gets_a_win_rate_with_the_judges_reasons(tmp_path, tiny_model, server):
    def more_as(question):
        first, second = (json.loads(question)[place].count("a") for place in ("first", "second"))
        return json.dumps({"reason": "More of them.", "winner": "first" if first >= second else "second"})

    server.answer = more_as
    job = free_text_job(tmp_path, tiny_model, server.judge, 15)

    assert job.run().outcome == "succeeded"

    [verdict] = job.events(Evaluated)
    assert (verdict.verdict, verdict.task.metric, verdict.task.tuned, verdict.task.baseline) == (
        "better",
        "win_rate",
        1,
        0,
    )
    assert explanation(verdict).startswith(
        "On 12 held-out rows, the judge gave the tuned model 100.0% of its comparisons"
    )
    assert all("Earlier" in question and "Note" in question for question in server.questions)
    assert "More of them." in job.events(Predictions)[0].rows[0].base.reasons["win_rate"]


def test_a_judge_that_always_takes_the_first_reply_finds_no_change(tmp_path, tiny_model, server):
    server.answer = lambda question: '{"winner": "first"}'
    job = free_text_job(tmp_path, tiny_model, server.judge, 3)
    job.run()

    assert [(one.verdict, one.task.tuned) for one in job.events(Evaluated)] == [("no_clear_change", 0.5)]


def test_a_wrong_key_fails_the_job_before_it_trains(tmp_path, tiny_model, server):
    server.key = "another"
    job = free_text_job(tmp_path, tiny_model, server.judge, 3)

    assert "Check the api_key" in job.run().failure.message
    assert job.metric("loss") == []


def test_a_job_ends_with_its_verdict_within_max_calls_also_after_a_resume(tmp_path, tiny_model, server):
    server.answer = lambda question: str(len(question) % 7 / 7)
    grpo = {"group_size": 4, "max_completion_tokens": 6, "redraws": 0, "rewards": [server.judge | {"max_calls": 30}]}
    settings = {"training": {"max_steps": 50, "batch_size": 2, "save_steps": 1}, "evaluation": {"fraction": 0.25}}
    job = Job.create(tmp_path, tiny_model, SEVENS, method="grpo", grpo=grpo, **settings)

    assert job.run().outcome == "succeeded"

    assert 24 < len(server.received) <= 30
    assert (len(job.metric("reward")), job.events(Evaluated)[0].rows) == (3, 2)
    job.resume_from(2).run()
    assert "24 of its 30 calls" in job.events(EarlyStop)[0].reason


def test_a_judge_here_runs_in_the_trainer_and_always_gives_a_score(tmp_path, tiny_model):
    judge = {"type": "judge", "model": "tiny", "rubric": "Be kind.", "min_score": 1, "max_score": 5, "temperature": 1}
    grpo = {"group_size": 4, "max_completion_tokens": 4, "rewards": [judge]}
    job = Job.create(tmp_path, tiny_model, SEVENS, method="grpo", grpo=grpo, training={"max_steps": 1, "batch_size": 1})

    assert job.change(judges={"tiny": LocalJudge(model_path=tiny_model)}).run().outcome == "succeeded"

    replies = job.events(Rollouts)[0].groups[0].replies
    assert all(reply.reward in range(1, 6) and "judge" in reply.reasons for reply in replies)
