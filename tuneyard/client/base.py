"""What all of the client's methods share: the connection, request bodies, waiting and downloading."""

import math
import os
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote

from pydantic import BaseModel, SecretStr
from pydantic_core import to_jsonable_python

from tuneyard.client import downloads, sign_in
from tuneyard.client.progress import progress_bar
from tuneyard.client.session import Session, logger
from tuneyard.client.warning_log import WarningLog
from tuneyard.common.errors import ConflictError, NotFoundError, TuneyardError, UnavailableError, UserError
from tuneyard.spec import api
from tuneyard.spec.replies import read_reply
from tuneyard.spec.sweep import Sweep

_Followed = TypeVar("_Followed", api.Job, api.Export, Sweep, api.Evaluation)

POLL_SECONDS = 0.5
_SHORTEST_POLL_SECONDS = 0.02
_LOG_SECONDS = 5
# Jobs keep running while the server is down, so waiting for one retries for a long time.
WAIT_RETRY_SECONDS = 3600


class UnsuccessfulError(TuneyardError):
    """A job, an export, a sweep or an evaluation failed, or was cancelled. `work` is how it ended."""

    def __init__(self, work: api.Job | api.Export | Sweep | api.Evaluation) -> None:
        message = f"{work.id} failed. {work.error.message}" if work.error else f"{work.id} was {work.status}."
        super().__init__(message, code=work.error.code if work.error else work.status)
        self.work = work

    def __reduce__(self) -> tuple[type[Self], tuple[api.Job | api.Export | Sweep | api.Evaluation]]:
        """A process pool sends an exception back by pickle, which would call this class with the message."""
        return type(self), (self.work,)


class BaseClient:
    def __init__(self, url: str | None = None, api_key: str | None = None, *, progress: bool = True) -> None:
        found = sign_in.find(url, api_key)
        self._server = Session(found.url, found.api_key)
        self._progress = progress
        self.warning_log = WarningLog(self._server)
        self.url = self._server.url

    def close(self) -> None:
        self._server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _create(self, path: str, body: Any, idempotency_key: str | None) -> Any:
        headers = {"Idempotency-Key": idempotency_key or uuid.uuid4().hex}
        return self._server.call("POST", path, json=body, headers=headers, timeout=600)

    def _delete(self, path: str) -> None:
        self._server.call("GET", path)
        # It existed just now, so a 404 means that an earlier try deleted it and the reply was lost.
        with suppress(NotFoundError):
            self._server.call("DELETE", path)

    def _wait(
        self,
        kind: type[_Followed],
        path: str,
        describe: Callable[[_Followed], tuple[float | None, str]],
        timeout_seconds: float | None,
        check: bool,
    ) -> _Followed:
        deadline = float("inf") if timeout_seconds is None else time.monotonic() + timeout_seconds
        log_status, log_time, began = None, 0.0, time.monotonic()
        with progress_bar(self._progress) as show:
            while True:
                retry_seconds = min(WAIT_RETRY_SECONDS, deadline - time.monotonic())
                work = read_reply(kind, self._server.call("GET", path, retry_seconds))
                if isinstance(work, api.Job) and (work.status != log_status or time.monotonic() > log_time):
                    # The next round fetches the log again, and retries for longer if the server is down.
                    with suppress(UnavailableError):
                        self.warning_log.log_job(work)
                    log_status, log_time = work.status, time.monotonic() + _LOG_SECONDS
                show(*describe(work))
                if work.ended_at:
                    break
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{work.id} is still {work.status}, and goes on without this program.")
                pause_in_wait(began)
        if check and work.status != "succeeded":
            raise UnsuccessfulError(work)
        return work

    def _result(self, path: str) -> list[api.Artifact]:
        if files := [read_reply(api.Artifact, item) for item in self._server.listing(f"{path}/artifacts")]:
            return files
        work = self._server.call("GET", path)
        raise ConflictError(f"{work['id']} has no result: its status is {work['status']}. Only a success leaves one.")

    def _download(self, files: Callable[[], list[api.Artifact]], folder: str | os.PathLike[str]) -> Path:
        with progress_bar(self._progress) as show:
            downloads.download(files, target := Path(folder).expanduser(), show, logger.warning)
        return target


def pause_in_wait(began: float) -> None:
    """A tenth of the wait so far, so that quick work is seen at once and long work is not asked after too often."""
    time.sleep(min(POLL_SECONDS, max(_SHORTEST_POLL_SECONDS, (time.monotonic() - began) / 10)))


def id_of(thing: Any) -> str:
    return thing if isinstance(thing, str) else thing.id


def path_of(kind: str, thing: Any) -> str:
    if not (id := id_of(thing).strip(". ")):
        raise UserError("The id is empty.")
    return f"{kind}/{quote(id, safe='')}"


def request_body(spec: BaseModel | Mapping[str, Any] | None, settings: dict[str, Any]) -> Any:
    return _merged(_sendable(spec or {}), _sendable(settings))


def _merged(under: Any, over: Any) -> Any:
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    return under | {key: _merged(under.get(key), value) for key, value in over.items()}


def _sendable(value: Any) -> Any:
    """Sends only what was set, so that the server's defaults apply. Unlike `model_dump`, it keeps trackers' keys."""
    match value:
        case api.Dataset() | api.Job() | api.Checkpoint() | api.Storage():
            return value.id
        case SecretStr():
            return value.get_secret_value()
        case BaseModel():
            # A section that was left at its default may have been changed in place since.
            fields = type(value).model_fields
            changed = (name for name, item in value if item != fields[name].get_default(call_default_factory=True))
            return {name: _sendable(getattr(value, name)) for name in sorted({*value.model_fields_set, *changed})}
        case _ if hasattr(value, "tolist"):  # NumPy's numbers and arrays, as a sweep over settings makes them
            return _sendable(value.tolist())
        case Mapping():
            return {key: _sendable(item) for key, item in value.items()}
        case list() | tuple():
            return [_sendable(item) for item in value]
        case float() if not math.isfinite(value):
            return str(value)  # JSON has no such number. As text, the server refuses it by its setting's name.
    return to_jsonable_python(value)
