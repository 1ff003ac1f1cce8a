"""Images in storage, and handing them out."""

import io

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.data.reading.helpers import zipped
from tests.support.pictures import picture
from tests.support.server import Member
from tuneyard.data.images import store
from tuneyard.data.images.store import hash_of
from tuneyard.jobs.models import Dataset, JobInput
from tuneyard.jobs.quotas.usage import stored

RED, BLUE = picture("red", (600, 300), "BMP"), picture("blue", kind="JPEG")
METADATA = "file_name,text\nblue/1.jpg,blue\nred/1.bmp,red\n"
LABELLED = {"red/1.bmp": RED, "blue/1.jpg": BLUE}


def test_each_image_is_served_as_it_came_and_only_to_its_team(ada, monkeypatch):
    monkeypatch.setattr(store, "_BATCH_BYTES", 1000)
    files = {f"{n % 2}/{n}.jpg": picture((n, 0, 0)) for n in range(60)} | LABELLED
    dataset, other = ada.upload(zipped(files)), ada.upload()
    path = f"datasets/{dataset}/images/{hash_of(RED)}"

    served = [ada.send("GET", f"datasets/{dataset}/images/{hash_of(data)}") for data in files.values()]

    assert [response.content for response in served] == list(files.values())
    assert (served[0]["Content-Type"], served[0]["X-Content-Type-Options"]) == ("image/png", "nosniff")
    small = Image.open(io.BytesIO(ada.browser().get(f"/api/v1/{path}?size=100").content))
    assert (small.format, small.size) == ("JPEG", (100, 50))
    Member("grace").refusal("GET", path, status=404)
    for wrong in (path.replace(dataset, other), path[:-1] + "x", path[:-64] + "f" * 64):
        ada.refusal("GET", wrong, status=404)
    assert ada.call("GET", f"datasets/{dataset}")["images"] == len(files)
    assert stored(ada.team.id).largest[dataset] > sum(map(len, files.values()))
    ada.call("DELETE", f"datasets/{dataset}")
    ada.refusal("GET", path, status=404)


def test_a_preview_shows_images_under_options_that_have_not_been_read(ada):
    dataset = ada.upload(zipped(LABELLED | {"a.csv": "photo,label\n1.bmp,red", "b.csv": "photo,label\n1.jpg,blue"}))

    page = ada.browser().post(f"/datasets/{dataset}/preview", {"files": "b.csv"}).text

    assert (page.count('<img src="data:image/jpeg;base64,'), hash_of(BLUE) in page) == (1, True)


@pytest.fixture
def folder(settings, tmp_path):
    settings.DATASETS_FOLDER = tmp_path / "datasets"
    (folder := settings.DATASETS_FOLDER / "acme/colours").mkdir(parents=True)
    return folder


def as_parquet(folder):
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["blue", "red"]))
    rows = {"image": [{"bytes": BLUE}, {"bytes": RED}], "label": [0, 1]}
    datasets.Dataset.from_dict(rows, features).to_parquet(folder / "train.parquet")


def as_folders(folder):
    for name, data in LABELLED.items():
        (folder / name).parent.mkdir()
        (folder / name).write_bytes(data)


def with_metadata(folder):
    as_folders(folder)
    (folder / "metadata.csv").write_text(METADATA)


def as_zip(folder):
    (folder / "train.zip").write_bytes(zipped(LABELLED | {"metadata.csv": METADATA}))


@pytest.mark.parametrize("write", [as_parquet, as_folders, with_metadata, as_zip])
def test_a_hub_dataset_brings_its_images(ada, folder, write):
    write(folder)

    dataset = ada.read(ada.call("POST", "datasets", {"hub": "acme/colours"})["id"])

    assert dataset["status"] == "ready", dataset["problems"]
    rows = [row["messages"] for row in ada.call("POST", f"datasets/{dataset['id']}/preview", {})["rows"]]
    pairs = [(asked["content"][0]["image"], reply["content"]) for asked, reply in rows]
    assert pairs == [(hash_of(BLUE), "blue"), (hash_of(RED), "red")]


def test_a_hub_dataset_cannot_name_a_file_of_the_server(ada, folder, tmp_path):

    (secret := tmp_path / "secret.jpg").write_bytes(BLUE)
    schema = datasets.Features(image=datasets.Image(), label=datasets.Value("string")).arrow_schema
    rows = pa.Table.from_pylist([{"image": {"path": str(secret)}, "label": "blue"}], schema)
    pq.write_table(rows, folder / "train.parquet")

    dataset = ada.read(ada.call("POST", "datasets", {"hub": "acme/colours"})["id"])

    assert (dataset["status"], dataset["rows"], dataset["images"]) == ("invalid", 1, 0)


def test_the_form_tries_a_reward_on_a_row_with_its_image(ada):
    dataset = ada.upload(zipped(LABELLED))
    posted = {"datasets": dataset, "grpo.rewards.0.type": "exact_match", "trial_reply": "blue"}

    row, scores = (ada.browser().post(f"/jobs/new/trial/{part}", posted).text for part in ("row", "scores"))

    assert f'<img src="/api/v1/datasets/{dataset}/images/{hash_of(BLUE)}?size=320"' in row
    assert ("exact_match" in scores, "could not" in scores) == (True, False)


def test_a_job_shows_and_serves_the_images_of_its_own_datasets(ada, machine):
    job, other = (
        ada.validated_job(
            datasets=[ada.upload([{"prompt": "1+1?", "answer": "2"}] * 8)],
            method="grpo",
            grpo={"rewards": [{"type": "exact_match"}]},
        ),
        ada.upload(zipped(LABELLED)),
    )
    group = {"prompt": "", "images": [hash_of(RED)], "replies": []}
    machine.take(job).report({"type": "rollouts", "step": 1, "groups": [group]})
    path = f"jobs/{job}/images/{hash_of(RED)}"
    ada.refusal("GET", path, status=404)

    JobInput.objects.update(reading=Dataset.objects.get(pk=other).reading)

    assert f'<img src="/api/v1/{path}?size=320"' in ada.browser().get(f"/jobs/{job}/rollouts").text
    assert ada.send("GET", path).content == RED
    Member("grace").refusal("GET", path, status=404)
