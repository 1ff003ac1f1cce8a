"""The web process. A request passes the limits on its body, then Django's middleware, then its view."""

import asyncio
import io
import re
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import closing, suppress
from functools import partial
from typing import IO, Any

from asgiref.sync import ThreadSensitiveContext
from asgiref.wsgi import WsgiToAsgi
from django.core.exceptions import RequestAborted
from django.core.handlers.asgi import ASGIHandler
from django.http import HttpResponse

from tuneyard.common.sizes import size_text
from tuneyard.data.files.limits import MAX_FILE_BYTES
from tuneyard.platform.auth import large_bodies, revocation
from tuneyard.platform.web.middleware import count_answer
from tuneyard.platform.web.static import static_files
from tuneyard.platform.web.streaming import DeferredResponse, in_thread
from tuneyard.spec.relay import MAX_ANSWERS_BYTES

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]


class _Handler(ASGIHandler):
    """Django's handler, except that a request has a thread only while its middleware and its view run.

    Django would keep a thread until the response has been sent, and switch to it for every middleware and signal.
    """

    def __init__(self) -> None:
        self.load_middleware(is_async=False)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        with suppress(RequestAborted), await self.read_body(receive) as body:
            serving = asyncio.create_task(self._serve(scope, body, send))
            # After the body, the only message is that the client has left.
            leaving = asyncio.create_task(receive())
            try:
                await asyncio.wait([serving, leaving], return_when=asyncio.FIRST_COMPLETED)
            finally:
                leaving.cancel()
                serving.cancel()
                with suppress(asyncio.CancelledError):
                    await serving

    async def _serve(self, scope: Any, body: IO[bytes], send: Send) -> None:
        is_quick = _BATCHED.fullmatch(scope["path"]) and body.seek(0, io.SEEK_END) <= _QUICK_BODY_BYTES
        body.seek(0)
        request, response = self.create_request(scope, body)
        if request is None:
            await self.send_response(response, send)
            return
        answer = self.get_response(request) if is_quick else await in_thread(partial(self.get_response, request))
        # Closing deletes the uploaded files. A view runs on after its client has left, and may still be storing them.
        with closing(request):
            await self.send_response(await answer.resolve() if isinstance(answer, DeferredResponse) else answer, send)

    async def send_response(self, response: Any, send: Any) -> None:
        try:
            await super().send_response(response, send)
        finally:
            # When the client leaves, Django closes its own wrapper around a stream, but not the view's generator.
            if isinstance(chunks := getattr(response, "_iterator", None), AsyncGenerator):
                await chunks.aclose()


# These views make no query before they defer, so they need no thread. Switching to one would cost more than they do.
_BATCHED = re.compile(r"/api/worker/v1/(attempt/report|workers/[^/]+/heartbeat)")
_QUICK_BODY_BYTES = 2**16

_django: Any = _Handler()
_static: Any = WsgiToAsgi(static_files())

# A larger body is read only after its headers have authenticated the caller. One up to this size stays in memory.
_ANONYMOUS_BODY_BYTES = 2**20
# The rest of a refused body is thrown away up to this size, since a browser hears no answer until it has sent it.
_DISCARDED_BODY_BYTES = 128 * 2**20
_SMALL_BODY_BYTES = 8 * 2**20
_LARGE_BODIES = [
    (re.compile(r"/api/v1/datasets|/v1/files"), MAX_FILE_BYTES + 2**20),
    (re.compile(r"/api/v1/uploads/[^/]+/parts/\d+|/v1/uploads/[^/]+/parts|/api/worker/v1/models|/storage/.+"), 2**30),
    (re.compile(r"/finetunesdk/api/v1/forward(_backward)?"), 32 * 2**20),
    # Room for the largest image, in base64.
    (re.compile(r"/v1/chat/completions|/jobs/[^/]+/playground"), 48 * 2**20),
    (re.compile(r"/api/worker/v1/attempt/answers"), MAX_ANSWERS_BYTES),
]


async def application(scope: Message, receive: Receive, send: Send) -> None:
    if scope["path"].startswith("/static/"):
        # On a thread of its own. Otherwise one stalled download holds up every other.
        async with ThreadSensitiveContext():
            await _static(scope, receive, send)
        return

    guard = _Guard(scope, receive, send)
    with revocation.watching(guard.end_access) as watched:
        scope[revocation.WATCHED] = watched
        if await guard.admits(guard.declared_bytes):
            await _django(scope, guard.receive, guard.send)
    await guard.finish()


class _Guard:
    """Stands between a client and Django, which spools a whole body to disk before any view can refuse it.

    Once it has refused a request, or the caller's access has ended, it looks to Django as if the client had left.
    """

    def __init__(self, scope: Message, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self.declared_bytes = int(dict(scope["headers"]).get(b"content-length", 0))
        self._limit = next((size for path, size in _LARGE_BODIES if path.fullmatch(scope["path"])), _SMALL_BODY_BYTES)
        self._received = 0
        self._is_authenticated = self._has_answered = False
        self._refusal: HttpResponse | None = None
        self._waits: set[asyncio.Timeout] = set()

    async def admits(self, body_bytes: int) -> bool:
        if body_bytes > self._limit:
            message = f"The request is larger than the {size_text(self._limit)} that this route takes. Split it up."
            self._refusal = large_bodies.error_reply(413, "too_large", message)
        elif body_bytes > _ANONYMOUS_BODY_BYTES and not self._is_authenticated:
            self._refusal, self._is_authenticated = await in_thread(self._check_headers), True
        return self._refusal is None

    def _check_headers(self) -> HttpResponse | None:
        start = time.perf_counter()
        headers = [header for header in self._scope["headers"] if header[0] != b"content-length"]
        request, refusal = _django.create_request(self._scope | {"headers": headers}, io.BytesIO())
        if request and (refusal := large_bodies.refusal(request)):
            count_answer(request, refusal, time.perf_counter() - start)
        return refusal

    def end_access(self) -> None:
        message = "Your access ended while this request was open. Sign in again, or use another API key."
        self._refusal = large_bodies.error_reply(401, "access_ended", message)
        for wait in self._waits:
            if not wait.expired():
                wait.reschedule(0)

    async def receive(self) -> Message:
        if self._refusal is None:
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as wait:
                    self._waits.add(wait)
                    try:
                        message = await self._receive()
                    finally:
                        self._waits.remove(wait)
                self._received += len(message.get("body", b""))
                if await self.admits(self._received):
                    return message
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if self._refusal is None:
            self._has_answered = True
            await self._send(message)

    async def finish(self) -> None:
        """An answer that has begun is left unfinished, so that no client takes half a download for the whole."""
        if self._refusal is not None and not self._has_answered:
            if self._refusal.status_code == 413 or not 0 < self.declared_bytes <= _DISCARDED_BODY_BYTES:
                self._refusal["Connection"] = "close"
            self._refusal["Content-Length"] = len(self._refusal.content)
            await _django.send_response(self._refusal, self._send)
