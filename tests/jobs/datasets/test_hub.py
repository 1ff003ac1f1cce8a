import pytest

from tests.support.rest import jsonl
from tuneyard.jobs.datasets import catalog
from tuneyard.jobs.models import Dataset
from tuneyard.jobs.validation import validate_job


@pytest.fixture
def mirror(settings, tmp_path):
    """A folder laid out like the hub's `openai/gsm8k`, with a config and two splits."""
    settings.DATASETS_FOLDER = tmp_path / "datasets"
    folder = settings.DATASETS_FOLDER / "openai/gsm8k"
    folder.mkdir(parents=True)
    splits = "".join(f"  - split: {split}\n    path: {split}.jsonl\n" for split in ("train", "test"))
    (folder / "README.md").write_text(f"---\nconfigs:\n- config_name: main\n  data_files:\n{splits}---\n")
    for split, count in [("train", 7), ("test", 2)]:
        rows = [{"question": f"{split} {number}?", "answer": f"So.\n#### {number}"} for number in range(count)]
        (folder / f"{split}.jsonl").write_bytes(jsonl(rows))


@pytest.mark.usefixtures("mirror", "machine")
def test_a_job_names_hub_datasets_and_each_is_fetched_once(ada):
    settings = {"method": "grpo", "evaluation": {"dataset": {"hub": "openai/gsm8k", "config": "main", "split": "test"}}}
    job = ada.call("POST", "jobs", ada.spec(datasets=["gsm8k"], **settings))
    for item in job["data"]:
        ada.read(item["dataset"])

    validate_job(job["id"])

    report = ada.job(job["id"])["preflight"]
    assert (report["train_rows"], report["evaluation_rows"]) == (7, 2)
    ada.call("POST", "jobs", ada.spec(datasets=[{"hub": "openai/gsm8k"}], **settings))
    assert Dataset.objects.count() == 2
    assert "licence MIT" in ada.browser().get(f"/datasets/{job['data'][0]['dataset']}").text


@pytest.mark.usefixtures("mirror")
def test_a_wrong_split_is_explained_and_a_path_is_no_dataset_id(ada):
    dataset = ada.read(ada.call("POST", "datasets", {"hub": "gsm8k", "split": "dev"})["id"])

    assert dataset["status"] == "invalid"
    assert all(word in dataset["problems"][0]["message"] for word in ("dev", "train", "test"))
    assert "OWNER/NAME" in ada.refusal("POST", "datasets", {"hub": "../secrets"})["message"]


def test_every_built_in_dataset_shows_its_licence(ada):
    listed = ada.call("GET", "datasets/built-in")["results"]

    assert [item["name"] for item in listed] == ["alpaca", "alpaca_zh_51k", "dolly", "gsm8k", "knights_and_knaves"]
    form = ada.browser().get("/jobs/new").text
    assert all(item.licence in form for item in catalog.BUILT_IN)
