"""Fills in `{{ row.answer }}` and its like. Only paths are looked up: nothing is evaluated."""

import json
import re
from typing import Any

from tuneyard.rewards.reply import Reply, read_json
from tuneyard.spec.rewards import PLACEHOLDER, placeholder_paths

_STEP = re.compile(r"[^.\[\]]+")


def row_paths(template: str) -> list[str]:
    return [path for path in placeholder_paths(template) if path.startswith("row.")]


def row_text(path: str, row: dict[str, Any]) -> str | None:
    """None for a blank cell too, which every reply would contain."""
    _, column, *steps = _STEP.findall(path)
    # Reading a file puts its columns' names in lower case.
    text = _text_at(row, [column if column in row else column.lower(), *steps])
    return text if text and not text.isspace() else None


def fill(template: str, row: dict[str, Any], reply: Reply) -> str | None:
    """None if something that it names is not there."""
    pieces = PLACEHOLDER.split(template)
    for place in range(1, len(pieces), 2):
        if (text := _look_up(pieces[place].strip(), row, reply)) is None:
            return None
        pieces[place] = text
    return "".join(pieces)


def _look_up(path: str, row: dict[str, Any], reply: Reply) -> str | None:
    match _STEP.findall(path):
        case ["reply", "text"]:
            return reply.whole
        case ["reply", "final"]:
            return reply.final
        case ["reply", "answer"]:
            return reply.answer
        case ["reply", "json", *steps]:
            try:
                return _text_at(read_json(reply.final, code_fence=True), steps)
            except ValueError:
                return None
    return row_text(path, row)


def _text_at(value: Any, steps: list[str]) -> str | None:
    for step in steps:
        if isinstance(value, list):
            value = value[int(step)] if step.isdecimal() and int(step) < len(value) else None
        else:
            value = value.get(step) if isinstance(value, dict) else None
    if value is None or isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, sort_keys=True)
