import gzip
import json
from contextlib import contextmanager

import boto3
import pytest

from tests.support import services
from tests.support.certificates import private_certificate
from tests.support.http_server import serving
from tests.support.receivers import misbehaving
from tests.support.rest import chat_rows, jsonl
from tests.support.server import Member, streamed
from tuneyard.common.addresses import AddressPolicy
from tuneyard.common.guarded_http import guarded_client
from tuneyard.jobs.datasets import bucket_import, create, import_meter
from tuneyard.jobs.models import Bucket, Dataset, Quota
from tuneyard.jobs.submit.validation import validate_job

ROWS = chat_rows()
FILE = jsonl(ROWS)


def imported(member, url, **more):
    return member.read(member.call("POST", "datasets", {"url": url, **more})["id"])


def failure(dataset):
    assert dataset["status"] == "invalid"
    return dataset["problems"][0]["message"]


@pytest.fixture
def tls(tmp_path, monkeypatch, settings):
    authority, context = private_certificate(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", str(authority))
    settings.ADDRESS_POLICY = AddressPolicy(allowed=("127.0.0.1/32",))
    guarded_client.cache_clear()
    yield context
    guarded_client.cache_clear()


@contextmanager
def site(tls, *answers):
    """Gives its answers in turn, and then the last one again."""
    asked = []

    def respond(method, path, headers, body):
        asked.append((path, headers))
        return answers[min(len(asked), len(answers)) - 1]

    with serving(respond, tls) as port:
        yield f"https://127.0.0.1:{port}", asked


def test_a_signed_address_is_fetched_as_written_and_never_shown_or_kept(ada, tls):
    path = "/hush/a%2Bb/rows.jsonl?Signature=hush%2F%3D+x&a=%20"
    with site(tls, (200, {}, FILE)) as (url, asked):
        begun = ada.call("POST", "datasets", {"url": f" {url}{path}\n"})
        waiting = str(list(Dataset.objects.values()))
        dataset = ada.read(begun["id"])

    assert [path for path, _ in asked] == [path]
    assert (dataset["status"], dataset["name"], dataset["url"]) == ("ready", "rows.jsonl", f"{url}/…/rows.jsonl")
    assert streamed(ada.send("GET", f"datasets/{dataset['id']}/download")) == FILE
    assert "hush" not in waiting + json.dumps([begun, dataset]) + ada.browser().get(f"/datasets/{dataset['id']}").text
    assert Dataset.objects.get().encrypted_url == ""


def test_a_redirect_is_followed_without_the_password_or_a_cookie(ada, tls):
    with site(tls, (200, {"Content-Encoding": "gzip"}, gzip.compress(FILE))) as (second, asked_there):
        moved = 302, {"Location": f"{second}/file", "Set-Cookie": "session=ada"}, b""
        with site(tls, moved) as (first, asked_here):
            dataset = imported(ada, first.replace("//", "//me:hush@") + "/s/a%00.csv")

    assert (dataset["valid"], dataset["url"], dataset["name"]) == (len(ROWS), f"{first}/…", "127.0.0.1")
    assert asked_here[0][1]["Authorization"] == "Basic bWU6aHVzaA=="
    assert (asked_there[0][1]["Authorization"], asked_there[0][1]["Cookie"]) == (None, None)


def test_the_address_policy_holds_for_the_address_and_for_a_redirect(ada, tls, settings):
    with site(tls, (200, {}, FILE)) as (inside, asked), site(tls, (307, {"Location": inside}, b"")) as (allowed, _):
        settings.ADDRESS_POLICY = AddressPolicy(allowed=(allowed.removeprefix("https://"),))

        assert ada.refusal("POST", "datasets", {"url": inside})["code"] == "address_refused"
        for url in (allowed, inside.replace("127.0.0.1", "localhost")):
            assert "is a private address" in failure(imported(ada, url))

    assert asked == []


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((403, {}, b"hush"), "it may have expired"),
        ((404, {}, b""), "HTTP 404"),
        ((302, {"Location": "/again"}, b""), "more than 5 times"),
        ((302, {"Location": "ftp://127.0.0.1/hush"}, b""), "no https address"),
        ((302, {"Location": "https://127.0.0.1:99999/hush"}, b""), "no https address"),
        ((200, {}, b"<!doctype html><p>Sign in"), "web page"),
    ],
)
def test_an_address_that_gives_no_file_is_explained(ada, tls, answer, words):
    with site(tls, answer) as (url, _):
        message = failure(imported(ada, f"{url}/rows.jsonl?hush"))

    assert (words in message, "hush" in message, Dataset.objects.get().encrypted_url) == (True, False, "")


def test_a_job_waits_for_an_import_and_fails_with_its_cause(ada, machine, tls):
    with site(tls, (200, {}, FILE), (404, {}, b"")) as (url, _):
        datasets = [ada.call("POST", "datasets", {"url": url})["id"] for _ in range(2)]
        jobs = [ada.validated_job(datasets=[dataset], method="sft") for dataset in datasets]
        for dataset, job in zip(datasets, jobs, strict=True):
            ada.read(dataset)
            validate_job(job)

    assert (ada.job(jobs[0])["status"], "HTTP 404" in ada.job(jobs[1])["error"]["message"]) == ("queued", True)


def test_a_busy_source_or_half_a_file_is_tried_again(ada, tls):
    with site(tls, (503, {}, b""), (200, {}, FILE)) as (url, _):
        waiting = imported(ada, url)
        assert (waiting["status"], "HTTP 503" in waiting["waiting_reason"]) == ("validating", True)
        assert ada.read(waiting["id"])["status"] == "ready"
    cut = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\nbroken\r\n" % (len(FILE), FILE)
    with misbehaving(cut, tls=tls) as port:
        assert "broke off" in imported(ada, f"https://127.0.0.1:{port}")["waiting_reason"]


