"""An evaluation on the server, from its submission to its rows and its deletion."""

import csv
import html
import io
import re
from datetime import timedelta

import pytest
from django.utils import timezone
from django.utils.html import strip_tags

from tests.support.evaluations import pretend_evaluation, validated_evaluation
from tests.support.rest import chat_rows, jsonl
from tests.support.server import Machine, Member, add_region, streamed
from tuneyard.data.generation import with_system
from tuneyard.jobs.attempts import lifecycle
from tuneyard.jobs.cleanup import retention
from tuneyard.jobs.generations.validation import validate_generation
from tuneyard.jobs.models import Attempt, Checkpoint, Generation, Job, ModelVersion, Prediction, Quota

MARKUP = "=1+1<img src=x>"


@pytest.fixture
def dataset(ada, machine):
    return ada.upload(chat_rows(4))


@pytest.fixture
def trained(ada, machine, dataset):
    return machine.complete(ada.validated_job(name="Tuned", datasets=[dataset]), 5)


def shown(member, work_id):
    return member.call("GET", f"evaluations/{work_id}")


def test_what_cannot_work_is_refused_by_its_field(ada, machine, dataset, trained, tiny_model):
    add_region("far")
    Machine(tiny_model.parent, "distant", "far")
    far = ada.upload(storage=ada.call("POST", "storages", {"name": "far", "region": "far"})["id"])
    unfinished, bo = ada.validated_job(datasets=[dataset]), Member("bo")
    for member, spec, field, words in [
        (ada, {"models": []}, "models", "at least 1"),
        (ada, {"models": ["tiny", "tinny"]}, "models.1", "Did you mean 'tiny'?"),
        (ada, {"models": [trained, "tiny", trained]}, "models.2", "Tuned twice"),
        (ada, {"models": [unfinished]}, "models.0", "wait for it to finish"),
        (ada, {"models": [trained], "dataset": far}, "models.0", "Copy the dataset"),
        (ada, {"metrics": [{"type": "formula", "formula": "a + 1"}]}, "metrics.0.formula", "'a'"),
        (ada, {"metrics": [{"type": "math", "weight": 0}]}, "metrics", "Give one a weight"),
        (ada, {"metrics": [{"type": "math", "name": "loss"}]}, "metrics", "Choose another name"),
        (ada, {"metrics": [{"type": "math", "name": "loss_per_character"}]}, "metrics", "Choose another name"),
        (ada, {"resources": {"gpu_type": "H1000"}}, "resources.gpu_type", "Did you mean 'H100'?"),
        (bo, {}, "dataset", "Your team has no dataset"),
        (bo, {"models": [trained], "dataset": "gsm8k"}, "models.0", "Your team has no job"),
    ]:
        refusal = member.refusal("POST", "evaluations", {"models": ["tiny"], "dataset": dataset} | spec)
        assert words in refusal["fields"][field]

    spec = {"models": ["tiny"], "dataset": dataset}
    Quota.objects.create(team=ada.team, gpu_hours=0)
    assert ada.refusal("POST", "evaluations", spec)["code"] == "quota_exceeded"
    ModelVersion.objects.update(parameters=70 * 10**9)
    assert "one H100 device has 80" in ada.refusal("POST", "evaluations", spec)["fields"]["models.0"]
    assert not Generation.objects.exists()


def test_bad_rows_fail_it_before_the_queue_once_the_dataset_is_read(ada, machine):
    dataset = ada.post_file(jsonl(chat_rows(2)) + b"{\n")
    work_id = validated_evaluation(ada, dataset=dataset)
    assert shown(ada, work_id)["waiting_reason"] == "Waiting for rows.jsonl to be read."

    ada.read(dataset)
    validate_generation(work_id)

    assert "1 of 3 rows are unusable" in shown(ada, work_id)["error"]["message"]
    assert not Attempt.objects.exists()


def test_a_metric_that_reads_another_column_or_needs_no_answer_has_the_rows_read_for_it(ada, machine):
    with_column = ada.upload([{"prompt": "Hi", "completion": "Hello", "topic": "greeting"}])
    for dataset, metric in [
        (with_column, {"type": "contains", "reference": "{{ row.topic }}"}),
        (ada.upload([{"prompt": "Hi"}]), {"type": "length", "max_tokens": 9}),
    ]:
        found = shown(ada, validated_evaluation(ada, dataset=dataset, metrics=[metric]))
        assert (found["status"], found["error"]) == ("queued", None)


