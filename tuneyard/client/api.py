"""The native REST API, for a user's own programs."""

import uuid
from pathlib import Path
from typing import Any

from tuneyard.client.connection import Connection


class Client(Connection):
    def __init__(self, url: str, api_key: str) -> None:
        super().__init__(url, api_key, "/api/v1")

    def upload(self, path: Path) -> Any:
        with path.open("rb") as file:
            return self.request("POST", "datasets", files={"file": (path.name, file)}).json()

    def submit(self, spec: dict[str, Any]) -> Any:
        return self.request("POST", "jobs", json=spec, headers={"Idempotency-Key": uuid.uuid4().hex}).json()

    def job(self, job_id: str) -> Any:
        return self.request("GET", f"jobs/{job_id}").json()
