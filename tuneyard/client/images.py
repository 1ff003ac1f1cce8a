"""Images in a chat's messages."""

import base64
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tuneyard.common.errors import UserError

ImageFile = str | os.PathLike[str] | bytes


def image_parts(images: ImageFile | Iterable[ImageFile]) -> list[dict[str, Any]]:
    """As OpenAI's API has them. Each image is a file's path or its bytes."""
    files = [images] if isinstance(images, str | os.PathLike | bytes) else images
    return [{"type": "image_url", "image_url": {"url": _data_url(file)}} for file in files]


def with_parts(message: dict[str, Any], parts: list[dict[str, Any]]) -> dict[str, Any]:
    """Before its text, which is where a dataset's images go."""
    if not parts:
        return message
    content = message.get("content") or []
    return message | {"content": parts + ([{"type": "text", "text": content}] if isinstance(content, str) else content)}


def _data_url(file: ImageFile) -> str:
    try:
        data = file if isinstance(file, bytes) else Path(file).expanduser().read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}. Give the path of an image.") from None
    # The server tells the kind of image by its bytes.
    return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"
