import json

import pytest

from tests.support.http_server import serving
from tests.support.in_process import connect_in_process
from tests.support.teachers import KEY, teaching
from tuneyard.client import Client, ConflictError, TuneyardError, UserError
from tuneyard.client.connection import Connection
from tuneyard.client.downloads import download_from_server
from tuneyard.jobs.models import Dataset

PROMPTS = [{"prompt": word, "answer": word.upper()} for word in ("one", "two", "three")]


@pytest.fixture
def client(ada, monkeypatch):
    connect_in_process(monkeypatch, ada)
    return Client(progress=False)


@pytest.fixture
def teacher(settings):
    with teaching(settings) as teacher:
        yield teacher


def test_a_teachers_dataset_is_priced_made_once_and_downloaded(client, teacher, tmp_path):
    prompts = client.upload(PROMPTS)

    cost = client.estimate_dataset(prompts, **teacher.spec, max_tokens=1000, output_price=1000)
    assert (cost.replies, cost.most_price, teacher.received) == (3, 3, [])

    made, again = (client.generate_dataset(prompts, **teacher.spec, idempotency_key="once") for _ in range(2))
    assert (made.status, made.origin.rows, again.id, len(teacher.received)) == ("ready", 3, made.id, 3)

    lines = client.download_dataset(made, tmp_path / "new" / "rows.jsonl").read_text().splitlines()
    assert sorted(json.loads(line)["messages"][-1]["content"] for line in lines) == ["ONE", "THREE", "TWO"]
    with pytest.raises(UserError, match="is a folder"):
        client.download_dataset(made, tmp_path)


def test_one_that_failed_has_no_file_until_it_is_resumed_with_the_right_key(client, teacher, tmp_path):
    failed = client.generate_dataset(client.upload(PROMPTS), **teacher.spec | {"api_key": "stale"})
    assert failed.status == "invalid"
    with pytest.raises(ConflictError):
        client.download_dataset(failed, tmp_path / "out" / "rows.jsonl")
    assert not list((tmp_path / "out").iterdir())

    assert client.resume_dataset(failed, api_key=KEY).valid == 3


def test_waiting_can_be_given_up_and_the_teacher_stopped(client, teacher, monkeypatch):
    prompts = client.upload(PROMPTS)
    started = client.generate_dataset(prompts, **teacher.spec, wait=False)

    with monkeypatch.context() as patch:
        patch.setattr("tests.support.in_process.validate_dataset", lambda id: None)
        with pytest.raises(TimeoutError, match="goes on"):
            client.wait_for_dataset(started, timeout_seconds=0)

    assert "was stopped" in client.stop_dataset(started).problems[0].message
    assert teacher.received == []


def test_a_file_that_does_not_match_its_hash_replaces_nothing(client, tmp_path):
    dataset, target = client.upload(PROMPTS), tmp_path / "rows.jsonl"
    target.write_text("earlier")
    Dataset.objects.update(sha256="0" * 64)

    with pytest.raises(TuneyardError, match="does not match its SHA-256"):
        client.download_dataset(dataset, target)

    assert target.read_text() == "earlier"


def test_a_download_that_is_broken_off_starts_again(tmp_path):
    responses = iter([None, (200, {}, b"whole")])

    with serving(lambda *request: next(responses)) as port:
        server = Connection(f"http://127.0.0.1:{port}", "key", "")
        download_from_server(server, "file", tmp_path / "file", None, lambda share, text: None, print)

    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"whole"}
