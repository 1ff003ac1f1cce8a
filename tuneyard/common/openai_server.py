"""Chat completions from an OpenAI-style server that a user has named, within its rate limits."""

import json
import math
import threading
import time
from collections.abc import Iterable

import httpx

from tuneyard.common.addresses import AddressPolicy
from tuneyard.common.errors import UnavailableError, UserError
from tuneyard.common.guarded_http import guarded_client
from tuneyard.common.schema import Json

TRIES = 4
FIRST_WAIT_SECONDS = 1.0
_LONGEST_WAIT_SECONDS = 86_400
_REPLY_SECONDS = 600
_MOST_BYTES = 16 * 2**20
_HARMLESS = [{"role": "user", "content": "Say OK."}]


class ClosedError(Exception):
    """The caller wants no more replies."""


class OpenAIServer:
    """For several threads. When one is told to wait, all do."""

    def __init__(self, url: str, key: str, policy: AddressPolicy, requests_per_minute: float | None = None) -> None:
        url = url.strip().rstrip("/").removesuffix("/chat/completions")
        self._url, self._key, self._client = httpx.URL(f"{url}/chat/completions"), key, guarded_client(policy)
        self._spacing = 60 / requests_per_minute if requests_per_minute else 0
        self._lock, self._closed, self._next_at = threading.Lock(), threading.Event(), 0.0
        self._next_in_line = threading.Lock()

    def complete(self, body: Json, deadline: float = math.inf) -> Json:
        """Raises `UnavailableError` once the tries are used up, or the next would come after the `deadline`."""
        failures, cause = 0, "has asked for a wait"
        while failures < TRIES and time.monotonic() + self.seconds_to_wait < deadline:
            self._take_turn()
            try:
                response, content = self._post(body, max(1, min(_REPLY_SECONDS, deadline - time.monotonic())))
            except httpx.HTTPError as error:
                cause, asked = f"cannot be reached ({type(error).__name__})", 0.0
            else:
                if (reply := self._reply_in(response, content)) is not None:
                    return reply
                cause, asked = f"answers {self._refusal(response, content)}", _retry_after(response.headers)
                # A server that limits the rate is working, so this goes on until the caller closes.
                if asked or response.status_code == 429:
                    self.wait(min(_LONGEST_WAIT_SECONDS, asked or 5 * FIRST_WAIT_SECONDS))
                    continue
            self.wait(FIRST_WAIT_SECONDS * 2**failures)
            failures += 1
        raise UnavailableError(f"{self._url.host} {cause}.", code="server_unavailable")

    def complete_harmless(self, like: Json, deadline: float = math.inf) -> Json:
        """No status tells a prompt's fault from that of the key, the credit or the server. This raises for those."""
        settings = {key: value for key, value in like.items() if key != "tools"}
        return self.complete(settings | {"messages": _HARMLESS}, deadline)

    def wait(self, seconds: float) -> None:
        """Sends nothing for this long."""
        with self._lock:
            self._next_at = max(self._next_at, time.monotonic() + seconds)

    @property
    def seconds_to_wait(self) -> float:
        return max(0, self._next_at - time.monotonic())

    def close(self) -> None:
        """Requests that are on their way still get their replies."""
        self._closed.set()

    def _take_turn(self) -> None:
        # One thread waits at a time, so that none is overtaken again and again.
        with self._next_in_line:
            while not self._closed.wait(self.seconds_to_wait):
                with self._lock:
                    if not self.seconds_to_wait:
                        self._next_at = time.monotonic() + self._spacing
                        return
        raise ClosedError

    def _post(self, body: Json, seconds: float) -> tuple[httpx.Response, bytes]:
        # Not compressed, so that the limit on bytes is one on memory too.
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
        timeout = httpx.Timeout(seconds, connect=10)
        with self._client.stream("POST", self._url, content=json.dumps(body), headers=headers, timeout=timeout) as sent:
            return sent, self._bounded(sent.iter_raw(), seconds)

    def _bounded(self, chunks: Iterable[bytes], seconds: float) -> bytes:
        content, deadline = bytearray(), time.monotonic() + seconds
        for chunk in chunks:
            content += chunk
            if len(content) > _MOST_BYTES or time.monotonic() > deadline:
                raise UserError(f"{self._url.host} sends a reply that does not end. Check the url.")
        return bytes(content)

    def _reply_in(self, response: httpx.Response, content: bytes) -> Json | None:
        """None where another try may succeed."""
        if response.is_success:
            if isinstance((reply := _as_object(content)).get("choices"), list):
                return reply
            if reply.get("error"):  # A gateway has sent its status before the model failed.
                return None
            fix = "Give the URL that its clients have as base_url, which mostly ends in /v1."
            raise UserError(f"{self._url.host} did not answer with a chat completion. {fix}", code="server_refused")
        is_passing = response.status_code in (408, 409, 429) and b"insufficient_quota" not in content
        if is_passing or response.is_server_error:
            return None
        message = f"{self._url.host} answers {self._refusal(response, content)}."
        fixes = {401: "the api_key", 403: "the api_key", 404: "the url and the model"}
        raise UserError(
            f"{message} Check {fixes.get(response.status_code, 'the settings and the credit')}.", code="server_refused"
        )

    def _refusal(self, response: httpx.Response, content: bytes) -> str:
        error = (found := _as_object(content)).get("error", found)
        said = str(error.get("message") or "" if isinstance(error, dict) else error)
        said = (said.replace(self._key, "…") if self._key else said)[:300].rstrip(". ")
        return f"{response.status_code}{f' ({said})' if said else ''}"


def _as_object(content: bytes) -> Json:
    try:
        found = json.loads(content)
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def _retry_after(headers: httpx.Headers) -> float:
    """0 where the server gives no number of seconds."""
    try:
        return max(0.0, float(headers.get("retry-after", 0)))
    except ValueError:
        return 0.0
