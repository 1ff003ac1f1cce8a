"""Leads the Python client, and so the command line, to the server of `support.server`."""

import httpx

from tests.support.server import streamed
from tuneyard.jobs.datasets.validation import validate_dataset


def connect_in_process(monkeypatch, member):
    """`Client()` then acts as the member. A dataset's task runs when the client next asks about that dataset."""

    def respond(request):
        if request.method == "GET" and request.url.path.rpartition("/")[2].startswith("data_"):
            validate_dataset(request.url.path.rpartition("/")[2])
        kind, path = request.headers.get("Content-Type", ""), request.url.raw_path.decode()
        response = member.client.generic(request.method, path, request.read(), kind, headers=dict(request.headers))
        content = streamed(response) if response.streaming else response.content
        return httpx.Response(response.status_code, headers=list(response.items()), content=content)

    def http_client(**options):
        return httpx.Client(transport=httpx.MockTransport(respond), **options)

    monkeypatch.setattr("tuneyard.client.connection.http_client", http_client)
    monkeypatch.setattr("tuneyard.client.base.POLL_SECONDS", 0)
    # Another thread could not see the test's transaction.
    monkeypatch.setattr("tuneyard.client.uploads.PARALLEL_PARTS", 1)
    monkeypatch.setenv("TUNEYARD_URL", "http://testserver")
    monkeypatch.setenv("TUNEYARD_API_KEY", member.token)
