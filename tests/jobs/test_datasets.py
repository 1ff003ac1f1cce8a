import hashlib
import json

import pytest

from tests.support.rest import chat_rows, jsonl
from tuneyard.jobs.datasets import catalog
from tuneyard.jobs.models import Dataset
from tuneyard.jobs.validation import validate_job

TABLE = b"land,city\nPeru,Lima\nChad,N'Djamena\n"
MAPPING = {"templates": {"prompt": "Capital of {land}?"}, "columns": {"completion": "city"}}


def test_the_full_report_has_every_bad_line_and_the_good_rows_can_go_on(ada, home):
    dataset = ada.read(ada.post_file(jsonl(chat_rows(2)) + b"{broken}\n" * 300))
    assert (dataset["status"], dataset["rows"], dataset["valid"]) == ("invalid", 302, 2)
    assert len(dataset["problems"]) < 300
    [report] = home.glob("storage/**/problems.jsonl")
    assert [json.loads(line)["line"] for line in report.read_text().splitlines()] == list(range(3, 303))
    assert ada.send("GET", f"datasets/{dataset['id']}/problems").status_code == 302

    ada.call("PATCH", f"datasets/{dataset['id']}", {"skip_bad_rows": True})

    assert ada.read(dataset["id"]) == dataset | {"status": "ready", "skip_bad_rows": True}


@pytest.mark.parametrize("content", [b"", b"\x00\xff" * 50, json.dumps(chat_rows(3)).encode()[:-40]])
def test_a_file_with_no_rows_or_no_end_cannot_be_forced_through(ada, content):
    dataset = ada.read(ada.post_file(content, skip_bad_rows="true"))

    assert dataset["status"] == "invalid"
    assert dataset["problems"][0]["level"] == "error"


def test_a_mapping_is_previewed_without_effect_or_given_with_the_upload(ada):
    unmapped = ada.upload(TABLE)

    preview = ada.call("POST", f"datasets/{unmapped}/preview", MAPPING)

    assert [message["content"] for message in preview["rows"][1]["messages"]] == ["Capital of Chad?", "N'Djamena"]
    assert ada.read(unmapped)["status"] == "invalid"
    assert ada.read(ada.post_file(TABLE, options=json.dumps(MAPPING)))["status"] == "ready"


def test_the_token_view_finds_any_row_by_number_or_line(ada, machine):
    dataset = ada.upload(b"\n".join(jsonl([row]) for row in chat_rows(50)))

    by_number, by_line = (
        ada.call("GET", f"datasets/{dataset}/tokens?model=tiny&{query}") for query in ("row=38", "line=75")
    )

    assert by_number == by_line
    assert "Ticket 37" in "".join(span["text"] for span in by_line["sequences"][0])
    assert "".join(span["text"] for span in by_line["sequences"][0] if span["trained"]) == "billing<|im_end|>"
    assert "50 usable rows" in ada.refusal("GET", f"datasets/{dataset}/tokens?model=tiny&row=51")["message"]


def test_parts_arrive_in_any_order_and_any_number_of_times(ada, settings):
    settings.PART_BYTES, content = 1000, jsonl(chat_rows())
    upload = ada.call("POST", "uploads", {"name": "rows.jsonl", "size": len(content)})
    path = f"uploads/{upload['id']}"
    assert "exactly 1000 bytes" in ada.refusal("PUT", f"{path}/parts/1", content[:999])["message"]
    assert "parts 1 to 3" in ada.refusal("PUT", f"{path}/parts/4", b"x")["message"]

    for number in (3, 1, 1, 2):
        ada.call("PUT", f"{path}/parts/{number}", content[(number - 1) * 1000 : number * 1000])
    first, again = (ada.call("POST", f"{path}/complete")["id"] for _ in range(2))

    assert first == again
    assert ada.read(first)["sha256"] == hashlib.sha256(content).hexdigest()


def test_a_file_past_the_limit_is_refused_before_a_byte_is_sent(ada):
    assert ada.refusal("POST", "uploads", {"name": "huge", "size": 2**34})["code"] == "too_large"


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


def test_an_upload_that_the_store_has_lost_says_to_start_again(ada, home):
    upload = ada.call("POST", "uploads", {"name": "a", "size": 3})["id"]
    next(home.rglob(".upload-*")).rmdir()

    assert ada.refusal("PUT", f"uploads/{upload}/parts/1", b"{}\n", 409)["code"] == "upload_gone"
