"""What the showroom holds. All but the crowd of old jobs is made through the API and the workers' protocol."""

import math
import random
import time
from datetime import timedelta

from django import conf
from django.core.management import call_command
from django.test import override_settings
from django.utils import timezone

from tests.support.batches import CHAT, Answering, batch_file, request, settle
from tests.support.evaluations import pretend_evaluation
from tests.support.rest import answer_rows, chat_rows, jsonl
from tests.support.server import Caller, Machine, Member, add_region
from tests.support.showroom import PASSWORD
from tests.support.sweeps import Sweeping
from tests.support.teachers import teaching
from tuneyard.jobs.generations.validation import validate_generation
from tuneyard.jobs.models import Attempt, Bucket, Job, Quota, Region, Worker
from tuneyard.platform.models import Invitation, Membership, User

LONG_NAME = ("A very long name, " + "with_no_place_to_break_it_" * 8)[:200]
_STEPS, _STEP_SECONDS = 200, 12


def seed(models, more_jobs):
    """Returns the ids of what it made, by a name that says its state."""
    call_command("migrate", verbosity=0)
    Region.objects.create(name="local", bucket=Bucket.objects.create(kind="folder", name="storage"))
    add_region("singapore")
    ada, empty = Member("ada"), Member("bo")
    User.objects.filter(pk=ada.user.pk).update(is_superuser=True, is_staff=True)
    Membership.objects.create(user=User.objects.create_user("vera", password=PASSWORD), team=ada.team, role="viewer")
    Quota.objects.create(team=ada.team, gpus=16, gpu_hours=40, storage_gib=500)
    ids = {"api_key": ada.token, "team": ada.team.id, "empty_team": empty.team.id, "storage": ada.storage.id}
    ids["invitation"] = Invitation.issue(ada.membership, "member")[1]
    ada.call("POST", "storages", {"name": LONG_NAME, "region": "singapore"})
    machine = Machine(models, "gpu-1", count=8)
    away = Machine(models, "gpu-2", "singapore", "NVIDIA A100-SXM4-80GB", count=4)
    Worker.objects.filter(pk=away.id).update(last_seen_at=timezone.now() - timedelta(days=9))
    # The showroom has no scheduler, so its deliveries stay pending.
    ids["webhook"] = ada.call("POST", "webhooks", {"url": "https://receiver.invalid/hook", "name": LONG_NAME})["id"]
    ids |= _datasets(ada)
    ids["sweep"] = _sweep(ada, machine, ids["sft_dataset"])
    ids |= _taught(ada) | _batches(ada, machine, models / "tiny")
    ids |= _jobs(ada, machine, ids)
    _crowd(ids, more_jobs)
    return ids


def _datasets(ada):
    # The first has no answer, which only GRPO minds.
    sums = [{"prompt": f"{number}+0?", "completion": "The same.", "answer": str(number or "")} for number in range(10)]
    pairs = [{"prompt": f"Ticket {number}", "chosen": "Of course.", "rejected": "No."} for number in range(40)]
    return {
        "sft_dataset": ada.upload(chat_rows(200), name="support-tickets.jsonl"),
        "grpo_dataset": ada.upload(answer_rows(40), name="arithmetic.jsonl"),
        "dpo_dataset": ada.upload(pairs, name=LONG_NAME),
        "partly_grpo_dataset": ada.upload(sums, name="sums.jsonl"),
        "invalid_dataset": ada.upload(jsonl(chat_rows(5)) + b'{"messages": [\n', name="broken.jsonl"),
        "validating_dataset": ada.post_file(jsonl(chat_rows(7)), name="new-tickets.jsonl"),
    }


def _sweep(ada, machine, dataset):
    """Cancelled after its first round, so that it adds nothing to the queue or to the list of jobs."""
    sweep = Sweeping(ada, machine, ada.spec(name=LONG_NAME, datasets=[dataset]), trials=5)
    sweep.play({1: 0.6, 2: 0.1, 3: 0.7, 4: 0.2})
    ada.call("POST", f"sweeps/{sweep.id}/cancel")
    return sweep.id


@override_settings()
def _taught(ada):
    """Datasets of a teacher that gets two of three right, and whose key expires during the second."""

    def answer(question):
        return question.partition("+")[0] if len(teacher.received) % 3 else "I do not know."

    def ask(**more):
        spec = {"dataset": source, "rewards": [{"type": "exact_match"}], "input_price": 150, "output_price": 600}
        return ada.call("POST", "datasets", {"generate": spec | teacher.spec | more})["id"]

    source = ada.upload([{"prompt": f"{number}+0?", "answer": str(number)} for number in range(40)], name="zeros.jsonl")
    with teaching(conf.settings, answer) as teacher:
        teacher.fail_after(50, (401, {}, b'{"error": {"message": "This key has expired."}}'))
        return {
            "taught_dataset": ada.read(ask())["id"],
            "failed_taught_dataset": ada.read(ask(name=LONG_NAME, concurrency=1))["id"],
            "unwritten_dataset": ask(),
        }


