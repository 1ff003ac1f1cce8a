import json
from datetime import timedelta
from unittest import mock

import pytest
from django.utils import timezone

from tests.support.rest import chat_rows
from tuneyard.jobs.attempts import lifecycle
from tuneyard.jobs.cleanup import retention
from tuneyard.jobs.models import Attempt, Job, Sweep, WebhookDelivery
from tuneyard.jobs.submit.validation import validate_job
from tuneyard.jobs.sweeps import rounds, search


def announced():
    return [(body["type"], body["data"]["id"]) for body in (json.loads(d.body) for d in WebhookDelivery.objects.all())]


def test_eight_trials_become_three_and_then_one_which_alone_is_listed_announced_and_kept(ada, sweeping):
    events = ["job.queued", "job.running", "job.paused", "job.cancelled", "job.succeeded", "job.failed"]
    ada.call("POST", "webhooks", {"url": "https://receiver.invalid", "events": events})
    sweep = sweeping()

    assert sweep.play({1: 0.6, 2: 0.1, 3: 0.7, 4: 0.2, 5: 0.8, 6: 0.3, 7: 0.4}) == [1, 2, 3, 4, 5, 6, 7, 8]
    assert sweep.column("status") == ["queued", "stopped"] * 3 + ["stopped", "failed"]
    assert ada.call("GET", "jobs")["results"] == []
    assert sweep.play({1: 0.8, 3: 0.9, 5: 0.85}) == [1, 3, 5]
    assert sweep.get()["summary"] == "Round 3 of 3: trial 3 did best, and is trained to its end."
    assert sweep.play({3: 0.95}) == [3]

    found, jobs = sweep.get(), sweep.column("job")
    assert (found["status"], found["best_job"]) == ("succeeded", jobs[2])
    assert "After 1/3 of the training, its accuracy was 90.0%, against 80.0% for the job's own" in found["summary"]
    assert sweep.column("score") == [0.8, 0.1, 0.95, 0.2, 0.85, 0.3, 0.4, None]
    assert sweep.column("status") == ["stopped", "stopped", "succeeded", *["stopped"] * 4, "failed"]
    assert found["gpu_hours"] == pytest.approx(ada.call("GET", "usage")["gpu_hours"]["used"]) != 0
    assert [job["id"] for job in ada.call("GET", "jobs")["results"]] == [jobs[2]]
    assert announced() == [("job.succeeded", jobs[2])]
    assert [job for job in jobs if ada.checkpoints(job)] == [jobs[2]]
    assert "The loss became nan." in ada.browser().get(f"/sweeps/{sweep.id}").text

    ada.call("DELETE", f"sweeps/{sweep.id}")
    assert [job.id for job in Job.objects.all()] == [jobs[2]]


def test_the_next_best_takes_over_from_a_winner_that_fails(sweeping):
    sweep = sweeping(trials=3)
    sweep.play({1: 0.5, 2: 0.9, 3: 0.4})

    assert sweep.play({}) == [2]
    assert sweep.play({1: 0.7}) == [1]
    assert sweep.get()["summary"] == "No better settings were found: the job's own did best of 3 trials."


def test_a_sweep_whose_trials_all_fail_says_why_and_announces_it_once(ada, sweeping):
    ada.call("POST", "webhooks", {"url": "https://receiver.invalid"})
    sweep = sweeping(trials=2)

    sweep.play({})

    assert sweep.get()["error"]["message"] == "Every trial failed or was cancelled. The loss became nan."
    assert announced() == [("job.failed", sweep.column("job")[0])]


def test_a_step_that_dies_or_is_repeated_neither_loses_nor_doubles_a_trial(ada, machine):
    job = ada.spec(datasets=[ada.upload(chat_rows(100))], tracking={"wandb": {"api_key": "the key"}})
    sweep = ada.call("POST", "sweeps", {"job": job, "trials": 3})
    now = timezone.now()

    def sent(at):
        with mock.patch.object(rounds, "send_to_server") as send:
            rounds.send_due(at)
        return send.call_count

    assert sent(now) == 0
    validate_job(first := sweep["trials"][0]["job"])
    assert [sent(now), sent(now), sent(now + rounds.RESEND_AFTER + timedelta(seconds=1))] == [1, 0, 1]
    # The first trial drops its key when it ends, and the others still need it.
    machine.take(first).finish("failed")
    with mock.patch.object(rounds, "trial_name", side_effect=["second", SystemExit]), pytest.raises(SystemExit):
        rounds.advance(sweep["id"])
    assert Job.objects.count() == 1
    rounds.advance(sweep["id"])
    rounds.advance(sweep["id"])

    assert Job.objects.count() == 3
    assert Sweep.objects.get().encrypted_tracker_keys == {}
    validate_job(second := Job.objects.get(trial__number=2).id)
    assert machine.take(second).assignment["secrets"] == {"WANDB_API_KEY": "the key"}
    assert "the key" not in ada.send("GET", f"sweeps/{sweep['id']}").text


