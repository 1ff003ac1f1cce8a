import errno
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch

from tests.training.jobs import CHATS, Job, same_weights
from tuneyard.common.ram import Ram
from tuneyard.spec.events import CheckpointSaved, Ended, Evaluated, Phase, Plan, Step
from tuneyard.spec.workfolder import WorkFolder
from tuneyard.training.checkpoints import saving
from tuneyard.training.loop import after_step, sizing
from tuneyard.training.runtime import hardware
from tuneyard.training.runtime.eventlog import EventLog
from tuneyard.training.runtime.failures import loading_checkpoint

# For whoever downloads it or starts from it. Resuming needs none of them.
COMPANIONS = {"chat_template.jinja", "tokenizer.json", "tokenizer_config.json", "trained_prompts.hashes"}
CHECKPOINT_FILES = {
    "adapter_config.json",
    "adapter_model.safetensors",
    "run_state.json",
    "optimizer.pt",
    "scheduler.pt",
    "trainer_state.json",
}


def create(root, model, **training):
    training = {"max_steps": 5, "batch_size": 5, "learning_rate": 0.01, "warmup_steps": 1} | training
    evaluation = {"sample_tokens": 3}
    return Job.create(root, model, CHATS, evaluation_rows=CHATS[:2], cpu=True, training=training, evaluation=evaluation)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny_model):
    job = create(tmp_path_factory.mktemp("unbroken"), tiny_model, save_steps=2)
    assert job.run().outcome == "succeeded"
    return job


@pytest.fixture
def after_event(monkeypatch):
    """Acts as the supervisor would, at the moment that an event is written."""

    def install(wanted, action):
        emit = EventLog.emit

        def emit_and_act(self, body):
            emit(self, body)
            if wanted(body):
                action(body)

        monkeypatch.setattr(EventLog, "emit", emit_and_act)

    return install


def saved_steps(job):
    return [saved.step for saved in job.events(CheckpointSaved)]


def test_checkpoints_come_every_save_steps_and_at_the_end(unbroken):
    assert saved_steps(unbroken) == [2, 4, 5]
    assert sorted(unbroken.folder.checkpoints.iterdir()) == [unbroken.folder.checkpoint(step) for step in (2, 4, 5)]


def test_keeping_epochs_saves_and_logs_at_the_end_of_the_last_ones(tmp_path, tiny_model):
    job = create(tmp_path, tiny_model, batch_size=len(CHATS) - 1, keep_epochs=1, logging_steps=100)

    assert job.run().outcome == "succeeded"
    assert saved_steps(job) == [step.step for step in job.events(Step)] == [4, 5]
    assert [saved.keeps_epoch for saved in job.events(CheckpointSaved)] == [True, False]


def test_a_checkpoint_of_a_hub_model_names_no_folder_of_the_machine(tmp_path, tiny_model):
    job = Job.create(tmp_path, tiny_model, CHATS, revision="abc", training={"max_steps": 1})
    job.run()

    for path in job.folder.checkpoint(1).iterdir():
        assert str(tiny_model.parent).encode() not in path.read_bytes()
        assert str(tmp_path).encode() not in path.read_bytes()


@pytest.mark.parametrize(("seconds", "steps"), [(0, {1, 3}), (600, {3})])
def test_without_save_steps_checkpoints_go_by_time(tmp_path, tiny_model, monkeypatch, seconds, steps):
    monkeypatch.setattr(after_step, "CHECKPOINT_SECONDS", seconds)
    job = create(tmp_path, tiny_model, max_steps=3)
    job.run()

    # At step 2, the first one may still be on its way to the disk.
    assert set(saved_steps(job)) - ({2} if seconds == 0 else set()) == steps


def test_a_checkpoint_is_complete_when_announced_and_may_be_deleted_at_once(tmp_path, tiny_model, after_event):
    job, found = create(tmp_path, tiny_model, max_steps=2, save_steps=1), []

    def upload_and_delete(saved):
        found.append({path.name for path in job.folder.checkpoint(saved.step).iterdir()})
        shutil.rmtree(job.folder.checkpoint(saved.step))

    after_event(lambda body: isinstance(body, CheckpointSaved), upload_and_delete)

    assert job.run().outcome == "succeeded"
    assert found == [CHECKPOINT_FILES | COMPANIONS] * 2