def _batches(ada, machine, model):
    file = batch_file(ada, [request("good", "Hello"), request("bad", "Hello", temperature=-1)], LONG_NAME)
    asked = {"input_file_id": file, "endpoint": CHAT}
    completed, validating = (Caller(ada.token, "/v1").call("POST", "batches", asked)["id"] for _ in range(2))
    validate_generation(completed)
    Answering(machine, completed, model).finish(lambda prompt: ["Hi"])
    settle(completed)
    return {"batch_file": file, "validating_batch": validating}


def _jobs(ada, machine, ids):
    def submit(name, method="sft", **settings):
        training = {"max_steps": _STEPS} | settings.pop("training", {})
        datasets = [ids[f"{method}_dataset"]]
        return ada.validated_job(name=name, method=method, datasets=datasets, training=training, **settings)

    def start(job_id, steps):
        return _train(machine.take(job_id), Job.objects.get(pk=job_id), steps)

    made = {}
    for key, method, name, settings, verdict in [
        ("succeeded", "sft", "Route tickets", {"evaluation": {"steps": 50}}, ("loss", "better", 2.41, 0.62)),
        ("unchanged", "sft", "Route tickets, rank 4", {"tuning": {"rank": 4}}, ("loss", "no_clear_change", 2.41, 2.38)),
        ("worse", "dpo", LONG_NAME, {}, ("accuracy", "worse", 0.55, 0.38)),
    ]:
        made[key] = submit(name, method, **settings)
        _succeed(start(made[key], _STEPS), *verdict)
    made["export"] = ada.call("POST", "exports", {"sources": [{"id": made["succeeded"]}]})["id"]
    exporting = machine.take(made["export"])
    exporting.commit("result", 0)
    exporting.finish("succeeded")
    made["endpoint"] = ada.call("POST", "endpoints", {"name": "route-tickets", "model": made["succeeded"]})["name"]
    ada.call("PATCH", f"endpoints/{made['endpoint']}", {"model": made["worse"]})
    compared = {"models": ["tiny", made["succeeded"], made["worse"]], "dataset": ids["sft_dataset"]}
    made["evaluation"] = pretend_evaluation(ada, machine, LONG_NAME, **compared)
    made["validating_evaluation"] = ada.call("POST", "evaluations", compared)["id"]

    made["failed"] = submit("Route tickets, high rate", training={"learning_rate": 0.5})
    message = "The loss became NaN at step 38. Lower the learning rate."
    start(made["failed"], 37).finish("failed", message=message, traceback="Traceback (most recent call last):\n  ...")
    made["paused"] = submit("Polite replies", "dpo")
    pausing = start(made["paused"], 110)
    ada.call("POST", f"jobs/{made['paused']}/pause")
    pausing.finish("stopped")
    made["cancelled"] = submit("Wrong file")
    ada.call("POST", f"jobs/{made['cancelled']}/cancel")
    made["running"] = submit("Maths tutor", "grpo", resources={"gpus": 2}, grpo={"max_completion_tokens": 64})
    running = start(made["running"], 130)
    made |= {"attempt_token": running.token, "events_sent": running.sent}
    made["queued"] = submit("Maths tutor, larger", "grpo", resources={"gpus": 8}, grpo={"max_completion_tokens": 64})
    made["validating"] = ada.call("POST", "jobs", ada.spec(datasets=[ids["validating_dataset"]]))["id"]

    client = Caller(f"tml-{ada.token}", "/finetunesdk/api/v1")
    session = client.call("POST", "create_session", {"display_name": "Own loop"})["session_id"]
    client.call("POST", "create_model", {"session_id": session, "base_model": "tiny"})
    made["interactive"] = Job.objects.get(method=Job.INTERACTIVE).pk
    return made


def _train(run, job, steps):
    noise, started = random.Random(job.name), time.time() - steps * _STEP_SECONDS
    bodies = [{"type": "plan", "first_step": 1, "total_steps": _STEPS}, {"type": "phase", "phase": "training"}]
    for step in range(1, steps + 1):
        learned = 1 - math.exp(-step / 45)
        bodies.append({"type": "step", "step": step, "metrics": _metrics(job.method, step, learned, noise)})
        if step % 10 == 0:
            bodies += [_machine(job.gpus, noise), {"type": "log", "message": f"Finished step {step}."}]
            bodies += [_rollouts(step)] if job.method == "grpo" else []
        if step % 50 == 0 and job.spec.evaluation.steps:
            bodies.append({"type": "score", "step": step, "metric": "loss", "value": 2.4 - 1.8 * learned, "rows": 10})
    events = [
        {"number": number, "time": started + steps * _STEP_SECONDS * number / len(bodies), "body": body}
        for number, body in enumerate(bodies, run.sent + 1)
    ]
    run.sent += len(events)
    run.call("POST", "report", {"events": events})
    for step in range(50, steps, 50)[-2:]:
        run.commit("checkpoint", step)
    began = timezone.now() - timedelta(seconds=steps * _STEP_SECONDS)
    job.row.update(started_at=began)
    Attempt.objects.filter(job=job).update(started_at=began)
    return run