def test_a_lost_attempt_is_charged_and_the_next_gets_its_chunks_then_each_base_model_has_its_turn(
    ada, machine, dataset, trained
):
    whole = machine.complete(ada.validated_job(name="Whole", datasets=[dataset], tuning={"type": "full"}))
    work_id = validated_evaluation(ada, models=["tiny", whole, trained], dataset=dataset)
    hours = ada.call("GET", "usage")["gpu_hours"]["used"]

    lost = machine.take(work_id)
    assert [(one["place"], one["adapter"]) for one in lost.assignment["task"]["answerers"]] == [
        (0, None),
        (2, "adapters/2"),
    ]
    assert ada.call("GET", "usage")["gpus"]["used"] == 1
    lost.commit("checkpoint", 2)
    lost.commit("checkpoint", 4)
    Attempt.objects.filter(generation=work_id).update(started_at=timezone.now() - timedelta(minutes=1))
    lifecycle.expire_leases(timezone.now() + timedelta(days=1))
    retention.tidy(work_id)
    assert ada.call("GET", "usage")["gpu_hours"]["used"] > hours + 0.01

    resumed = machine.take(work_id)
    assert sorted(text for name, text in resumed.weights().items() if "saved/" in name) == ["step 02", "step 04"]
    resumed.commit("result", 8)
    resumed.finish("succeeded")
    assert shown(ada, work_id)["status"] == "queued"
    retention.tidy(work_id)

    last = machine.take(work_id)
    assert (last.assignment["task"]["base_weights"], last.assignment["task"]["answerers"][0]["name"]) == (
        "base",
        "Whole",
    )
    assert [text for name, text in last.weights().items() if "saved/" in name] == ["step 08"]
    last.commit("result", 12)
    last.finish("succeeded")
    assert shown(ada, work_id)["error"]["code"] == "scores_lost"


def test_what_it_uses_is_kept_until_it_ends(ada, machine, dataset):
    training = machine.take(job := ada.validated_job(datasets=[dataset], training={"keep_checkpoints": 1}))
    training.commit("checkpoint", 1)
    work_id = validated_evaluation(ada, models=[ada.checkpoints(job)[1]], dataset=dataset)
    training.commit("checkpoint", 2)
    training.commit("result", 2)
    training.finish("succeeded")

    checkpoints = ada.checkpoints(job)
    assert list(checkpoints) == [1, 2]
    for path in (f"jobs/{job}", f"jobs/{job}/checkpoints/{checkpoints[1]}", f"datasets/{dataset}"):
        assert work_id in ada.refusal("DELETE", path, status=409)["message"]
    assert "The evaluation has not ended" in ada.refusal("DELETE", f"evaluations/{work_id}", status=409)["message"]

    assert ada.call("POST", f"evaluations/{work_id}/cancel")["status"] == "cancelled"
    retention.tidy(work_id)
    assert (list(ada.checkpoints(job)), Checkpoint.objects.filter(generation=work_id).count()) == ([2], 0)
    for path in (f"jobs/{job}", f"datasets/{dataset}"):
        ada.call("DELETE", path)
    assert shown(ada, work_id)["models"][0]["job"] is None
    assert "rows.jsonl (deleted)" in ada.browser().get(f"/evaluations/{work_id}").text


def test_the_findings_in_the_api_a_table_and_the_pages(ada, machine, dataset, trained):
    work_id = pretend_evaluation(ada, machine, MARKUP, models=["tiny", trained], dataset=dataset)

    found, path = shown(ada, work_id), f"evaluations/{work_id}/rows"
    assert [(one["model"], one["scores"]) for one in found["results"]] == [
        ("tiny", {"accuracy": 0}),
        (trained, {"accuracy": 2 / 3}),
    ]
    assert found["summary"] == "Tuned got 2 of 3 rows right, against 0 for tiny."
    assert found["certainty"] == "With 95% confidence, it is ahead of tiny by between 50 and 75 points."
    assert ada.call("GET", f"evaluations?job={trained}")["results"] == [found]
    for query, numbers in {"all": [1, 2, 3], "different": [1, 2], "wrong": [1, 2, 3], "wrong&model=1": [3]}.items():
        assert [row["number"] for row in ada.call("GET", f"{path}?show={query}")["results"]] == numbers
    assert "from 0 to 1" in ada.refusal("GET", f"{path}?model=2")["message"]
    assert list(
        csv.reader(io.StringIO(streamed(ada.send("GET", f"{path}/csv?show=wrong&model=1")).decode("utf-8-sig")))
    ) == [
        ["line", "prompt", "reference", "tiny: reply", "tiny: score", "Tuned: reply", "Tuned: score"],
        ["13", f"'{MARKUP}", "1", f"'{MARKUP}", "0.0", f"'{MARKUP}", "0.0"],
    ]
    browser = ada.browser()
    listing, page, rows = (browser.get(f"/{one}").text for one in ("evaluations", path[:-5], f"{path}?show=wrong_1"))
    assert "<img src=x>" not in listing + page + rows
    assert found["summary"] in listing
    assert "tiny 0.0% 0 Worse by between 50 and 75 points" in " ".join(strip_tags(page.replace("><", "> <")).split())
    assert ("line 13" in rows, "line 11" in rows) == (True, False)

    ada.call("DELETE", f"evaluations/{work_id}")
    assert not Prediction.objects.exists()


