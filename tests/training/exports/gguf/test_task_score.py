"""The job's task in llama.cpp, against the verdict that the trainer gave for the same weights."""

import shutil

import pytest

from tests.training.exports.folders import export_job, exported, result_of
from tests.training.jobs import Job, chat
from tuneyard.spec.events import Evaluated, Event
from tuneyard.spec.export import ExportTask
from tuneyard.training.exports.gguf import llama_cpp as programs
from tuneyard.training.exports.gguf import task_score

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("llama_cpp")]

ROWS = [chat(f"{number} {'ab'[number % 2] * 4}", ("no", "yes")[number % 2]) for number in range(40)]
# Five have the wrong label, so that a score of all or nothing would be a fault.
HELD_OUT = [
    chat(f"{number} {'ab'[number % 2] * 4}", ("no", "yes")[(number + (number < 55)) % 2]) for number in range(50, 70)
]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_model):
    training = {"max_steps": 40, "batch_size": 8, "learning_rate": 1e-2}
    job = Job.create(
        tmp_path_factory.mktemp("job"), tiny_model, ROWS, evaluation_rows=HELD_OUT, training=training, cpu=True
    )
    assert job.run().outcome == "succeeded"
    return job


def export_of(trained, root, tiny_model, **changes):
    job = export_job(root, tiny_model, trained.folder.result, format="gguf")
    # Its source would be in the way of its own result.
    (root / "result").rename(root / "source")
    task = ExportTask.model_validate_json(job.folder.task.read_bytes())
    task.inputs[0].folder, task.job = "source", trained.task.model_copy(update=changes)
    job.folder.task.write_text(task.model_dump_json())
    for name in [*task.job.train_files, trained.task.evaluation_file]:
        shutil.copy(trained.folder.root / name, root / name)
    return job


def test_the_score_before_is_the_verdicts_and_the_score_after_is_the_quantised_files(
    trained, tmp_path, tiny_model, monkeypatch
):
    def ruin(source, target, quantization, waiting):
        """Leaves the untuned model in its place."""
        shutil.copy(result_of(untuned) / "model-f16.gguf", target)

    untuned = export_job(tmp_path / "untuned", tiny_model, tiny_model, format="gguf", quantization="f16")
    monkeypatch.setattr(programs, "quantize", ruin)
    job = export_of(trained, tmp_path / "export", tiny_model)

    card = (result_of(job) / "README.md").read_text()

    bodies = (Event.model_validate_json(line).body for line in trained.folder.events.read_text().splitlines())
    verdict, score = next(body.task for body in bodies if isinstance(body, Evaluated)), exported(job).score
    assert (score.rows, score.before, score.after, score.changed) == (20, verdict.tuned, verdict.base, 20)
    assert "got 0 of 20 held-out rows right, against 15 before quantising" in card


def test_both_files_get_the_rows_that_there_was_time_for(trained, tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr(task_score, "MOST_SECONDS", 0)

    result_of(job := export_of(trained, tmp_path, tiny_model))

    found = exported(job)
    assert (found.score.rows, found.score.changed, found.score.after) == (8, 0, found.score.before)
    assert found.notes == ["There was time to score 8 of the 20 held-out rows, chosen at random."]


def test_rows_that_cannot_be_read_cost_the_score_and_not_the_export(trained, tmp_path, tiny_model):
    job = export_of(trained, tmp_path, tiny_model)
    (tmp_path / trained.task.evaluation_file).write_bytes(b"damaged")

    assert (result_of(job) / "model-q8_0.gguf").is_file()
    assert exported(job).notes[0].startswith("The file has no task score.")


def test_a_job_with_no_task_is_exported_with_the_reason_for_having_no_score(trained, tmp_path, tiny_model):
    result_of(job := export_of(trained, tmp_path, tiny_model, evaluation_file=None))

    assert exported(job).score is None
    assert "no held-out rows" in exported(job).notes[0]
