import json
import math

import pytest

from tests.support.rest import chat_rows
from tuneyard.data.step_plan import Split
from tuneyard.data.tokens import TokenFile
from tuneyard.jobs.models import Job, ModelVersion, Quota, Sweep
from tuneyard.jobs.storage.stores import open_store

BAD_SEARCHES = [
    ("training.learning_rat", [1e-4], "Did you mean 'training.learning_rate'?"),
    ("training.learning_rate", [1e-4, 2], "2 cannot be tried. Input should be less than or equal to 1."),
    ("training.learning_rate", [None], "null is not a value"),
    ("training.learning_rate", {"min": 0, "max": 1, "log": True}, "Raise min"),
    ("training.learning_rate", {"min": 2e-4, "max": 1e-4}, "Swap them"),
    ("training.learning_rate", 1e-4, "Give a list"),
    ("training.batch_size", {"min": 1.5, "max": 4}, "Give a whole number"),
    ("training.scheduler", {"min": 1, "max": 2}, "has no range"),
    ("training.epochs", [1, 2], "no effect beside training.max_steps"),
    ("training.seed", [1, 2], "changes the held-out rows"),
    ("evaluation.fraction", [0.1], "changes the scoring"),
    ("resources.gpus", [1, 2], "not a setting that a sweep can choose"),
    ("dpo.beta", [0.1], "no effect on SFT"),
    ("tuning.target_modules", [["no_such_proj"]], "no_such_proj"),
]


def test_a_bad_search_is_refused_at_once_under_its_path(ada, machine):
    job = ada.spec(training={"max_steps": 5})

    for path, values, words in BAD_SEARCHES:
        error = ada.refusal("POST", "sweeps", {"job": job, "search": {path: values}})
        assert words in error["fields"][f"search.{path}"]
    full = {"job": job | {"tuning": {"type": "full"}}, "search": {"tuning.rank": [4]}}
    assert "Full tuning has no adapter" in ada.refusal("POST", "sweeps", full)["message"]
    assert list(ada.refusal("POST", "sweeps", {"job": job | {"trainig": {}}})["fields"]) == ["job.trainig"]
    assert "has none" in ada.refusal("POST", "sweeps", {"job": job | {"evaluation": {"fraction": 0}}})["message"]
    Quota.objects.create(team=ada.team, gpus=0)
    assert ada.refusal("POST", "sweeps", {"job": job})["code"] == "quota_exceeded"
    assert not Sweep.objects.exists()
    assert not Job.objects.exists()


@pytest.mark.slow
def test_too_few_rows_are_refused_from_a_job_and_fail_a_sweep_that_had_yet_to_count_them(ada, sweeping):
    job = ada.validated_job()

    assert "too small to spare any" in ada.browser().post(f"/jobs/{job}/sweep", follow=True).text
    assert "too small to spare any" in sweeping(ada.spec()).get()["error"]["message"]


def test_a_repeated_request_starts_one_sweep(ada, machine):
    body, key = {"job": ada.spec()}, {"Idempotency-Key": "once"}

    assert ada.call("POST", "sweeps", body, headers=key)["id"] == ada.call("POST", "sweeps", body, headers=key)["id"]
    assert Job.objects.count() == 1


def lines_of(job_id, folder):
    job, files = Job.objects.get(pk=job_id), []
    for item in job.inputs.all():
        open_store(job.storage.bucket).get_file(item.tokenization.key, file := folder / f"{item.pk}.arrow")
        files.append(TokenFile(file))
    split = Split.of(files[:1], files[1] if files[1:] else None, job.spec)
    return [{row.line for row in rows} for rows in (split.train, split.validation, split.test)]


def test_every_trial_is_chosen_on_the_same_rows_and_judged_on_those_of_the_job_itself(ada, sweeping, tmp_path):
    job = ada.validated_job(datasets=[ada.upload(chat_rows(300))], training={"epochs": 1})

    sweep = sweeping(job, search={"training.epochs": [0.2, 1, 6]})

    assert sorted(trial["training.epochs"] for trial in sweep.column("settings")) == [0.2, 1, 6]
    own, *others = (lines_of(trial, tmp_path) for trial in sweep.column("job"))
    assert others == [own, own]
    train, validation, test = own
    assert test == lines_of(job, tmp_path)[2]
    assert len(validation) == len(test) >= 10
    assert len(train | validation | test) == len(train) + len(validation) + len(test) == 300