def _metrics(method, step, learned, noise):
    metrics = {
        "loss": 2.4 - 1.9 * learned + noise.gauss(0, 0.07) + (1.2 if step == 90 else 0),
        "learning_rate": 2e-4 * (1 - step / _STEPS),
        "grad_norm": 1.5 - learned + noise.random() / 3,
        "epoch": step / _STEPS,
        "seconds": _STEP_SECONDS,
        "tokens": 96_000,
        "tokens_per_second": noise.gauss(8000, 150),
        "samples_per_second": noise.gauss(11, 0.2),
        "saved_share": 0.31,
        "data_wait_share": 0.002,
    }
    gain = 0.2 + 0.6 * learned + noise.gauss(0, 0.04)
    if method == "grpo":
        metrics |= {"loss": noise.gauss(0, 0.01), "reward": gain, "reward/math": gain, "reward_std": 0.3}
        metrics |= {"reply_tokens": noise.gauss(48, 3), "cut_off_share": 0.04, "signal_share": 0.9 - gain / 2}
        metrics |= {"scorer_error_share": 0, "scorer_error_share/math": 0}
    if method == "dpo":
        metrics |= {"accuracy": gain, "margin": 3 * gain, "chosen_reward": gain, "rejected_reward": -2 * gain}
    return metrics


def _machine(gpus, noise):
    rates = ("disk_read_mib_s", "disk_write_mib_s", "network_in_mib_s", "network_out_mib_s")
    host = {"cpu_percent": noise.gauss(22, 3), "ram_gib": 41} | {name: noise.random() * 9 for name in rates}
    card = {"clock_mhz": 1980, "memory_gib": 58, "power_watts": 610, "temperature_celsius": 66}
    cards = [card | {"utilization_percent": noise.uniform(88, 99)} for _ in range(gpus)]
    return {"type": "machine", "host": host, "gpus": cards}


def _rollouts(step):
    replies = [
        {"text": f"Three and four make {total}.", "tokens": 7, "cut_off": False, "reward": score}
        | {"scores": {"math": score}}
        for total, score in ((7, 1), (7, 1), (8, 0), (12, 0))
    ]
    return {"type": "rollouts", "step": step, "groups": [{"prompt": "3+4?", "expected": "7", "replies": replies}]}


def _succeed(run, metric, verdict, base, tuned):
    sample = {"prompt": "My card was charged twice.", "expected": "billing", "base": "I am sorry.", "tuned": "billing"}
    scores = {"metric": metric, "base": base, "tuned": tuned, "interval": [tuned - base - 0.1, tuned - base + 0.1]}
    replies = {"replies": 3, "base_stopped": 1, "tuned_stopped": 3, "samples": [sample]}
    if metric == "loss":
        scores |= _task(run, right=36 if verdict == "better" else 22)
    run.report({"type": "evaluation", "verdict": verdict, "step": _STEPS, "rows": 40, **scores, **replies})
    run.commit("result", _STEPS)
    run.finish("succeeded")


def _task(run, right):
    """Reports 40 rows, of which the prompted base model gets the last 20 right."""

    def reply(expected, is_right):
        label = expected if is_right else "technical"
        return {"text": label, "label": label, "score": is_right}

    rows = [
        {"number": number, "line": number, "prompt": f"Ticket {number}", "reference": expected}
        | {"change": ["same", "fixed", "broken"][(number <= right) - (number > 20)]}
        | {"base": {"text": "I am sorry.", "score": 0, "cut_off": True}}
        | {"prompted_base": reply(expected, number > 20), "tuned": reply(expected, number <= right)}
        for number, expected in enumerate(["billing", "shipping"] * 20, 1)
    ]
    run.report({"type": "predictions", "rows": rows})
    task = {
        "kind": "labels",
        "metric": "accuracy",
        "rows": 40,
        "is_right_or_wrong": True,
        "baseline_prompt": "Sort it.",
    }
    task |= {"base": 0, "prompted_base": 0.5, "tuned": right / 40, "interval": [right / 40 - 0.7, right / 40 - 0.3]}
    advice = {
        "cause": "The model has likely trained too little. Try 3 epochs.",
        "settings": {"training": {"epochs": 3}},
    }
    return {"task": task, "advice": advice if right < 30 else None}


def _crowd(ids, count):
    """Older jobs, with no events or files, to fill the list's pages."""
    kinds = ("succeeded", "unchanged", "succeeded", "failed", "cancelled")
    originals = [Job.objects.filter(pk=ids[kind]).values().get() for kind in kinds]
    crowd = []
    for number in range(count):
        fields = {name: value for name, value in originals[number % len(kinds)].items() if name != "id"}
        crowd.append(Job(**fields | {"name": f"sweep-{count - number:04}"}))
    Job.objects.bulk_create(crowd)
    for number, job in enumerate(crowd, 1):
        job.created_at = timezone.now() - timedelta(hours=5 * number)
    Job.objects.bulk_update(crowd, ["created_at"], batch_size=200)
