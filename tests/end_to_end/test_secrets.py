"""Every kind of secret is planted, a real job uses them all, and everything that the platform shows is searched."""

import base64
import contextlib
import json
import os
import secrets
import sqlite3

import httpx
import psutil
import pytest

from tests.support import hub as hub_names
from tests.support import services
from tests.support.platforms import Embedded, signed_in
from tests.support.rest import chat_rows, jsonl
from tests.support.routes import all_routes

pytestmark = pytest.mark.slow

WANDB_KEY, SWANLAB_KEY = secrets.token_hex(20), secrets.token_hex(20)


@pytest.fixture
def bucket(tmp_path):
    service = services.compose_services(tmp_path)["seaweedfs"]
    keys = service["environment"]
    with services.seaweedfs(service, tmp_path) as store:
        yield {
            "bucket": "ours",
            "endpoint": f"http://127.0.0.1:{store.port}",
            "access_key_id": keys["AWS_ACCESS_KEY_ID"],
            "secret_access_key": keys["AWS_SECRET_ACCESS_KEY"],
        }


@pytest.fixture
def platform(tmp_path, tiny_model, hub, bucket):
    (folder := tmp_path / "platform").mkdir()
    trackers = ["WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "SWANLAB_LOG_DIR", "SWANLAB_ROOT"]
    settings = dict.fromkeys(trackers, folder) | {"SWANLAB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    settings |= {"TUNEYARD_LOG_LEVEL": "DEBUG", "TUNEYARD_LOG_FORMAT": "json", "TUNEYARD_METRICS_TOKEN": "scraper"}
    settings["TUNEYARD_ALLOWED_ADDRESSES"] = bucket["endpoint"].removeprefix("http://")
    platform = Embedded(folder, tiny_model.parent, HF_ENDPOINT=hub.url, HF_HUB_DISABLE_XET=1, **settings)
    try:
        yield platform.start()
    finally:
        platform.program.kill()


class Search:
    def __init__(self, planted):
        self._planted = planted
        self.places, self.leaks = set(), set()

    def look(self, place, content):
        self.places.add(str(place))
        self.leaks |= {(name, str(place)) for name, secret in self._planted.items() if secret.encode() in content}

    def look_at_response(self, response):
        self.look(
            f"{response.request.method} {response.url.path}", response.read() + repr(response.headers.raw).encode()
        )

    def look_at_machine(self, platform):
        for process in platform.program.descendants():
            with contextlib.suppress(psutil.Error):
                self.look(" ".join(process.cmdline()), "\0".join(process.cmdline()).encode())
        for folder, _, names in os.walk(platform.home.parent):
            for path in (platform.home.parent / folder / name for name in names):
                with contextlib.suppress(OSError):  # Work folders come and go.
                    self.look(path, path.read_bytes() if path.is_file() else b"")

    def look_at_broker(self, platform):
        with contextlib.closing(sqlite3.connect(platform.home / "broker.sqlite3")) as broker:
            for (payload,) in broker.execute("SELECT payload FROM kombu_message"):
                message = json.loads(payload)
                self.look(message["headers"]["task"], payload.encode() + base64.b64decode(message["body"]))


def test_no_secret_shows_anywhere(platform, bucket, tmp_path):
    rest, password = platform.rest, platform.credentials["password"]
    planted = {"wandb": WANDB_KEY, "swanlab": SWANLAB_KEY, "hub": hub_names.TOKEN, "s3": bucket["secret_access_key"]}
    search = Search(planted)
    rest.http.event_hooks["response"] = [search.look_at_response]
    with signed_in(platform.url, "admin", password) as browser:
        browser.event_hooks["response"] = [search.look_at_response]
        for kind in ("hub", "swanlab"):
            browser.post(f"/account/secrets/{kind}", data={"value": planted[kind]}, follow_redirects=True)
        storage = {"name": "own", "region": "local", "s3": bucket}
        storage_id = rest.call("POST", "storages", json=storage)["id"]
        file = {"file": ("rows.jsonl", jsonl(chat_rows()))}
        dataset = rest.settled(rest.call("POST", "datasets", files=file, data={"storage": storage_id}))
        tracking = {"wandb": {"api_key": WANDB_KEY}, "swanlab": {}}
        spec = {"model": hub_names.GATED, "datasets": [dataset["id"]], "tracking": tracking}
        for route, wrong in [
            ("storages", storage | {"s3": bucket | {"access_key_id": "unknown"}}),
            ("storages", storage | {"s3": bucket | {"secret_access_key": [planted["s3"]], "secret": planted["s3"]}}),
            ("jobs", spec | {"tracking": {"wandb": WANDB_KEY, "swanlab": {"key": SWANLAB_KEY}}}),
        ]:
            assert rest.http.post(route, json=wrong).status_code == 400
        browser.post("/jobs/new", data={"tracking.wandb.api_key": WANDB_KEY, "model": "missing"})

        job_id = rest.call("POST", "jobs", json=spec | {"training": {"max_steps": 6, "save_steps": 2}})["id"]
        rest.wait(job_id, lambda job: search.look_at_machine(platform) or job["status"] == "succeeded")

        ids = {"jobs": job_id, "datasets": dataset["id"], "storages": storage_id}
        for route in all_routes():
            if (path := route.path_with({"id": ids.get(route.noun)})) and "GET" in route.methods:
                browser.get(path, follow_redirects=True)
        browser.get("/metrics", headers={"Authorization": "Bearer scraper"}).raise_for_status()
    [checkpoint, *_] = rest.all(f"jobs/{job_id}/checkpoints")
    for file in [*checkpoint["files"], *rest.all(f"jobs/{job_id}/artifacts")]:
        search.look_at_response(httpx.get(file["url"], trust_env=False).raise_for_status())
    search.look_at_broker(platform)
    assert platform.program.stop() == 0
    search.look_at_machine(platform)

    assert search.leaks == set()
    searched = ["-m tuneyard.training", "workers.supervisor", "events.jsonl", ".wandb", ".swanlab", "optimizer"]
    searched += ["up.log", "tuneyard.sqlite3", "tuneyard.accept_attempt", f"GET /jobs/{job_id}", "/audit/csv"]
    assert [text for text in searched if not any(text in place for place in search.places)] == []
    logged = [json.loads(line) for line in platform.program.log.read_text().splitlines() if line.startswith("{")]
    assert {"tuneyard.platform.audit", "tuneyard.workers.worker"} <= {line["logger"] for line in logged}
