"""Any value as the text that a model will see."""

from typing import Any

from tuneyard.data.problems import Kind, RowError, quote
from tuneyard.data.values import as_json, kind_of

# What was changed or looks wrong in the row being read. A note with no kind is said once for the whole file.
Notes = list[tuple[Kind | None, str]]

_TEXT_PARTS = ("text", "input_text", "output_text")
_OTHER_PARTS = (
    *("image", "image_url", "input_image", "audio", "audio_url", "input_audio", "video", "video_url", "file"),
    *("input_file", "document", "refusal", "thinking", "tool_use", "tool_result"),
)


def as_text(value: Any, where: str, notes: Notes) -> str:
    """Null is empty. A number keeps its spelling, and an object becomes JSON, never a Python repr."""
    if type(value) is str:
        return value
    if value is None:
        return ""
    if isinstance(value, dict | list):
        notes.append((Kind.SERIALISED, f"{where} is {kind_of(value)}, and was written out as JSON text."))
    return as_json(value)


def is_parts(value: Any, *, need_type: bool = False) -> bool:
    items = value if isinstance(value, list) else [value]
    return any(
        isinstance(item, dict)
        and (
            (item.get("type") in _TEXT_PARTS and ("text" in item or "value" in item))
            or (item.get("type") in _OTHER_PARTS and isinstance(value, list))
            or (item.keys() == {"text"} and isinstance(value, list) and not need_type)
        )
        for item in items
    )


def join_parts(value: Any, where: str) -> str:
    texts = []
    for part in value if isinstance(value, list) else [value]:
        kind = part.get("type", "text") if isinstance(part, dict) else "text"
        text = part.get("text", part.get("value")) if isinstance(part, dict) else part
        if kind not in _TEXT_PARTS:
            message = f"{where} has a part of type {quote(kind)}, and only text can be trained on. Remove that part."
            raise RowError(Kind.NOT_TEXT, message)
        if not isinstance(text, str):
            raise RowError(Kind.NOT_TEXT, f'{where} has a part with no text. Write {{"type": "text", "text": "…"}}.')
        texts.append(text)
    return "".join(texts)


def is_blank(value: Any) -> bool:
    return value is None or (type(value) is str and (not value or value.isspace()))
