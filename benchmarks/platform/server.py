"""`tuneyard up` on a free loopback port, with a home of its own and one model."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx

MODEL_NAME = "benchmark"
# Asking more often would take the trainer's cores, and be charged to the platform.
JOB_POLL_SECONDS = 5


class Api:
    def __init__(self, http: httpx.Client) -> None:
        self._http, self.url, self.key = http, http.base_url, http.headers["Authorization"].removeprefix("Bearer ")

    def upload(self, rows: Path) -> str:
        dataset = self.call("POST", "datasets", files={"file": (rows.name, rows.read_bytes())})["id"]
        _wait(lambda: self.call("GET", f"datasets/{dataset}")["status"] != "validating", "the dataset", 300)
        return dataset

    def submit(self, dataset: str, settings: dict[str, Any]) -> str:
        return self.call("POST", "jobs", json={"model": MODEL_NAME, "datasets": [dataset]} | settings)["id"]

    def when_ended(self, path: str) -> dict[str, Any]:
        def ended() -> dict[str, Any] | None:
            work = self.call("GET", path)
            return work if work["ended_at"] else None

        return _wait(ended, path, 6 * 3600, JOB_POLL_SECONDS)

    def steps_when_done(self, job_id: str) -> list[dict[str, Any]]:
        if (job := self.when_ended(f"jobs/{job_id}"))["status"] != "succeeded":
            sys.exit(f"The job ended as {job['status']}: {job['error']}")
        return [event for event in self.listing(f"jobs/{job_id}/events") if event["type"] == "step"]

    def listing(self, path: str) -> list[Any]:
        page, found = {"next": path}, []
        while page["next"]:
            page = self.call("GET", page["next"])
            found += page["results"]
        return found

    def content(self, path: str) -> bytes:
        return self._http.get(path, follow_redirects=True).raise_for_status().content

    def download(self, path: str, folder: Path) -> Path:
        """The files of a job's result or of an export."""
        folder.mkdir()
        for file in self.call("GET", f"{path}/artifacts")["results"]:
            (folder / file["name"]).write_bytes(httpx.get(file["url"], trust_env=False, timeout=300).content)
        return folder

    def call(self, method: str, path: str, **options: Any) -> Any:
        response = self._http.request(method, path, **options)
        if not response.is_success:
            sys.exit(f"{method} {path} answered {response.status_code}: {response.text}")
        return response.json()


@contextmanager
def running_platform(folder: Path, model: Path, cpu: bool) -> Iterator[Api]:
    models, home, log = folder / "models", folder / "home", folder / "up.log"
    models.mkdir(parents=True)
    (models / MODEL_NAME).symlink_to(model)
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [sys.executable, "-m", "tuneyard", "up", "--home", home, "--port", str(port), "--models", models]
    with running_server([*command, "--devices", "cpu" if cpu else "auto"], f"{url}/healthz", log):
        headers = {"Authorization": "Bearer " + json.loads((home / "credentials.json").read_text())["api_key"]}
        with httpx.Client(base_url=f"{url}/api/v1", headers=headers, timeout=300, trust_env=False) as http:
            yield Api(http)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running_server(command: list[Any], health_url: str, log: Path) -> Iterator[None]:
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            env=isolated_environment(),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def healthy() -> bool:
        if process.poll() is not None:
            sys.exit(f"The server at {health_url} exited:\n{log.read_text()[-2000:]}")
        try:
            return httpx.get(health_url, trust_env=False).is_success
        except httpx.TransportError:
            return False

    try:
        _wait(healthy, health_url, 300)
        yield
    finally:
        process.terminate()
        process.wait()


def isolated_environment() -> dict[str, str]:
    """Nothing may point this server at the user's own database, queue or storage."""
    withheld = ("TUNEYARD_", "DJANGO_", "DATABASE_URL", "REDIS_URL", "AWS_", "WANDB_")
    return {name: value for name, value in os.environ.items() if not name.startswith(withheld)}


def _wait(condition: Callable[[], Any], what: str, seconds: float, pause: float = 0.5) -> Any:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            sys.exit(f"Gave up waiting for {what} after {seconds} seconds.")
        time.sleep(pause)
    return result
