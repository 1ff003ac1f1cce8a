"""A teacher's dataset, from a server on loopback and from a worker that is played here."""

import json
from collections import Counter
from itertools import pairwise

import pytest

from tests.support.batches import Answering, settle
from tests.support.server import streamed
from tests.support.teachers import KEY, teaching
from tuneyard.common import openai_server
from tuneyard.common.addresses import AddressPolicy
from tuneyard.jobs.distillation import remote
from tuneyard.jobs.generations.validation import validate_generation
from tuneyard.jobs.models import Checkpoint, Dataset, Distillation, Generation

SUMS = [{"prompt": f"{number}+1", "answer": str(number + 1)} for number in range(12)]
RIGHT = [{"type": "exact_match"}]


@pytest.fixture
def teacher(settings, monkeypatch):
    monkeypatch.setattr(openai_server, "FIRST_WAIT_SECONDS", 0.001)
    with teaching(settings, lambda question: str(int(question.partition("+")[0]) + 1)) as teacher:
        yield teacher


@pytest.fixture
def sums(ada):
    return ada.upload(SUMS)


def generate(member, dataset, **spec):
    return member.call("POST", "datasets", {"generate": {"dataset": dataset} | spec})["id"]


def rows_of(member, id):
    return [json.loads(line) for line in streamed(member.send("GET", f"datasets/{id}/download")).splitlines()]


def pairs_of(member, id):
    return sorted(tuple(turn["content"] for turn in row["messages"]) for row in rows_of(member, id))


def failure_of(dataset):
    assert dataset["status"] == "invalid"
    return dataset["problems"][0]["message"]


def test_the_rows_are_the_teachers_and_say_where_they_came_from(ada, teacher, sums):
    spec = teacher.spec | {"system_prompt": "Be exact.", "input_price": 2, "output_price": 10, "max_tokens": 100}
    cost = ada.call("POST", "datasets/estimate", {"generate": spec | {"dataset": sums}})
    assert (cost["replies"], cost["most_output_tokens"], teacher.received) == (12, 1200, [])
    assert cost["most_price"] == pytest.approx((cost["input_tokens"] * 2 + 12_000) / 1e6)

    made = ada.read(generate(ada, sums, **spec))

    assert (made["status"], made["valid"], made["method"], made["problems"]) == ("ready", 12, "sft", [])
    assert pairs_of(ada, made["id"]) == sorted((row["prompt"], row["answer"]) for row in SUMS)
    assert all(body["messages"][0] == {"role": "system", "content": "Be exact."} for body in teacher.received)
    origin, row = made["origin"], rows_of(ada, made["id"])[0]
    line = int(row["messages"][1]["content"])
    assert row["metadata"] == {"teacher": f"big ({teacher.spec['url']})", "source": sums, "source_line": line}
    assert origin["source_sha256"] == ada.call("GET", f"datasets/{sums}")["sha256"]
    assert origin["price"] == pytest.approx(12 * (7 * 2 + 3 * 10) / 1e6)
    assert KEY not in json.dumps([made, ada.call("GET", "audit")])
    assert Distillation.objects.get().encrypted_api_key == ""


def test_a_judge_filters_the_replies(ada, teacher):
    teacher.answer = lambda asked: str(int('"1+1"' in asked)) if asked.startswith("{") else "Two"
    judge = {"type": "judge", "rubric": "Is it right?"} | teacher.spec

    made = ada.read(generate(ada, ada.upload(SUMS[:3]), **teacher.spec, rewards=[judge]))

    assert pairs_of(ada, made["id"]) == [("1+1", "Two")]


def test_a_reward_keeps_the_best_reply_and_each_prompt_left_out_has_its_reason(ada, teacher):
    special = {
        "1+1": ["5", "2"],
        "2+1": ["5", "6"],
        "3+1": [{"message": {"content": "4"}, "finish_reason": "length"}] * 2,
        "4+1": [(400, {}, b'{"error": {"message": "Too long"}}')] * 2,
        "5+1": [{"message": {"content": None}}, {"message": {"content": "6"}, "finish_reason": "error"}],
    }
    teacher.answer = lambda question: special.get(question, ["1"] * 2).pop(0)

    made = ada.read(generate(ada, ada.upload([*SUMS[:6], SUMS[0]]), **teacher.spec, rewards=RIGHT, samples=2))

    assert pairs_of(ada, made["id"]) == [("0+1", "1"), ("1+1", "2")]
    assert made["origin"]["left_out"] == {
        "another row has the same prompt": 1,
        "no reply reached min_score": 1,
        "the reply reached max_tokens": 1,
        "the teacher refused the request": 1,
        "the reply was empty, withheld or broken off": 1,
    }
    assert "Line 5: 127.0.0.1 answers 400 (Too long)" in made["origin"]["example"]


