"""Any value as the text that a model will see."""

from typing import Any

from tuneyard.data.files.json_values import as_json, kind_of
from tuneyard.data.reading.problems import Kind

# What was changed or looks wrong in the row being read. A note with no kind is said once for the whole file.
# One of the kind IMAGE is no problem, but the source of an image: see `image_marks`.
Notes = list[tuple[Kind | None, str]]


def as_text(value: Any, where: str, notes: Notes) -> str:
    """Null is empty. A number keeps its spelling, and an object becomes JSON, never a Python repr."""
    if type(value) is str:
        return value
    if value is None:
        return ""
    if isinstance(value, dict | list):
        notes.append((Kind.SERIALISED, f"{where} is {kind_of(value)}, and was written out as JSON text."))
    return as_json(value)


def is_blank(value: Any) -> bool:
    return value is None or (type(value) is str and (not value or value.isspace()))
