"""The client's calls for the datasets that a team has, and for those that a teacher writes."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tuneyard.client import downloads
from tuneyard.client.base import WAIT_RETRY_SECONDS, BaseClient, path_of, pause_in_wait, request_body
from tuneyard.client.progress import ShowProgress, dataset_progress, progress_bar
from tuneyard.client.session import logger
from tuneyard.spec import api
from tuneyard.spec.distillation import Cost
from tuneyard.spec.replies import read_reply

Teacher = str | api.Job | api.Checkpoint


class DatasetMethods(BaseClient):
    def dataset(self, dataset: str | api.Dataset) -> api.Dataset:
        return read_reply(api.Dataset, self._server.call("GET", path_of("datasets", dataset)))

    def datasets(self) -> Iterator[api.Dataset]:
        """Newest first."""
        return (read_reply(api.Dataset, item) for item in self._server.listing("datasets"))

    def delete_dataset(self, dataset: str | api.Dataset) -> None:
        self._delete(path_of("datasets", dataset))

    def download_dataset(self, dataset: str | api.Dataset, file: str | os.PathLike[str]) -> Path:
        """As it was uploaded, or as its teacher wrote it. It replaces `file` only once it is whole."""
        found, target = self.dataset(dataset), Path(file).expanduser()
        with progress_bar(self._progress) as show:
            path = f"{path_of('datasets', found)}/download"
            downloads.download_from_server(self._server, path, target, found.sha256, show, logger.warning)
        return target

    def estimate_dataset(self, dataset: str | api.Dataset, model: Teacher, **settings: Any) -> Cost:
        """What `generate_dataset` would cost. The teacher is not asked."""
        body = _generate_body(dataset, model, settings)
        return read_reply(Cost, self._server.call("POST", "datasets/estimate", json=body, timeout=600))

    def generate_dataset(
        self,
        dataset: str | api.Dataset,
        model: Teacher,
        *,
        idempotency_key: str | None = None,
        wait: bool = True,
        **settings: Any,
    ) -> api.Dataset:
        """A new dataset of `model`'s replies to the prompts of `dataset`. `settings` are a distillation's.

        With `wait`, it returns once that has been checked, as `upload` does: see its `status` and `origin`.
        """
        return self._made(self._create("datasets", _generate_body(dataset, model, settings), idempotency_key), wait)

    def stop_dataset(self, dataset: str | api.Dataset, *, wait: bool = True) -> api.Dataset:
        """Asks its teacher no more, and makes it from the replies so far."""
        return self._made(self._server.call("POST", f"{path_of('datasets', dataset)}/stop"), wait)

    def resume_dataset(
        self,
        dataset: str | api.Dataset,
        *,
        api_key: str | None = None,
        min_score: float | None = None,
        wait: bool = True,
    ) -> api.Dataset:
        """Goes on with a teacher's dataset that has failed. No saved reply is asked for again."""
        body = request_body(None, {"api_key": api_key, "min_score": min_score})
        return self._made(self._server.call("POST", f"{path_of('datasets', dataset)}/resume", json=body), wait)

    def wait_for_dataset(self, dataset: str | api.Dataset, *, timeout_seconds: float | None = None) -> api.Dataset:
        """Until it is no longer `validating`. After `timeout_seconds` comes `TimeoutError`, and the work goes on."""
        with progress_bar(self._progress) as show:
            return self._checked(self.dataset(dataset), show, timeout_seconds)

    def _made(self, reply: Any, wait: bool = True) -> api.Dataset:
        dataset = read_reply(api.Dataset, reply)
        if not wait:
            return dataset
        with progress_bar(self._progress) as show:
            return self._checked(dataset, show)

    def _checked(self, dataset: api.Dataset, show: ShowProgress, timeout_seconds: float | None = None) -> api.Dataset:
        began = time.monotonic()
        deadline = float("inf") if timeout_seconds is None else began + timeout_seconds
        while dataset.status == "validating":
            show(*dataset_progress(dataset))
            if time.monotonic() > deadline:
                raise TimeoutError(f"{dataset.id} is still being made, and goes on without this program.")
            pause_in_wait(began)
            retry_seconds = min(WAIT_RETRY_SECONDS, deadline - time.monotonic())
            dataset = read_reply(api.Dataset, self._server.call("GET", path_of("datasets", dataset), retry_seconds))
        show(*dataset_progress(dataset))
        self.warning_log.log_dataset(dataset)
        return dataset


def _generate_body(dataset: str | api.Dataset, model: Teacher, settings: dict[str, Any]) -> Any:
    return {"generate": request_body({"dataset": dataset, "model": model}, settings)}