def test_a_trial_that_is_interrupted_before_its_round_is_stored_stays_in_that_round(ada, sweeping):
    sweep = sweeping(trials=2)
    runs = sweep.runs()
    (_, interrupted), (_, lost) = next(runs), next(runs)
    interrupted.commit("checkpoint", 5)
    interrupted.finish("stopped")
    sweep.score(lost, 0.1)
    lifecycle.lose(Attempt.objects.get(pk=lost.assignment["attempt_id"]), "Its machine died.")
    rounds.advance(sweep.id)
    assert sweep.column("status") == ["queued", "queued"]

    assert sweep.play({1: 0.3, 2: 0.4}) == [1, 2]

    assert [[score["value"] for score in scores] for scores in sweep.column("scores")] == [[0.3], [0.4]]
    assert sweep.column("status") == ["stopped", "queued"]


def test_users_steer_a_trial_only_as_far_as_its_sweep_allows(ada, sweeping):
    sweep = sweeping(trials=3)
    first, second, third = sweep.column("job")
    ada.call("POST", f"jobs/{second}/pause")
    ada.call("POST", f"jobs/{third}/cancel")
    sweep.play({1: 0.5})

    assert "Trial 2 is paused: resume or cancel its job" in sweep.get()["summary"]
    assert "clone it" in ada.refusal("POST", f"jobs/{first}/resume", status=409)["message"]
    assert "Cancel that sweep first" in ada.refusal("DELETE", f"jobs/{third}", status=409)["message"]
    assert "Cancel it first" in ada.refusal("DELETE", f"sweeps/{sweep.id}", status=409)["message"]

    assert ada.call("POST", f"sweeps/{sweep.id}/cancel")["status"] == "cancelled"
    assert {job.status for job in Job.objects.all()} == {"cancelled"}
    ada.call("DELETE", f"jobs/{first}")
    assert (sweep.column("job")[0], sweep.column("score")[0]) == (None, 0.5)


def test_a_lower_loss_decides_between_equal_scores(sweeping):
    sweep = sweeping(trials=3)
    for number, run in sweep.runs():
        run.commit("checkpoint", sweep.score(run, 0.0, loss=abs(number - 2)))
        run.finish("stopped")

    rounds.advance(sweep.id)

    assert sweep.column("status") == ["stopped", "queued", "stopped"]
    sweep.play({2: 0.5})
    assert "scored as the job's own settings did, and its loss was 0, against 1 for them" in sweep.get()["summary"]


def test_a_first_trial_that_starts_before_the_others_are_made_has_their_rounds(ada, machine):
    job = ada.spec(datasets=[ada.upload(chat_rows(100))])
    sweep = ada.call("POST", "sweeps", {"job": job, "search": {"tuning.rank": [2, 4]}})
    validate_job(first := sweep["trials"][0]["job"])
    early = machine.take(first).assignment["task"]["round"]

    rounds.advance(sweep["id"])

    validate_job(second := Job.objects.get(trial__number=2).id)
    assert early == machine.take(second).assignment["task"]["round"] == {"number": 1, "share": 1 / 3}


@pytest.mark.slow
def test_only_one_trial_enters_the_last_round(sweeping):
    sweep = sweeping(search={"tuning.rank": [2, 4, 8]})

    assert sweep.play({1: 0.1, 2: 0.2, 3: 0.4, 4: 0.3}) == [1, 2, 3, 4]
    assert sweep.play({3: 0.5}) == [3]
    assert sweep.get()["status"] == "succeeded"


@pytest.mark.parametrize("count", [2, 3, 4, 8, 9, 10, 27, 28, 32])
def test_one_trial_is_left_for_the_last_round(count):
    left = count
    for _ in range(Sweep(trial_count=count).rounds - 1):
        going_on = search.go_on(left)
        left = sum(going_on)
        assert going_on[:left] == [True] * left
    assert left == 1


def verdict(right):
    """The events of a verdict on 20 rows, of which the first are right."""
    reply = {"text": "billing", "score": 0}
    rows = [
        {"number": n, "line": n, "prompt": "Hi", "reference": "", "base": reply, "tuned": reply | {"score": n <= right}}
        for n in range(1, 21)
    ]
    task = {"kind": "labels", "metric": "accuracy", "rows": 20, "base": 0, "tuned": right / 20}
    evaluated = {"type": "evaluation", "metric": "loss", "rows": 20, "base": 2, "tuned": 1, "task": task}
    return {"type": "predictions", "rows": rows}, evaluated


