import warnings

import httpx2
import openai
import pytest
from django.test import Client

from tests.support.chats import Talker
from tests.support.server import Caller, streamed


@pytest.fixture
def v1(ada):
    return Caller(ada.token, "/v1")


@pytest.fixture
def talker(machine, tiny_model, monkeypatch):
    return Talker(machine, tiny_model, monkeypatch)


class Wire(httpx2.BaseTransport):
    """Takes the SDK's requests to the server in this process."""

    def __init__(self):
        self.answers_to_lose = self.requests_to_lose = 0

    def handle_request(self, request):
        if self.requests_to_lose:
            self.requests_to_lose -= 1
            return self._gateway_error()
        headers = dict(request.headers)
        kind = headers.pop("content-type", "")
        response = Client().generic(request.method, str(request.url), request.read(), kind, headers=headers)
        if self.answers_to_lose:
            self.answers_to_lose -= 1
            return self._gateway_error()
        content = streamed(response) if response.streaming else response.content
        return httpx2.Response(response.status_code, headers={**response.headers, **_AT_ONCE}, content=content)

    def _gateway_error(self):
        return httpx2.Response(502, headers=_AT_ONCE)


_AT_ONCE = {"retry-after-ms": "1"}


@pytest.fixture
def wire():
    return Wire()


@pytest.fixture
def sdk(ada, wire):
    """The real SDK, which here checks every answer against its own types."""
    http = httpx2.Client(transport=wire)
    with warnings.catch_warnings():
        # The SDK has marked fine-tuning as deprecated.
        warnings.filterwarnings("ignore", category=DeprecationWarning)
        yield openai.OpenAI(
            base_url="http://testserver/v1", api_key=ada.token, http_client=http, _strict_response_validation=True
        )
