"""The client's methods for endpoints."""

from collections.abc import Iterator

from tuneyard.client.base import BaseClient, id_of, path_of
from tuneyard.spec import api
from tuneyard.spec.endpoint import Endpoint
from tuneyard.spec.replies import read_reply

Weights = str | api.Job | api.Checkpoint


class EndpointMethods(BaseClient):
    def create_endpoint(self, name: str, model: Weights, *, keep_warm: bool = False) -> Endpoint:
        """`name` then works as `model` under /v1."""
        asked = {"name": name, "model": id_of(model), "keep_warm": keep_warm}
        return read_reply(Endpoint, self._server.call("POST", "endpoints", json=asked))

    def endpoint(self, endpoint: str | Endpoint) -> Endpoint:
        return read_reply(Endpoint, self._server.call("GET", _path(endpoint)))

    def endpoints(self) -> Iterator[Endpoint]:
        return (read_reply(Endpoint, item) for item in self._server.listing("endpoints"))

    def update_endpoint(
        self, endpoint: str | Endpoint, model: Weights | None = None, *, keep_warm: bool | None = None
    ) -> Endpoint:
        """Switch it to other weights, or set `keep_warm`. What is left out stays."""
        asked = {"model": None if model is None else id_of(model), "keep_warm": keep_warm}
        return read_reply(Endpoint, self._server.call("PATCH", _path(endpoint), json=asked))

    def roll_back_endpoint(self, endpoint: str | Endpoint) -> Endpoint:
        """Undo the last switch that has not been undone."""
        # With the version, a request that is tried again does not go back twice.
        seen = {"from_version": self.endpoint(endpoint).version}
        return read_reply(Endpoint, self._server.call("POST", f"{_path(endpoint)}/rollback", json=seen))

    def delete_endpoint(self, endpoint: str | Endpoint) -> None:
        """The name and its history. The weights stay."""
        self._delete(_path(endpoint))


def _path(endpoint: str | Endpoint) -> str:
    return path_of("endpoints", endpoint if isinstance(endpoint, str) else endpoint.name)