def test_a_stopped_job_saves_its_step_and_resumes_bit_identically(
    tmp_path, tiny_model, unbroken, after_event, monkeypatch
):
    job = create(tmp_path, tiny_model)
    after_event(lambda body: isinstance(body, Step) and body.step == 2, lambda _: job.folder.stop_request.touch())

    assert job.run() == Ended(outcome="stopped", step=2)
    assert saved_steps(job) == [2]
    assert not job.folder.result.exists()

    # The checkpoint's budget wins over the one that this worker would choose.
    monkeypatch.setattr(sizing, "token_budget", lambda *_: 1)
    assert job.resume_from(2).run() == Ended(outcome="succeeded", step=5)
    assert job.events(Plan) == [Plan(first_step=3, total_steps=5)]
    assert job.metric("loss") == unbroken.metric("loss")[2:]
    assert same_weights(job.weights(), unbroken.weights())


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_change_it(
    tmp_path, tiny_model, after_event, monkeypatch, tuning
):
    def run(name):
        training = {"max_steps": 5, "batch_size": 2, "learning_rate": 0.01, "save_steps": 3}
        job = Job.create(tmp_path / name, tiny_model, CHATS, cpu=True, training=training, tuning={"type": tuning})
        assert job.run().outcome == "succeeded"
        order = [(type(body), body.step) for body in job.events(Step | CheckpointSaved)]
        return job, order.index((CheckpointSaved, 3))

    with monkeypatch.context() as patch:
        patch.setattr(saving, "usable_ram", lambda: Ram(0, 0))
        waited, steps_before = run("without room for a copy")
    assert steps_before == 3

    moved_on, save = threading.Event(), torch.save
    after_event(lambda body: isinstance(body, Step) and body.step == 5, lambda _: moved_on.set())
    monkeypatch.setattr(torch, "save", lambda *given: moved_on.wait(60) and save(*given))
    job, steps_before = run("with a slow disk")

    assert steps_before == 5
    for path in waited.folder.checkpoint(3).iterdir():
        if path.suffix == ".pt":
            saved, expected = (torch.load(each.folder.checkpoint(3) / path.name) for each in (job, waited))
            assert str(saved) == str(expected)
        elif path.name != "run_state.json":
            assert (job.folder.checkpoint(3) / path.name).read_bytes() == path.read_bytes()


def test_a_checkpoint_that_cannot_be_written_fails_the_attempt_and_leaves_nothing(tmp_path, tiny_model, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(saving.WeightShare, "write", no_room)
    job = create(tmp_path, tiny_model, save_steps=2)

    assert job.run().failure.code == "disk_full"
    assert saved_steps(job) == list(job.folder.checkpoints.iterdir()) == []


@pytest.mark.parametrize(("first", "second"), [("bf16", "fp32"), ("fp32", "bf16")])
def test_the_precision_follows_the_processor_and_a_resumed_job_keeps_its_own(
    tmp_path, tiny_model, monkeypatch, first, second
):
    job = create(tmp_path, tiny_model, max_steps=2, save_steps=1)
    monkeypatch.setattr(hardware, "cpu_is_fast_at_bf16", lambda: first == "bf16")
    job.run()
    assert f"CPU in {first}" in job.log()
    unbroken_weights = job.weights()

    monkeypatch.setattr(hardware, "cpu_is_fast_at_bf16", lambda: second == "bf16")
    job.resume_from(1).run()

    assert f"CPU in {first}" in job.log()
    assert same_weights(job.weights(), unbroken_weights)


def test_a_stop_before_the_first_step_trains_nothing(tmp_path, tiny_model):
    job = create(tmp_path, tiny_model)
    job.folder.stop_request.touch()

    assert job.run() == Ended(outcome="stopped", step=0)
    assert job.events(Step) == []


def test_a_stop_during_evaluation_loses_no_training(tmp_path, tiny_model, unbroken, after_event, monkeypatch):
    job = create(tmp_path, tiny_model)
    after_event(lambda body: body == Phase(phase="evaluating"), lambda _: job.folder.stop_request.touch())

    assert job.run() == Ended(outcome="stopped", step=5)
    assert job.events(Evaluated) == []

    monkeypatch.undo()
    shutil.rmtree(job.folder.result)
    assert job.resume_from(5).run() == Ended(outcome="succeeded", step=5)
    assert job.events(Step) == []
    assert job.events(Evaluated) == unbroken.events(Evaluated)
    assert same_weights(job.weights(), unbroken.weights())


@pytest.mark.parametrize("name", sorted(CHECKPOINT_FILES - {"adapter_config.json"}))
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 10)], ids=["missing", "cut short"])
def test_a_checkpoint_that_cannot_be_loaded_is_named_for_the_next_attempt(tmp_path, unbroken, name, damage):
    job = Job(WorkFolder(shutil.copytree(unbroken.folder.root, tmp_path / "copy")))
    damage(job.folder.checkpoint(2) / name)

    failure = job.resume_from(2).run().failure

    assert (failure.code, failure.retry, failure.unusable_step) == ("checkpoint_unusable", True, 2)


@pytest.mark.parametrize(
    "error",
    [MemoryError(), ImportError(), *(OSError(number, "No.") for number in (errno.ESTALE, errno.EIO, errno.EACCES))],
)
def test_a_fault_of_the_worker_while_loading_does_not_blame_the_checkpoint(error):
    with pytest.raises(type(error)), loading_checkpoint(2):
        raise error


def test_a_job_that_is_out_of_time_ends_with_a_checkpoint_a_result_and_a_verdict(tmp_path, tiny_model):
    settings = {"training": {"max_steps": 50}, "resources": {"max_hours": 2}, "evaluation": {"sample_tokens": 3}}
    job = Job.create(tmp_path, tiny_model, CHATS, evaluation_rows=CHATS[:2], **settings).change(seconds_left=0)

    assert job.run() == Ended(outcome="succeeded", step=1)
    assert "The job reached its limit of 2 hours at step 1." in job.log()
    assert (saved_steps(job), job.events(Evaluated)[0].step) == ([1], 1)
    assert same_weights(job.weights(), job.weights(1))
