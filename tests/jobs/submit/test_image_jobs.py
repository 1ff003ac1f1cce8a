"""What the server gives a worker for rows with images."""

import pytest

from tests.data.reading.helpers import zipped
from tests.support.evaluations import validated_evaluation
from tests.support.pictures import picture
from tests.support.server import Machine
from tests.training.vision.seeing import seeing_folder
from tuneyard.jobs.models import Job
from tuneyard.jobs.storage.stores import open_store
from tuneyard.spec.manifest import file_sha256

FILES = {f"{'ab'[number % 2]}/{number}.png": picture((number, 0, 0), (600, 20)) for number in range(12)}


@pytest.fixture
def machine(home, tmp_path):
    seeing_folder("gemma3", tmp_path / "models" / "tiny")
    return Machine(tmp_path / "models")


def test_a_job_gets_its_size_and_its_images_and_an_evaluation_follows_it(ada, machine, tmp_path):
    dataset = ada.upload(zipped(FILES))
    preview = ada.call("POST", "jobs/preflight", ada.spec(datasets=[dataset], method="sft"))
    job_id = ada.validated_job(datasets=[dataset], method="sft")

    run = machine.take(job_id)

    task, reading = run.assignment["task"], Job.objects.get(pk=job_id).inputs.get().reading
    assert preview["chosen"]["training.image_size"] == task["spec"]["training"]["image_size"] == 1024
    assert preview["image_tokens"] == ada.job(job_id)["preflight"]["image_tokens"] == 12 * 16
    [file] = [file for file in run.assignment["files"] if file["name"] in task["image_files"]]
    open_store(reading.dataset.storage.bucket).get_file(reading.key("images.arrow"), stored := tmp_path / "stored")
    assert (file["size"], file["sha256"]) == (stored.stat().st_size, file_sha256(stored))

    run.commit("result", 1)
    run.finish("succeeded")
    assert "trained on images" in str(ada.refusal("POST", "exports", {"sources": [{"id": job_id}], "format": "gguf"}))
    evaluation = validated_evaluation(ada, models=["tiny", job_id], dataset=dataset, include_trained=True)
    task = machine.take(evaluation).assignment["task"]
    assert (task["image_files"], [one["image_size"] for one in task["answerers"]]) == (
        ["inputs/images.arrow"],
        [1024] * 2,
    )


def test_a_job_on_text_has_no_size_for_images(ada, machine):
    job_id = ada.validated_job(training={"image_size": 512})

    task = machine.take(job_id).assignment["task"]

    assert (task["spec"]["training"]["image_size"], task["image_files"]) == (None, [])
