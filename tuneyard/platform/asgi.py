"""The web process: static files, a limit on request bodies, then Django."""

import json
import os
import re
from collections.abc import Awaitable, Callable
from typing import Any

from asgiref.wsgi import WsgiToAsgi
from django.core.asgi import get_asgi_application

from tuneyard.data.limits import MAX_FILE_BYTES
from tuneyard.platform.static import static_files

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "tuneyard.platform.settings")

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_django: Any = get_asgi_application()
_static: Any = WsgiToAsgi(static_files())

_SMALL_BODY_BYTES = 8 * 2**20
_LARGE_BODIES = [
    (re.compile(r"/api/v1/datasets"), MAX_FILE_BYTES + 2**20),
    (re.compile(r"/api/v1/uploads/[^/]+/parts/\d+|/api/worker/v1/models|/storage/.+"), 2**30),
]


async def application(scope: Message, receive: Receive, send: Send) -> None:
    if scope["path"].startswith("/static/"):
        return await _static(scope, receive, send)

    # Django spools a whole body to disk before any view can refuse it.
    limit = next((size for path, size in _LARGE_BODIES if path.fullmatch(scope["path"])), _SMALL_BODY_BYTES)
    if int(dict(scope["headers"]).get(b"content-length", 0)) > limit:
        return await _refuse(send, limit)
    received = 0

    async def receive_up_to_limit() -> Message:
        nonlocal received
        message = await receive()
        received += len(message.get("body", b""))
        if received > limit:
            await _refuse(send, limit)
            return {"type": "http.disconnect"}
        return message

    return await _django(scope, receive_up_to_limit, send)


async def _refuse(send: Send, limit: int) -> None:
    message = f"The request is larger than the {limit // 2**20:,} MiB that this route takes. Split it up."
    headers = [(b"content-type", b"application/json"), (b"connection", b"close")]
    await send({"type": "http.response.start", "status": 413, "headers": headers})
    body = json.dumps({"error": {"code": "too_large", "message": message}})
    await send({"type": "http.response.body", "body": body.encode()})
