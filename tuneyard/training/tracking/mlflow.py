"""MLflow, through its REST API. Its own client could not be held to the address policy."""

import base64
import json
import os
import re
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import httpx

from tuneyard.common.errors import TuneyardError, UnavailableError, UserError
from tuneyard.common.guarded_http import guarded_client
from tuneyard.common.tls import certificate_problem
from tuneyard.spec.tracking import NO_MLFLOW_KEY, Mlflow
from tuneyard.spec.workfolder import TrainerTask
from tuneyard.training.tracking.clients import Client, Outcome, run_config

RETRY_SECONDS = 2.0
_SEND_EVERY_SECONDS = 1.0
_JOB_TAG = "tuneyard.job_id"
_STATUSES = {"succeeded": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
# A compressed answer could expand without end.
_AS_IT_IS = {"Accept-Encoding": "identity"}
_MAX_ANSWER_BYTES = 4 * 2**20
# MLflow's limits for one request, and for a value in its older versions.
_MOST_METRICS, _MOST_PARAMS, _LONGEST_PARAM = 1000, 100, 500


class MlflowClient(Client):
    name, title, key_variable = "mlflow", "MLflow", "MLFLOW_KEY"
    mode_variable = folder_variable = ""

    def __init__(self, task: TrainerTask, settings: Mlflow) -> None:
        self._task, self._settings = task, settings
        self._waiting: list[dict[str, Any]] = []
        self._sent_at = 0.0

    def open(self, folder: str) -> str:
        experiment, job_id = self._experiment(), self._task.job_id
        search = {"experiment_ids": [experiment], "filter": f"tags.`{_JOB_TAG}` = '{job_id}'", "max_results": 1}
        if found := self._call("runs/search", search).get("runs"):
            self._run_id = found[0]["info"]["run_id"]
            self._call("runs/update", {"run_id": self._run_id, "status": "RUNNING"})
        else:
            run: dict[str, Any] = {"experiment_id": experiment, "run_name": self._settings.name or self._task.spec.name}
            run |= {"start_time": _now(), "tags": [{"key": _JOB_TAG, "value": job_id}]}
            self._run_id = self._call("runs/create", run)["run"]["info"]["run_id"]
        params = [{"key": _key(name), "value": text[:_LONGEST_PARAM]} for name, text in _flat(run_config(self._task))]
        for start in range(0, len(params), _MOST_PARAMS):
            # A run's parameters cannot change, and a job that outlives an upgrade may spell some otherwise.
            batch = {"run_id": self._run_id, "params": params[start : start + _MOST_PARAMS]}
            self._call("runs/log-batch", batch, expected="INVALID_PARAMETER_VALUE" if found else "")
        return f"{self._settings.url}/#/experiments/{quote(experiment, '')}/runs/{quote(self._run_id, '')}"

    def _experiment(self) -> str:
        named = {"experiment_name": self._settings.experiment}
        if not (found := self._call("experiments/get-by-name", query=named, expected="RESOURCE_DOES_NOT_EXIST")):
            # A sweep's other trials may be creating it too.
            self._call("experiments/create", {"name": self._settings.experiment}, expected="RESOURCE_ALREADY_EXISTS")
            found = self._call("experiments/get-by-name", query=named)
        return found["experiment"]["experiment_id"]

    def log(self, step: int, metrics: dict[str, float]) -> None:
        point = {"step": step, "timestamp": _now()}
        self._waiting += [{"key": _key(name), "value": value, **point} for name, value in metrics.items()]
        # A request for each of many quick steps would fall behind.
        if len(self._waiting) >= _MOST_METRICS or time.monotonic() > self._sent_at + _SEND_EVERY_SECONDS:
            self._send_waiting()

    def conclude(self, step: int, verdict: str, figures: dict[str, float]) -> None:
        self.log(step, figures)
        self._insist("runs/set-tag", {"key": "verdict", "value": verdict})

    def finish(self, outcome: Outcome) -> None:
        self._send_waiting()
        self._insist("runs/update", {"status": _STATUSES[outcome], "end_time": _now()})

    def _send_waiting(self) -> None:
        while self._waiting:
            self._insist("runs/log-batch", {"metrics": self._waiting[:_MOST_METRICS]})
            del self._waiting[:_MOST_METRICS]
        self._sent_at = time.monotonic()

    def _insist(self, route: str, body: dict[str, Any]) -> None:
        """Waits out an outage, on the tracker's own thread. MLflow stores a repeated point once."""
        while True:
            try:
                self._call(route, {"run_id": self._run_id, **body})
                return
            except UnavailableError:
                time.sleep(RETRY_SECONDS)

    def _call(self, route: str, body: Any = None, *, query: Any = None, expected: str = "") -> dict[str, Any]:
        """Empty for the `expected` error."""
        url, client = f"{self._settings.url}/api/2.0/mlflow/{route}", guarded_client(self._task.policy)
        try:
            with client.stream(
                "GET" if query else "POST", url, json=body, params=query, headers=self._auth | _AS_IT_IS
            ) as reply:
                answer = _read(reply)
        except httpx.RequestError as error:
            raise UnavailableError(certificate_problem(error) or "Its server did not answer") from None
        if reply.is_success and answer is not None:
            return answer
        if expected and answer and answer.get("error_code") == expected:
            return {}
        kind: type[TuneyardError] = UnavailableError if reply.is_server_error or reply.status_code == 429 else UserError
        raise kind(f"Its server answered HTTP {reply.status_code}. {(answer or {}).get('message', '')}")

    @property
    def _auth(self) -> dict[str, str]:
        if (key := os.environ[self.key_variable].strip()) == NO_MLFLOW_KEY:
            return {}
        return {"Authorization": f"Basic {base64.b64encode(key.encode()).decode()}" if ":" in key else f"Bearer {key}"}


def _read(reply: httpx.Response) -> dict[str, Any] | None:
    content = bytearray()
    for chunk in reply.iter_raw():
        if len(content := content + chunk) > _MAX_ANSWER_BYTES:
            return None
    try:
        return answer if isinstance(answer := json.loads(content), dict) else None
    except ValueError:
        return None


def _now() -> int:
    return int(time.time() * 1000)


def _key(name: str) -> str:
    """MLflow refuses a whole request for one name that has other signs, or is no plain path."""
    parts = (re.sub(r"[^\w. -]|^\.+", "_", part) or "_" for part in name[:240].split("/"))
    return "/".join(parts)


def _flat(settings: dict[str, Any], path: str = "") -> Iterator[tuple[str, str]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{path}{name}.")
        elif value is not None:
            yield path + name, value if isinstance(value, str) else json.dumps(value)