@pytest.mark.slow
def test_an_evaluation_dataset_is_shared_between_the_choice_and_the_verdict(ada, sweeping, tmp_path):
    rows = chat_rows(54)
    job = ada.spec(datasets=[ada.upload(rows[:24])], evaluation={"dataset": ada.upload(rows[24:])})

    train, validation, test = lines_of(sweeping(job, trials=2).column("job")[1], tmp_path)

    assert (len(train), len(validation), len(test), validation & test) == (24, 15, 15, set())


def test_the_default_search_lies_around_what_the_job_ran_with_and_covers_it(ada, sweeping):
    settings = {"training": {"learning_rate": 1e-3}, "tuning": {"rank": 8, "alpha": 8}}
    sweep = sweeping(ada.spec(datasets=[ada.upload(chat_rows(100))], **settings))

    own, *others = sweep.column("settings")
    assert own == {"training.learning_rate": 1e-3, "tuning.rank": 8}
    assert {math.floor(math.log2(trial["training.learning_rate"] / 1e-3)) for trial in others} >= {-2, -1, 0, 1}
    assert {(job.spec.tuning.rank, job.spec.tuning.alpha) for job in Job.objects.all()} == {(4, 4), (8, 8), (16, 16)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "paths"),
    [
        ({"tuning": {"type": "full"}}, set()),
        ({"method": "grpo"}, {"grpo.temperature", "tuning.rank"}),
        ({"method": "dpo"}, {"dpo.beta", "tuning.rank"}),
    ],
)
def test_the_default_search_suits_the_method_and_the_tuning(ada, sweeping, given, paths):
    columns = {"grpo": {"answer": "7"}, "dpo": {"chosen": "yes", "rejected": "no"}}.get(given.get("method"))
    rows = [{"prompt": f"Ticket {number}", **(columns or {"completion": "yes"})} for number in range(60)]

    sweep = sweeping(ada.spec(datasets=[ada.upload(rows)], **given), trials=2)

    assert sweep.get()["search"].keys() == {"training.learning_rate", *paths}
    assert sweep.column("status") == ["queued", "queued"]


def test_a_sweep_from_a_job_reads_its_data_as_the_job_did(ada, sweeping):
    rows = [{"prompt": f"Ticket {number}", "completion": "yes", "other": "no"} for number in range(100)]
    dataset = ada.upload(rows, options='{"ignore": ["other"]}')
    job = ada.validated_job(datasets=[dataset])
    options = {"columns": {"completion": "other"}, "ignore": ["completion"]}
    ada.call("PATCH", f"datasets/{dataset}", {"options": options})
    assert ada.read(dataset)["status"] == "ready"

    trials = sweeping(job, trials=2).column("job")

    own, *others = (Job.objects.get(pk=id).inputs.get().reading.sha256 for id in (job, *trials))
    assert others == [own, own]


def test_a_sweep_from_a_job_has_the_jobs_revision_of_the_model_or_is_refused(ada, machine):
    job = ada.validated_job(datasets=[ada.upload(chat_rows(100))])
    pinned = Job.objects.get(pk=job).model
    newer = ModelVersion.objects.create(source="folder", name="tiny", revision="newer", parameters=pinned.parameters)
    machine.beat(models=[version.ref.model_dump() for version in (pinned, newer)])

    sweep = ada.call("POST", "sweeps", {"job": job, "search": {"tuning.target_modules": [["q_proj"]]}})

    assert Job.objects.get(trial__sweep=sweep["id"]).model == pinned
    machine.beat(models=[newer.ref.model_dump()])
    assert "put that version back" in ada.refusal("POST", "sweeps", {"job": job})["fields"]["job"]


@pytest.mark.parametrize(
    "search",
    [
        r'{"training.scheduler": ["\ud800"]}',
        r'{"tuning.target_modules": [["q\udfff"]]}',
        r'{"tuning.target_modules": [["q\u0000"]]}',
        r'{"training.\ud800": [1]}',
        r'{"training.\u0000": [1]}',
        r'{"tuning.rank": {"min": 1, "max": 2, "\ud800": 1}}',
        r'{"tuning.rank": [{"\ud800": 1}]}',
        r'{"tuning.rank": [NaN]}',
        *('{"tuning.rank": ' + "[" * depth + "]" * depth + "}" for depth in (300, 900, 100_000)),
    ],
    ids=lambda search: f"{search[:40]} {len(search)}",
)
def test_a_search_that_cannot_be_stored_is_refused(ada, machine, search):
    body = f'{{"job": {json.dumps(ada.spec())}, "search": {search}}}'

    assert ada.send("POST", "sweeps", body.encode()).status_code == 400
