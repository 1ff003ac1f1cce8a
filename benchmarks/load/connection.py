"""A bare HTTP client. It shares the cores with the server, and httpx would cost more than the requests that it made."""

import asyncio
import json
from collections.abc import Callable
from typing import Any, cast

import httptools

PATIENCE_SECONDS = 30


class Connection(asyncio.Protocol):
    """To a port on loopback, kept alive, for one request at a time."""

    def __init__(self, port: int, headers: dict[str, str]) -> None:
        self._port = port
        fixed = headers | {"Host": f"127.0.0.1:{port}", "Content-Type": "application/json"}
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in fixed.items())
        self._transport: asyncio.Transport | None = None

    async def call(self, path: str, body: Any = None) -> bytes:
        """A POST with a body, else a GET."""
        chunks: list[bytes] = []
        async with asyncio.timeout(PATIENCE_SECONDS):
            await self.stream(path, chunks.append, body)
        return b"".join(chunks)

    async def stream(self, path: str, receive: Callable[[bytes], None], body: Any = None) -> None:
        loop = asyncio.get_running_loop()
        if self._transport is None:
            await loop.create_connection(lambda: self, "127.0.0.1", self._port)
        assert self._transport is not None
        method, content = ("GET", "") if body is None else ("POST", json.dumps(body))
        self._receive, self._status = receive, loop.create_future()
        self._parser = httptools.HttpResponseParser(self)
        request = f"{method} {path} HTTP/1.1\r\n{self._headers}Content-Length: {len(content)}\r\n\r\n{content}"
        self._transport.write(request.encode())
        try:
            status = await self._status
        except asyncio.CancelledError:
            self.close()
            raise
        if status != 200:
            raise ConnectionError(f"{method} {path} answered {status or 'nothing'}")

    def close(self) -> None:
        if self._transport:
            self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._transport = None
        self._answer(0)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, chunk: bytes) -> None:
        self._receive(chunk)

    def on_message_complete(self) -> None:
        self._answer(self._parser.get_status_code())

    def _answer(self, status: int) -> None:
        if not self._status.done():
            self._status.set_result(status)
