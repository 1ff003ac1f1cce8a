import json
import struct
import threading

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

from tests.training.jobs import CHATS, Job
from tuneyard.spec.events import TrackerStarted
from tuneyard.training import tracking

KEY = "0123456789abcdef" * 2 + "01234567"
BLOCK_BYTES, HEADER_BYTES = 32_768, 7


@pytest.fixture
def job(tmp_path, tiny_model, monkeypatch):
    (tmp_path / "wandb").mkdir()
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb"))
    yield Job.create(
        tmp_path / "job",
        tiny_model,
        CHATS,
        evaluation_rows=CHATS[:1],
        name="tutor",
        training={"max_steps": 3, "save_steps": 2},
        evaluation={"samples": 0},
        tracking={"wandb": {"project": "maths", "entity": "school"}},
    )
    wandb.teardown()


def records(path):
    """A run's file is a LevelDB log: blocks of fragments, each with a checksum, a size and a kind."""
    data, offset, record = path.read_bytes(), HEADER_BYTES, b""
    while offset + HEADER_BYTES <= len(data):
        if (left := -offset % BLOCK_BYTES) and left < HEADER_BYTES:
            offset += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, offset)
        offset += HEADER_BYTES + size
        record += data[offset - size : offset]
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""


def values(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_a_job_logs_to_one_run_across_a_resume(job, tmp_path):
    job.run()
    losses = job.metric("loss")
    job.resume_from(2).run()

    attempts = [list(records(path)) for path in sorted(tmp_path.glob("wandb/wandb/offline-run-*/*.wandb"))]
    runs = [record.run for attempt in attempts for record in attempt if record.HasField("run")]
    assert {(run.run_id, run.project, run.entity, run.display_name) for run in runs} == {
        ("job-1", "maths", "school", "tutor")
    }
    history = [values(record.history.item) for attempt in attempts for record in attempt if record.HasField("history")]
    assert [row["step"] for row in history] == [1, 2, 3, 3]
    assert [row["loss"] for row in history[:3]] == losses
    assert any("tuned_loss" in values(record.summary.update) for record in attempts[-1])
    assert job.events(TrackerStarted) == [TrackerStarted(tracker="wandb", url=None)]
    assert job.warnings() == []
    assert not any(KEY.encode() in path.read_bytes() for path in job.folder.root.rglob("*") if path.is_file())


def test_a_tracker_that_refuses_is_a_warning_without_the_key(job, monkeypatch):
    def refuse(**settings):
        raise wandb.errors.AuthenticationError(f"The key {KEY} is not valid")

    monkeypatch.setattr(wandb, "init", refuse)

    assert job.run().outcome == "succeeded"
    (warning,) = job.warnings()
    assert "is not valid" in warning
    assert KEY not in warning


def test_a_tracker_that_never_answers_does_not_hold_up_the_job(job, monkeypatch):
    test_over = threading.Event()
    monkeypatch.setattr(wandb, "init", lambda **settings: test_over.wait())
    monkeypatch.setattr(tracking, "FINISH_SECONDS", 0.1)

    ended = job.run()
    test_over.set()

    assert (ended.outcome, ended.step) == ("succeeded", 3)
    assert "did not answer" in job.warnings()[0]