@pytest.mark.parametrize(
    ("head", "repeated", "pause", "quota", "words"),
    [
        (b"Content-Length: 99999999999\r\n", b"", 0, None, "the limit is"),
        (b"", b"x" * 2**16, 0, None, "the limit is"),
        (b"", b"x" * 2**16, 0, 0.001, "under a quota of"),
        (b"", b"x", 0.01, None, "came at under"),
    ],
    ids=["declared", "endless", "quota", "dripping"],
)
def test_a_source_is_held_to_the_limits(ada, tls, monkeypatch, head, repeated, pause, quota, words):
    monkeypatch.setattr(create, "MAX_FILE_BYTES", 2**22)
    monkeypatch.setattr(import_meter, "_CHECK_EVERY_BYTES", 2**18)
    monkeypatch.setattr(import_meter, "GRACE_SECONDS", 0.1 if pause else 60)
    Quota.objects.create(team=ada.team, storage_gib=quota)

    with misbehaving(b"HTTP/1.1 200 OK\r\n%s\r\n" % head, repeated, pause, tls) as port:
        dataset = imported(ada, f"https://127.0.0.1:{port}")

    assert (words in failure(dataset), dataset["size"]) == (True, None)


@pytest.mark.parametrize("url", ["http://files.invalid/a", "file:///rows.jsonl", "rows.jsonl", "https://", "s3://"])
def test_another_kind_of_address_is_refused(ada, url):
    assert "url" in ada.refusal("POST", "datasets", {"url": url})["fields"]


def test_a_repeated_request_imports_once(ada):
    """Nothing is fetched."""
    key, body = {"Idempotency-Key": "once"}, {"url": "https://files.invalid/a.csv"}

    assert len({ada.call("POST", "datasets", body, headers=key)["id"] for _ in range(2)}) == 1
    assert ada.send("POST", "datasets", {"url": "https://files.invalid/b.csv"}, headers=key).status_code == 409


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    service = services.compose_services(folder)["seaweedfs"]
    keys = {name: service["environment"][f"AWS_{name.upper()}"] for name in ("access_key_id", "secret_access_key")}
    with services.seaweedfs(service, folder) as running:
        endpoint = f"http://127.0.0.1:{running.port}"
        s3 = boto3.client("s3", endpoint_url=endpoint, **{f"aws_{name}": key for name, key in keys.items()})
        s3.create_bucket(Bucket="acme")
        files = {f"tickets/part-{number:05}.jsonl": jsonl([row]) for number, row in enumerate(ROWS)}
        files |= {"tickets/_SUCCESS": b"", "tickets-old/a.jsonl": b"{", "shared/é +1%.jsonl": FILE}
        for key, content in files.items():
            s3.put_object(Bucket="acme", Key=key, Body=content)
        yield {"bucket": "acme", "endpoint": endpoint, **keys}


@pytest.fixture
def own(ada, store, settings):
    settings.ADDRESS_POLICY = AddressPolicy(allowed=("127.0.0.1/32",))
    return ada.call("POST", "storages", {"name": "ours", "region": "local", "s3": store})["id"]


@pytest.mark.slow
def test_an_object_or_a_folder_is_imported_from_the_teams_bucket(ada, own, monkeypatch):
    one, folder = imported(ada, "s3://acme/shared/é +1%.jsonl"), imported(ada, "s3://acme/tickets")
    monkeypatch.setattr(bucket_import, "_SMALL_BYTES", 0)
    as_large_files = imported(ada, "s3://acme/tickets/", storage=ada.storage.id)

    assert (one["storage"], one["size"], one["name"], folder["name"]) == (own, len(FILE), "é +1%.jsonl", "tickets")
    assert [each["valid"] for each in (one, folder, as_large_files)] == [len(ROWS)] * 3
    assert len({dataset.reading.sha256 for dataset in Dataset.objects.all()}) == 1
    assert "no object, and no folder" in failure(imported(ada, "s3://acme/ticket"))
    monkeypatch.setattr(bucket_import, "MAX_OBJECTS", 2)
    assert "over 2 files" in failure(imported(ada, "s3://acme/tickets/"))
    Bucket.objects.filter(team=ada.team).update(access_key_id="withdrawn")
    assert "must be allowed to list and read" in failure(imported(ada, "s3://acme/tickets/"))


@pytest.mark.slow
def test_no_other_teams_files_are_reached_even_with_the_same_bucket_and_keys(ada, own, store):
    grace = Member("grace")
    assert "not one of your team's own" in grace.refusal("POST", "datasets", {"url": "s3://acme/tickets"})["message"]
    theirs = grace.call("POST", "storages", {"name": "ours", "region": "local", "s3": store | {"prefix": "shared"}})
    key = Dataset.objects.get(pk=grace.upload(jsonl(ROWS[:1]), storage=theirs["id"])).key("original")

    for path in (key, f"x/../{key}", key.rpartition("/datasets")[0], "shared/../shared"):
        assert "url" in ada.refusal("POST", "datasets", {"url": f"s3://acme/{path}"})["fields"]
    assert imported(ada, "s3://acme/shared/")["size"] == len(FILE)
    Bucket.objects.filter(team=ada.team).update(team=None)
    assert "not one of your team's own" in ada.refusal("POST", "datasets", {"url": "s3://acme/tickets"})["message"]
