"""The client's methods for sweeps."""

from collections.abc import Iterator, Mapping
from typing import Any

from tuneyard.client.base import BaseClient, path_of, request_body
from tuneyard.spec.replies import read_reply
from tuneyard.spec.sweep import Sweep, SweepSpec


class SweepMethods(BaseClient):
    def submit_sweep(
        self,
        spec: SweepSpec | Mapping[str, Any] | None = None,
        /,
        *,
        idempotency_key: str | None = None,
        **settings: Any,
    ) -> Sweep:
        """As `submit`, with a SweepSpec's settings. `job` is a job, its id, or a job's settings."""
        return read_reply(Sweep, self._create("sweeps", request_body(spec, settings), idempotency_key))

    def sweep(self, sweep: str | Sweep) -> Sweep:
        return read_reply(Sweep, self._server.call("GET", path_of("sweeps", sweep)))

    def sweeps(self) -> Iterator[Sweep]:
        """Newest first."""
        return (read_reply(Sweep, item) for item in self._server.listing("sweeps"))

    def wait_for_sweep(self, sweep: str | Sweep, *, timeout_seconds: float | None = None, check: bool = True) -> Sweep:
        """As `wait`."""
        return self._wait(Sweep, path_of("sweeps", sweep), _progress, timeout_seconds, check)

    def cancel_sweep(self, sweep: str | Sweep) -> Sweep:
        return read_reply(Sweep, self._server.call("POST", f"{path_of('sweeps', sweep)}/cancel"))

    def delete_sweep(self, sweep: str | Sweep) -> None:
        """One that has ended, with its trials. Its best job stays."""
        self._delete(path_of("sweeps", sweep))


def _progress(sweep: Sweep) -> tuple[float, str]:
    if sweep.ended_at:
        return 1, sweep.status.capitalize()
    entered = [trial for trial in sweep.trials if trial.status in ("queued", "running", "paused", "waiting")]
    scored = sum(trial.status == "waiting" for trial in entered) / max(1, len(entered))
    return (sweep.round - 1 + scored) / sweep.rounds, sweep.summary