def test_the_form_starts_from_a_job_and_submits_its_models(ada, dataset, trained):
    browser = ada.browser()
    assert f'<option value="{trained}" selected>' in browser.get(f"/evaluations/new?job={trained}").text
    form = {"models.0.model": "other", "models.0.system_prompt": "Sort.", "models.1.model": trained, "dataset": dataset}
    assert 'data-field="models.0.other"' in browser.post("/evaluations/new", form).text

    answer = browser.post("/evaluations/new", form | {"models.0.other": "tiny", "metrics.0.type": "contains"})

    found = shown(ada, answer["HX-Redirect"].rpartition("/")[2])
    assert [model["name"] for model in found["models"]] == ["tiny with a prompt", "Tuned"]
    assert found["spec"]["metrics"][0]["type"] == "contains"
    assert "Sort.</textarea>" in browser.get(f"/evaluations/new?clone={found['id']}").text


@pytest.mark.parametrize(
    "columns", [{"chosen": "Yes", "rejected": "No"}, {"completion": "Yes", "label": True}], ids=["dpo", "kto"]
)
def test_the_loss_does_not_rank_a_model_that_was_tuned_on_preferences(ada, machine, dataset, columns):
    rows = [{"prompt": f"Ticket {number}", **columns} for number in range(8)]
    method = "dpo" if "chosen" in columns else "kto"
    rows[0] |= {"label": False} if method == "kto" else {}
    tuned = machine.complete(ada.validated_job(name="Tuned", method=method, datasets=[ada.upload(rows)]))
    run = machine.take(work_id := validated_evaluation(ada, models=[tuned, "tiny"], dataset=dataset, metrics=[]))
    difference = {"first": 0, "second": 1, "change": -1, "interval": [-1.5, -0.5], "verdict": "better"}
    findings = {"kind": None, "metric": "loss", "rows": 4, "models": [{"scores": {"loss": loss}} for loss in (2, 1)]}
    run.report({"type": "compared", "findings": findings | {"differences": [difference]}})
    run.commit("result", 0)
    run.finish("succeeded")
    ada.call("DELETE", f"jobs/{tuned}")

    found, page = shown(ada, work_id), ada.browser().get(f"/evaluations/{work_id}").text

    assert (found["differences"], found["certainty"]) == ([], None)
    assert found["summary"] == "On 4 rows, Tuned had a mean loss of 2, against 1 for tiny."
    assert "are not ranked" in found["notes"][-1]
    assert ("Worse" in page, "Against the best" in page) == (False, False)


def test_the_base_model_is_asked_as_in_the_jobs_verdict(ada, dataset, trained):
    job, options = Job.objects.get(pk=trained), {"enable_thinking": False}
    job.stored_spec["training"]["template_options"] = options
    task = {"kind": "labels", "metric": "accuracy", "rows": 20, "base": 0, "tuned": 1, "baseline_prompt": "Sort it."}
    job.evaluation = {"metric": "loss", "rows": 20, "base": 2, "tuned": 1, "task": task}
    job.save()

    page = html.unescape(ada.browser().get(f"/evaluations/new?job={trained}").text)
    work_id = ada.call("POST", "evaluations", {"models": ["tiny", trained], "dataset": dataset})["id"]

    prompt = re.search(r'name="models.0.system_prompt"[^>]*>\n(.*?)</textarea>', page, re.DOTALL)[1]
    system, user = {"role": "system", "content": "You work for Acme."}, {"role": "user", "content": "Hi"}
    assert with_system([system, user], prompt) == [system | {"content": "You work for Acme.\n\nSort it."}, user]
    assert with_system([user], prompt) == [system | {"content": "Sort it."}, user]
    assert re.search(r'name="template_options"[^<]*"enable_thinking": false', page)
    assert [item.template_options for item in Generation.objects.get(pk=work_id).answerers.all()] == [options] * 2
