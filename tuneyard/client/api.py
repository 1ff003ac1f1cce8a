"""The Python client."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tuneyard.client import downloads, uploads
from tuneyard.client.base import POLL_SECONDS, WAIT_RETRY_SECONDS, id_of, path_of, request_body
from tuneyard.client.datasets import DatasetMethods
from tuneyard.client.endpoints import EndpointMethods
from tuneyard.client.evaluations import EvaluationMethods
from tuneyard.client.images import ImageFile, image_parts, with_parts
from tuneyard.client.notifications import NotificationMethods
from tuneyard.client.progress import export_progress, job_progress, progress_bar
from tuneyard.client.rows import Rows, as_file
from tuneyard.client.session import logger
from tuneyard.client.sweeps import SweepMethods
from tuneyard.common.errors import NotFoundError, TuneyardError, UnavailableError, UserError
from tuneyard.common.schema import parse
from tuneyard.spec import api
from tuneyard.spec.dataset import ReadOptions
from tuneyard.spec.environment import EpisodeResult
from tuneyard.spec.export import ExportSpec
from tuneyard.spec.job import JobSpec
from tuneyard.spec.preflight import Preflight
from tuneyard.spec.replies import read_reply
from tuneyard.spec.statuses import JobStatus
from tuneyard.spec.verdict import Prediction, Shown


class Client(DatasetMethods, SweepMethods, EndpointMethods, EvaluationMethods, NotificationMethods):
    """Each method that takes an id also takes the object that has it. Its errors are `TuneyardError`s.

    With no arguments, the server is that of TUNEYARD_URL and TUNEYARD_API_KEY, of `tuneyard login`, or of a
    `tuneyard up` on this machine. `progress=False` draws no progress bars. Warnings are logged to `tuneyard.client`.
    """

    def me(self) -> api.Identity:
        """Whose key this is, and whether it may change anything."""
        return read_reply(api.Identity, self._server.call("GET", "me"))

    def regions(self) -> list[api.Region]:
        return [read_reply(api.Region, item) for item in self._server.listing("regions")]

    def storages(self) -> list[api.Storage]:
        return [read_reply(api.Storage, item) for item in self._server.listing("storages")]

    def models(self) -> list[api.BaseModelChoice]:
        """The templates and the workers' model folders. A job may also name any Hugging Face model."""
        return [read_reply(api.BaseModelChoice, item) for item in self._server.listing("models")]

    def storage(self, storage: str | api.Storage | None = None, *, region: str | None = None) -> api.Storage:
        """The one with this id or name, or else the team's first, in `region` if one is given."""
        storages, storage = self.storages(), None if storage is None else id_of(storage)
        for item in storages:
            if storage in (None, item.id, item.name) and (region or item.region).lower() == item.region.lower():
                return item
        wanted = (f" '{storage}'" if storage else "") + (f" in {region}" if region else "")
        known = ", ".join(f"{item.id} ({item.name}, {item.region})" for item in storages)
        fix = f"It has: {known}." if known else "Create one in the job form."
        raise UserError(f"Your team has no storage{wanted}. {fix}")

    def upload(
        self,
        rows: Rows,
        *,
        name: str | None = None,
        storage: str | api.Storage | None = None,
        options: ReadOptions | Mapping[str, Any] | None = None,
        skip_bad_rows: bool = False,
    ) -> api.Dataset:
        """A path, dicts or a DataFrame. Returns once it has been checked: see its `status` and `problems`.

        A file that the team already has is not sent again, and keeps the name that it has there.
        """
        read, storage_id = _read_settings(options, skip_bad_rows), self.storage(storage).id
        with as_file(rows) as file, progress_bar(self._progress) as show:
            dataset = uploads.upload(self._server, file, name or file.name, storage_id, read, show)
            return self._checked(dataset, show)

    def fetch(
        self,
        hub: str,
        *,
        config: str | None = None,
        split: str | None = None,
        storage: str | api.Storage | None = None,
        options: ReadOptions | Mapping[str, Any] | None = None,
        skip_bad_rows: bool = False,
    ) -> api.Dataset:
        """As `upload`, but the server gets the rows from Hugging Face. `hub` is an id or a built-in name."""
        source = {"hub": hub, "config": config, "split": split, "storage": self.storage(storage).id}
        return self._made(self._server.call("POST", "datasets", json=source | _read_settings(options, skip_bad_rows)))

    def import_dataset(
        self,
        url: str,
        *,
        name: str | None = None,
        storage: str | api.Storage | None = None,
        options: ReadOptions | Mapping[str, Any] | None = None,
        skip_bad_rows: bool = False,
    ) -> api.Dataset:
        """As `upload`, but the server fetches s3://BUCKET/KEY from the team's own bucket, or an https address."""
        source = {"url": url, "name": name, "storage": storage and self.storage(storage).id}
        return self._made(self._create("datasets", source | _read_settings(options, skip_bad_rows), None))

    def refresh_dataset(self, dataset: str | api.Dataset) -> api.Dataset:
        """Fetches a hub dataset again, as a new dataset. Jobs that name it by its hub id then get that one."""
        return self._made(self._server.call("POST", f"{path_of('datasets', dataset)}/refresh"))

    def preflight(self, spec: JobSpec | Mapping[str, Any] | None = None, /, **settings: Any) -> Preflight:
        """What `submit` would train on and what would go wrong, from a sample of the rows."""
        body = request_body(spec, settings)
        return read_reply(Preflight, self._server.call("POST", "jobs/preflight", json=body, timeout=600))

    def try_episode(
        self, environment: Mapping[str, Any], row: Mapping[str, Any], calls: Sequence[Mapping[str, Any]] = ()
    ) -> EpisodeResult:
        """Plays one episode with your `calls`, each a `name` and `arguments`. If it breaks off, `error` says why."""
        body = request_body(None, {"environment": environment, "row": row, "calls": calls})
        return read_reply(EpisodeResult, self._server.call("POST", "environments/test", json=body, timeout=600))

    def submit(
        self, spec: JobSpec | Mapping[str, Any] | None = None, /, *, idempotency_key: str | None = None, **settings: Any
    ) -> api.Job:
        """A JobSpec, a dict or keywords. However often the request must be sent, it starts one job."""
        return read_reply(api.Job, self._create("jobs", request_body(spec, settings), idempotency_key))

    def job(self, job: str | api.Job) -> api.Job:
        return read_reply(api.Job, self._server.call("GET", path_of("jobs", job)))

    def jobs(self, *, status: JobStatus | None = None) -> Iterator[api.Job]:
        """Newest first."""
        return (read_reply(api.Job, item) for item in self._server.listing("jobs", status=status))

    def pause(self, job: str | api.Job) -> api.Job:
        """A running job saves a checkpoint first, so it may still be running when this returns."""
        return read_reply(api.Job, self._server.call("POST", f"{path_of('jobs', job)}/pause"))

    def resume(self, job: str | api.Job, *, machines: int | None = None) -> api.Job:
        """Queue a paused job again, or a failed one whose error is `resumable`. `machines` changes their number."""
        query = {} if machines is None else {"machines": machines}
        return read_reply(api.Job, self._server.call("POST", f"{path_of('jobs', job)}/resume", params=query))

    def job_defaults(self) -> dict[str, Any]:
        """What the team's jobs get where they say nothing."""
        return dict(self._server.call("GET", "job-defaults"))

    def set_job_defaults(self, *, max_hours: float | None) -> dict[str, Any]:
        """For the team's owners. None is no limit."""
        return dict(self._server.call("PUT", "job-defaults", json={"max_hours": max_hours}))

    def cancel(self, job: str | api.Job) -> api.Job:
        """Its checkpoints stay."""
        return read_reply(api.Job, self._server.call("POST", f"{path_of('jobs', job)}/cancel"))

    def delete_job(self, job: str | api.Job) -> None:
        """One that has ended, with its result, checkpoints and exports."""
        self._delete(path_of("jobs", job))

    def metrics(self, job: str | api.Job) -> list[dict[str, float]]:
        """One dict for each step, as `pandas.DataFrame` takes them."""
        return list(self._server.listing(f"{path_of('jobs', job)}/metrics"))

    def download_tensorboard(self, job: str | api.Job, folder: str | os.PathLike[str]) -> Path:
        """The metrics so far, as an event file in `folder`/JOB_ID, so that `folder` can hold several jobs' runs."""
        job_id = self.job(job).id
        target = Path(folder).expanduser() / Path(job_id).name / "events.out.tfevents.tuneyard"
        with progress_bar(self._progress) as show:
            path = f"{path_of('jobs', job_id)}/tensorboard"
            downloads.download_from_server(self._server, path, target, None, show, logger.warning)
        return target

    def predictions(self, job: str | api.Job, show: Shown = "all") -> list[Prediction]:
        """The held-out rows behind the verdict, with each model's reply: all, or those `fixed`, `broken` or `wrong`."""
        found = self._server.listing(f"{path_of('jobs', job)}/predictions", show=show)
        return [read_reply(Prediction, item) for item in found]

    def checkpoints(self, job: str | api.Job) -> list[api.Checkpoint]:
        """Oldest first."""
        return [
            read_reply(api.Checkpoint, item) for item in self._server.listing(f"{path_of('jobs', job)}/checkpoints")
        ]

    def events(self, job: str | api.Job, *, after: int = 0, follow: bool = True) -> Iterator[api.WorkEvent]:
        """Each event once and in order, across broken connections. With `follow`, until the job ends."""
        path = path_of("jobs", job)
        while True:
            for item in self._server.listing(f"{path}/events", after=after):
                after = item["number"]
                yield read_reply(api.WorkEvent, item)
            if not follow:
                return
            try:
                for item in self._server.stream("GET", f"{path}/stream", params={"after": after}):
                    if not item:
                        return
                    after = item["number"]
                    yield read_reply(api.WorkEvent, item)
            except UnavailableError as error:
                logger.info("%s", error.message)
            time.sleep(POLL_SECONDS)
            self._server.call("GET", path, WAIT_RETRY_SECONDS)

    def wait(self, job: str | api.Job, *, timeout_seconds: float | None = None, check: bool = True) -> api.Job:
        """Until the job has ended. With `check`, any end but success raises `UnsuccessfulError`.

        After `timeout_seconds` comes `TimeoutError`, and the job goes on.
        """
        return self._wait(api.Job, path_of("jobs", job), job_progress, timeout_seconds, check)

    def download(
        self, job: str | api.Job, folder: str | os.PathLike[str], *, checkpoint: str | api.Checkpoint | None = None
    ) -> Path:
        """The job's result, or one of its checkpoints."""

        def files() -> list[api.Artifact]:
            if checkpoint is None:
                return self._result(path_of("jobs", job))
            stored = {item.id: item.files for item in self.checkpoints(job)}
            if id_of(checkpoint) not in stored:
                raise NotFoundError(
                    f"The job has no checkpoint {id_of(checkpoint)}. It has: {', '.join(stored) or 'none'}."
                )
            return stored[id_of(checkpoint)]

        return self._download(files, folder)

    def submit_export(
        self,
        spec: ExportSpec | Mapping[str, Any] | None = None,
        /,
        *,
        idempotency_key: str | None = None,
        **settings: Any,
    ) -> api.Export:
        """As `submit`, with an ExportSpec's settings."""
        return read_reply(api.Export, self._create("exports", request_body(spec, settings), idempotency_key))

    def wait_for_export(
        self, export: str | api.Export, *, timeout_seconds: float | None = None, check: bool = True
    ) -> api.Export:
        """As `wait`."""
        return self._wait(api.Export, path_of("exports", export), export_progress, timeout_seconds, check)

    def download_export(self, export: str | api.Export, folder: str | os.PathLike[str]) -> Path:
        return self._download(lambda: self._result(path_of("exports", export)), folder)

    def chat(
        self,
        model: str | api.Job | api.Checkpoint,
        messages: str | Sequence[Mapping[str, Any]],
        *,
        images: ImageFile | Sequence[ImageFile] = (),
        **options: Any,
    ) -> Iterator[str]:
        """A reply, piece by piece. `model` is a base model, a job or a checkpoint, and `options` are OpenAI's.

        `images` are files' paths or their bytes, and go into the last message.
        """
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
        turns[-1:] = [with_parts(dict(turn), image_parts(images)) for turn in turns[-1:]]
        body = options | {"model": id_of(model), "messages": turns, "stream": True}
        for chunk in self._server.stream("POST", f"{self.url}/v1/chat/completions", json=body, timeout=900):
            if not chunk:
                return
            if error := chunk.get("error"):
                raise TuneyardError(error["message"], code=error.get("code"))
            yield from (text for choice in chunk["choices"] if (text := choice["delta"].get("content")))
        raise UnavailableError(f"The server at {self.url} broke off its reply. Ask again.")


def _read_settings(options: ReadOptions | Mapping[str, Any] | None, skip_bad_rows: bool) -> dict[str, Any]:
    checked = options if isinstance(options, ReadOptions) else parse(ReadOptions, dict(options or {}))
    return {"options": checked.model_dump(exclude_defaults=True), "skip_bad_rows": skip_bad_rows}
