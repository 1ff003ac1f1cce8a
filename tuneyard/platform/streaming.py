"""Streaming under ASGI, where Django would read a plain iterator to its end before sending any of it."""

import threading
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TypeVar

from asgiref.sync import sync_to_async
from django.db import connections

Result = TypeVar("Result")

# An event stream has no end of its own, and would hold up the web process's exit. Its clients reconnect.
shutting_down = threading.Event()


async def off_loop(function: Callable[[], Result]) -> Result:
    """Run on a shared thread and give the database connection back, so that an open stream holds none."""

    def run() -> Result:
        try:
            return function()
        finally:
            connections.close_all()

    return await sync_to_async(run, thread_sensitive=False)()


async def release_request_connection() -> None:
    await sync_to_async(connections.close_all)()


async def stream(chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
    await release_request_connection()
    while (chunk := await off_loop(lambda: next(chunks, None))) is not None:
        yield chunk
