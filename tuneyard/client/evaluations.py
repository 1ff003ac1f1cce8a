"""The client's calls for evaluations."""

from collections.abc import Iterator, Mapping
from typing import Any

from tuneyard.client.base import BaseClient, id_of, path_of, request_body
from tuneyard.client.progress import evaluation_progress
from tuneyard.spec import api
from tuneyard.spec.evaluation import EvaluatedRow, EvaluationSpec, ShownRows
from tuneyard.spec.replies import read_reply


class EvaluationMethods(BaseClient):
    def submit_evaluation(
        self,
        spec: EvaluationSpec | Mapping[str, Any] | None = None,
        /,
        *,
        idempotency_key: str | None = None,
        **settings: Any,
    ) -> api.Evaluation:
        """As `submit`, with an EvaluationSpec's settings. `models` and `dataset` are required."""
        return read_reply(api.Evaluation, self._create("evaluations", request_body(spec, settings), idempotency_key))

    def wait_for_evaluation(
        self, evaluation: str | api.Evaluation, *, timeout_seconds: float | None = None, check: bool = True
    ) -> api.Evaluation:
        """As `wait`. Read its `notes` beside its `results`: they say which rows were left out."""
        path = path_of("evaluations", evaluation)
        return self._wait(api.Evaluation, path, evaluation_progress, timeout_seconds, check)

    def evaluation(self, evaluation: str | api.Evaluation) -> api.Evaluation:
        return read_reply(api.Evaluation, self._server.call("GET", path_of("evaluations", evaluation)))

    def evaluations(self, *, job: str | api.Job | None = None) -> Iterator[api.Evaluation]:
        """Newest first. With `job`, those of its result or its checkpoints."""
        found = self._server.listing("evaluations", job=job and id_of(job))
        return (read_reply(api.Evaluation, item) for item in found)

    def evaluation_rows(
        self, evaluation: str | api.Evaluation, show: ShownRows = "all", *, model: int | None = None
    ) -> list[EvaluatedRow]:
        """Each row with every model's reply: all, those with `different` scores, or those that one got `wrong`.

        `model` is a place in the evaluation's models, and says which one.
        """
        found = self._server.listing(f"{path_of('evaluations', evaluation)}/rows", show=show, model=model)
        return [read_reply(EvaluatedRow, item) for item in found]

    def cancel_evaluation(self, evaluation: str | api.Evaluation) -> api.Evaluation:
        return read_reply(api.Evaluation, self._server.call("POST", f"{path_of('evaluations', evaluation)}/cancel"))

    def delete_evaluation(self, evaluation: str | api.Evaluation) -> None:
        """One that has ended, with its rows."""
        self._delete(path_of("evaluations", evaluation))