def test_a_bar_that_no_reply_reached_is_lowered_without_asking_again(ada, teacher, sums):
    made = generate(ada, sums, **teacher.spec, rewards=RIGHT, min_score=2)
    assert "The best score was 1: resume with a lower min_score" in failure_of(ada.read(made))
    ada.call("POST", f"datasets/{made}/resume", {"min_score": 1})
    assert (ada.read(made)["valid"], len(teacher.received)) == (12, 12)


def test_it_keeps_to_the_users_rate_and_to_the_servers(ada, teacher, sums):
    refusals, answer = [(200, {}, b'{"error": "Upstream"}'), (429, {"Retry-After": "0.4"}, b"")], teacher.answer
    teacher.answer = lambda question: refusals.pop() if refusals else answer(question)

    made = ada.read(generate(ada, sums, **teacher.spec, requests_per_minute=1200, concurrency=1))

    assert (made["valid"], len(teacher.received)) == (12, 14)
    first_gap, *gaps = (later - earlier for earlier, later in pairwise(teacher.times))
    assert first_gap >= 0.4
    assert teacher.times[-1] - teacher.times[0] >= 0.4 + 0.05 * (len(gaps) - 1)


@pytest.mark.parametrize(("status", "advice"), [(401, "Check the api_key"), (400, "Check the settings and the credit")])
def test_a_key_or_a_credit_that_runs_out_costs_no_reply_and_a_new_key_goes_on(ada, teacher, sums, status, advice):
    teacher.fail_after(15, (status, {}, json.dumps({"error": f"No more for {KEY}"}).encode()))
    failed = ada.read(made := generate(ada, sums, **teacher.spec, samples=3))
    assert (advice in failure_of(failed), KEY in failure_of(failed), failed["origin"]["answered"]) == (True, False, 5)

    teacher.key, teacher.trouble = "renewed", None
    ada.call("POST", f"datasets/{made}/resume", {"api_key": "renewed\n"})

    assert (ada.read(made)["valid"], set(Counter(teacher.questions).values())) == (12, {3})


@pytest.mark.parametrize("status", [403, 500])
def test_a_prompt_that_always_fails_is_left_out_alone(ada, teacher, sums, status):
    teacher.answer = lambda question: (status, {}, b"") if question == "3+1" else "Fine"
    made = ada.read(generate(ada, sums, **teacher.spec))
    assert (made["valid"], made["origin"]["left_out"]) == (11, {"the teacher refused the request": 1})
    assert len([one for one in teacher.questions if one != "3+1"]) == 11


def test_a_long_retry_after_is_waited_out_without_a_task(ada, teacher, sums):
    teacher.fail_after(4, (429, {"Retry-After": "3600"}, b""))
    ada.read(made := generate(ada, sums, **teacher.spec))
    teacher.trouble = None
    assert "for the teacher's rate limit" in ada.read(made)["waiting_reason"]
    assert (len(teacher.received), Dataset.objects.get(pk=made).claim) == (4, "")

    Distillation.objects.update(next_request_at=None)

    assert ada.read(made)["valid"] == len(teacher.received) == 12


def test_an_outage_is_waited_out_and_stopping_keeps_the_replies_so_far(ada, teacher, sums):
    answer = teacher.answer
    teacher.fail_after(4, (503, {}, b""))
    waiting = ada.read(made := generate(ada, sums, **teacher.spec, concurrency=1))
    assert (waiting["status"], waiting["validation_progress"]) == ("validating", pytest.approx(4 / 12))
    assert "answers 503. This is tried again by itself." in waiting["waiting_reason"]
    assert "A teacher is answering" in ada.refusal("DELETE", f"datasets/{sums}", status=409)["message"]

    ada.call("POST", f"datasets/{made}/stop")

    assert pairs_of(ada, ada.read(made)["id"]) == sorted((one, answer(one)) for one in teacher.questions[:4])
    assert ada.call("GET", f"datasets/{made}")["origin"]["left_out"] == {
        "it was stopped before the teacher answered": 8
    }
    ada.call("DELETE", f"datasets/{sums}")
    assert ada.call("GET", f"datasets/{made}")["origin"]["source_name"] == "rows.jsonl"


def test_stopping_a_running_teacher_keeps_every_reply_that_was_paid_for(ada, teacher, sums, monkeypatch):
    made, note = generate(ada, sums, **teacher.spec, requests_per_minute=120, samples=3), remote._Turn._note

    def stopping_after_two(turn, *outcome):
        note(turn, *outcome)
        if len(turn._unsaved) == 2:
            ada.call("POST", f"datasets/{made}/stop")

    monkeypatch.setattr(remote._Turn, "_note", stopping_after_two)
    ada.read(made)

    assert 2 * 3 <= ada.read(made)["origin"]["output_tokens"] == 3 * len(teacher.received) < 36