@pytest.mark.slow
@pytest.mark.parametrize(
    ("right", "words"), [(16, "and is better than"), (15, "is not clearly better than"), (4, "ended worse than")]
)
def test_the_best_trial_is_held_against_the_job_that_the_sweep_started_from(ada, machine, sweeping, right, words):
    run = machine.take(job := ada.validated_job(datasets=[ada.upload(chat_rows(100))]))
    run.report(*verdict(10))
    run.commit("result", 10)
    run.finish("succeeded")
    sweep = sweeping(job, trials=2)

    sweep.play({1: 0.1, 2: 0.2})
    sweep.play({2: 0.9}, *verdict(right))

    assert words in sweep.get()["summary"]
    assert f"its accuracy was {right / 20:.1%}, against 50.0% for the job" in sweep.get()["summary"]


def test_a_fault_in_a_step_ends_the_sweep_and_is_not_tried_for_ever(ada, sweeping):
    with mock.patch.object(search, "proposals", side_effect=ValueError):
        sweep = sweeping()

    assert "a fault in Tuneyard" in sweep.get()["error"]["message"]
    assert sweep.column("status") == ["cancelled"]


@pytest.mark.parametrize(
    ("scores", "words"),
    [
        ({1: 0.5, 2: 0.9}, "Trial 2 did best of 2 trials that were scored, out of 3. After"),
        ({1: 0.9, 2: 0.5}, "the job's own did best of 2 trials that were scored, out of 3."),
        ({1: 0.9}, "Only trial 1 of 3 was scored, so no settings were compared."),
    ],
)
def test_the_conclusion_counts_only_the_trials_that_were_scored(sweeping, scores, words):
    sweep = sweeping(trials=3)

    sweep.play(scores)
    sweep.play(scores)

    assert words in sweep.get()["summary"]


def loss_verdict(tuned, metric="loss"):
    """Of free text, on which the base model has 2."""
    change = tuned - 2
    found = {"metric": metric, "rows": 20, "base": 2, "tuned": tuned, "interval": [change - 0.1, change + 0.1]}
    return {"type": "evaluation", "verdict": "better" if (change < 0) == (metric == "loss") else "worse", **found}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("metric", "tuned", "words"),
    [
        ("loss", 0.5, "and is better than the job"),
        ("loss", 0.9, "is not clearly better than the job"),
        ("loss", 1.1, "is not clearly better than the job"),
        ("loss", 1.5, "ended worse than the job"),
        ("reward", 1.5, "and is better than the job"),
    ],
)
def test_on_free_text_the_best_trial_is_held_against_the_job_too(ada, machine, sweeping, metric, tuned, words):
    run = machine.take(job := ada.validated_job(datasets=[ada.upload(chat_rows(100))]))
    run.report(loss_verdict(1, metric))
    run.commit("result", 10)
    run.finish("succeeded")
    sweep = sweeping(job, trials=2)

    sweep.play({1: 0.1, 2: 0.2})
    sweep.play({2: 0.9}, loss_verdict(tuned, metric))

    assert words in sweep.get()["summary"]


def test_a_sweep_says_that_its_best_trial_is_worse_than_the_base_model(sweeping):
    sweep = sweeping(trials=2)

    sweep.play({1: 0.1, 2: 0.2})
    sweep.play({2: 0.9}, loss_verdict(3))

    assert sweep.get()["summary"].endswith("By its verdict, trial 2 is worse than the base model.")


@pytest.mark.parametrize("is_deleted", [False, True])
def test_no_trial_is_made_without_the_starting_weights_that_the_first_has_let_go(ada, machine, is_deleted):
    parent = machine.complete(ada.validated_job(), 5)
    start = ada.checkpoints(parent)[5]
    job = ada.spec(datasets=[ada.upload(chat_rows(100))], start_from=start)
    sweep = ada.call("POST", "sweeps", {"job": job, "trials": 2})
    validate_job(first := sweep["trials"][0]["job"])
    ada.call("POST", f"jobs/{first}/cancel")
    retention.tidy(first)
    if is_deleted:
        ada.call("DELETE", f"jobs/{parent}/checkpoints/{start}")

    rounds.advance(sweep["id"])

    starts = [job.start_adapter_id for job in Job.objects.filter(trial__number=2)]
    assert starts == ([] if is_deleted else [start])
    assert ("have been deleted" in ada.call("GET", f"sweeps/{sweep['id']}")["summary"]) == is_deleted
