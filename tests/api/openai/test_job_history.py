"""Events, checkpoints and the result file."""

import openai
import pytest
from django.utils import timezone

from tests.support.fine_tuning import create_job, validated
from tests.support.rest import chat_rows
from tuneyard.jobs.cleanup import retention
from tuneyard.jobs.cleanup.periodic import clean_up

VERDICT = {"type": "evaluation", "metric": "loss", "verdict": "better", "step": 10, "rows": 12, "base": 2, "tuned": 0.3}


def score(step, value):
    return {"type": "score", "step": step, "metric": "loss", "value": value, "rows": 12}


@pytest.fixture
def job(sdk, machine):
    """Five epochs of two steps each."""
    job = validated(sdk, create_job(sdk, hyperparameters={"n_epochs": 5, "batch_size": 12}, suffix="tickets"))
    run = machine.take(job.id)
    run.train(1, 9)
    last = {"type": "step", "step": 10, "metrics": {"loss": 0.1, "epoch": 5}}
    run.report(score(0, 2), score(8, 0.5), last, VERDICT, {"type": "log", "level": "warning", "message": "Mind."})
    for step in (2, 3, 4, 6, 7, 8, 9, 10):
        run.commit("checkpoint", step)
    run.commit("result", 10)
    run.finish("succeeded")
    retention.tidy(job.id)
    return sdk.fine_tuning.jobs.retrieve(job.id)


def test_events_come_newest_first_through_their_pages(ada, sdk, job):
    events = list(sdk.fine_tuning.jobs.list_events(job.id, limit=7))

    assert len({event.id for event in events}) == len(ada.call("GET", f"jobs/{job.id}/events")["results"])
    assert (events[0].message, events[-1].message) == ("The job has successfully completed", "Validating the files")
    steps = {event.data["step"]: event for event in events if event.type == "metrics"}
    assert list(steps) == list(range(10, 0, -1))
    assert steps[8].message == "Step 8/10: training loss=0.12, validation loss=0.50"
    assert (steps[8].data["train_loss"], steps[8].data["valid_loss"]) == (0.125, 0.5)
    assert [event.message for event in events if event.level == "warn"] == ["Mind."]
    with pytest.raises(openai.BadRequestError, match="has no item"):
        sdk.fine_tuning.jobs.list_events(job.id, after="event_1")


def test_the_preflights_warnings_and_the_chosen_settings_are_among_the_events(sdk, machine):
    job = validated(sdk, create_job(sdk, chat_rows(10), extra_body={"training": {"warmup_steps": 500}}))

    said = "\n".join(f"{event.level}: {event.message}" for event in sdk.fine_tuning.jobs.list_events(job.id))

    assert "warn: The job ends at step 9, before its learning rate has warmed up." in said
    assert "info: Chosen for this data: training.epochs 3, training.batch_size 4." in said


def test_the_last_three_epochs_and_the_newest_steps_are_kept_as_checkpoints_that_are_models(sdk, job):
    checkpoints = list(sdk.fine_tuning.jobs.checkpoints.list(job.id, limit=3))

    assert [item.step_number for item in checkpoints] == [10, 9, 8, 6]
    assert checkpoints[0].fine_tuned_model_checkpoint == job.fine_tuned_model == f"ft:tiny:adas-team:tickets:{job.id}"
    metrics = [item.metrics.model_dump(exclude_none=True) for item in checkpoints]
    assert metrics[0] == {"step": 10, "train_loss": 0.1, "full_valid_loss": 0.3}
    assert metrics[2] == {"step": 8, "train_loss": 0.125, "valid_loss": 0.5}
    assert {item.fine_tuned_model_checkpoint for item in checkpoints} <= {model.id for model in sdk.models.list()}


def test_the_result_file_has_a_line_for_each_step(ada, sdk, job):
    [file] = sdk.files.list(purpose="fine-tune-results")
    content = sdk.files.content(file.id).content

    assert ([file.id], file.bytes, sdk.files.retrieve(file.id)) == (job.result_files, len(content), file)
    lines = content.decode().splitlines()
    assert lines[:2] == ["step,train_loss,train_accuracy,valid_loss,valid_mean_token_accuracy", "1,1.0,,,"]
    assert (len(lines), lines[8]) == (11, "8,0.125,,0.5,")
    assert job.trained_tokens == 5 * ada.job(job.id)["preflight"]["tokens"]
    with pytest.raises(openai.BadRequestError, match="history"):
        sdk.files.delete(file.id)


def test_deleting_a_model_frees_its_weights_and_keeps_its_job(ada, sdk, job, home):
    oldest = list(sdk.fine_tuning.jobs.checkpoints.list(job.id))[-1]

    assert sdk.models.delete(oldest.fine_tuned_model_checkpoint).deleted
    assert len(list(sdk.fine_tuning.jobs.checkpoints.list(job.id))) == 3
    assert sdk.models.delete(job.fine_tuned_model).deleted

    clean_up(timezone.now())
    assert not list(home.rglob("*.safetensors"))
    assert sdk.fine_tuning.jobs.retrieve(job.id) == job
    assert list(sdk.fine_tuning.jobs.checkpoints.list(job.id)) == []
    assert ada.browser().get(f"/jobs/{job.id}").status_code == 200
    with pytest.raises(openai.NotFoundError, match="have been deleted"):
        sdk.models.retrieve(job.fine_tuned_model)
    with pytest.raises(openai.BadRequestError, match="base model"):
        sdk.models.delete("tiny")