def test_each_turn_goes_on_where_the_last_ended(ada, teacher, sums, monkeypatch):
    monkeypatch.setattr(remote, "TURN_SECONDS", 0.15)
    made = generate(ada, sums, **teacher.spec, concurrency=1, requests_per_minute=1200)
    turns = next(turn for turn in range(1, 30) if ada.read(made)["status"] != "validating")
    assert turns > 1
    assert len(teacher.received) == 12
    assert pairs_of(ada, made) == sorted((row["prompt"], row["answer"]) for row in SUMS)


def test_a_file_of_prompts_alone_needs_no_options_and_earlier_turns_are_not_trained(ada, teacher):
    teacher.answer = str.upper
    turns = [{"role": role, "content": text} for role, text in [("user", "a"), ("assistant", "b"), ("user", "c")]]
    prompts = ada.upload([{"messages": turns}])
    assert ada.call("POST", "datasets/estimate", {"generate": teacher.spec | {"dataset": prompts}})["replies"] == 1
    [row] = rows_of(ada, ada.read(generate(ada, prompts, **teacher.spec))["id"])
    assert [(turn["content"], turn.get("weight")) for turn in row["messages"]] == [
        ("a", None),
        ("b", 0),
        ("c", None),
        ("C", None),
    ]


def test_what_cannot_work_is_refused_and_an_address_outside_the_policy_is_not_called(
    ada, machine, teacher, sums, settings
):
    for spec, field, words in [
        ({"model": "tinny"}, "model", "Did you mean 'tiny'?"),
        ({"model": "tiny", "api_key": KEY}, "api_key", "Give its url"),
        ({"model": "tiny", "samples": 2, "temperature": 0}, "temperature", "all the same"),
        ({"model": "tiny", "gpu_type": "H1000"}, "gpu_type", "Did you mean 'H100'?"),
        (teacher.spec | {"url": f"{teacher.spec['url']}?key=1"}, "url", "no password, query or fragment"),
    ]:
        assert (
            words
            in ada.refusal("POST", "datasets", {"generate": spec | {"dataset": sums}})["fields"][f"generate.{field}"]
        )
    assert "Check the url and the model" in failure_of(
        ada.read(generate(ada, sums, **teacher.spec | {"url": teacher.spec["url"][:-3]}))
    )

    by_name = generate(ada, sums, **teacher.spec | {"url": f"http://localhost:{teacher.port}/v1"})
    settings.ADDRESS_POLICY = AddressPolicy()
    assert ada.refusal("POST", "datasets", {"generate": teacher.spec | {"dataset": sums}})["fields"]["generate.url"]
    assert "TUNEYARD_ALLOWED_ADDRESSES" in failure_of(ada.read(by_name))
    assert not teacher.received


def test_a_repeated_request_makes_one_dataset(ada, teacher, sums):
    body, key = {"generate": teacher.spec | {"dataset": sums}}, {"headers": {"Idempotency-Key": "once"}}
    assert ada.call("POST", "datasets", body, **key)["id"] == ada.call("POST", "datasets", body, **key)["id"]
    body["generate"]["max_rows"] = 3
    assert "other settings" in ada.refusal("POST", "datasets", body, status=409, **key)["message"]


def queued_here(member, dataset, **spec):
    made = generate(member, dataset, model="tiny", **spec)
    validate_generation(work_id := Dataset.objects.get(pk=made).made_by_id)
    assert member.read(made)["status"] == "validating"
    return made, work_id


def test_a_teacher_here_answers_as_a_batch_whose_files_then_go(ada, machine, sums, tiny_model):
    made, work_id = queued_here(ada, sums, rewards=RIGHT, max_rows=12)
    Answering(machine, work_id, tiny_model).finish(lambda prompt: ["7"])
    settle(work_id)

    assert pairs_of(ada, made) == [("6+1", "7")]
    assert ada.call("GET", f"datasets/{made}")["origin"]["left_out"] == {"no reply reached min_score": 11}
    assert not Checkpoint.objects.exists()
    assert ada.client.get("/v1/batches").json()["data"] == []


def test_a_teacher_here_is_stopped_with_its_replies_kept_and_cancelled_with_its_dataset(ada, machine, sums, tiny_model):
    made, work_id = queued_here(ada, sums)
    (worker := Answering(machine, work_id, tiny_model)).save("checkpoint", {0: ["first"]})
    ada.call("POST", f"datasets/{made}/stop")
    worker.run.finish("stopped")
    settle(work_id)
    assert [reply for _, reply in pairs_of(ada, made)] == ["first"]

    unwanted, work_id = queued_here(ada, sums)
    ada.call("DELETE", f"datasets/{unwanted}")
    settle(work_id)
    assert (Generation.objects.get(pk=work_id).status, Checkpoint.objects.count()) == ("cancelled", 0)
