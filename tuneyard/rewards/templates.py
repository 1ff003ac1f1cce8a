"""Fills in `{{ row.answer }}` and its like. Only paths are looked up: nothing is evaluated."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tuneyard.rewards.math.numbers import plain_number
from tuneyard.rewards.reply import Reply, read_json
from tuneyard.rewards.samples import sample_of
from tuneyard.spec.dataset import ORIGINAL
from tuneyard.spec.rewards import PLACEHOLDER, placeholder_paths

_STEP = re.compile(r"[^.\[\]]+")
_INDEX = re.compile(r"-?[0-9]{1,9}")


def row_paths(template: str) -> list[str]:
    return [path for path in placeholder_paths(template) if path.startswith(("row.", "item."))]


def reads_reply_json(template: str) -> bool:
    return any(path.startswith(("reply.json", "sample.output_json")) for path in placeholder_paths(template))


def gives_number(template: str, reply: Reply) -> bool:
    """Whether it is just a number from the reply's JSON. The text "1.10" is none."""
    if not (PLACEHOLDER.fullmatch(template.strip()) and reads_reply_json(template)):
        return False
    return type(_in_reply(_STEP.findall(placeholder_paths(template)[0]), reply)) in (int, float)


def written_alike(texts: list[str], has_number: bool) -> list[str]:
    """If all are JSON objects or lists, or one number, each as a placeholder writes it. Else they stay as they are."""
    if has_number and len(numbers := set(map(plain_number, texts))) == 1 and None not in numbers:
        return texts[:1] * len(texts)
    values = [_decoded(text) for text in texts]
    return [_as_json(value) for value in values] if all(isinstance(value, dict | list) for value in values) else texts


def row_text(path: str, row: dict[str, Any]) -> str | None:
    """Returns None for a blank cell of the `row` too, since every reply would contain an empty text."""
    namespace, column, *steps = _STEP.findall(path)
    if namespace == "item":
        return _as_text(_value_at(row.get(ORIGINAL), [column, *steps], into_text=True))
    # Reading a file puts its columns' names in lower case.
    text = _as_text(_value_at(row, [column if column in row else column.lower(), *steps], into_text=True))
    return text if text and not text.isspace() else None


def why_missing(paths: list[str], row: dict[str, Any]) -> str | None:
    if (path := next((path for path in paths if row_text(path, row) is None), None)) is None:
        return None
    namespace, _, name = path.partition(".")
    column = name.partition(".")[0].partition("[")[0].lower()
    reason = f"the row has no '{name}' for a reward to check replies against."
    if namespace == "item" or column == "answer" or column in row:
        return f"{reason} Add it, or change the reward."
    renamed = "If the file has it there, it was read as `prompt` or `answer`"
    return f"{reason} {renamed}: use {{{{ item.{name} }}}}. If not, add it, or change the reward."


def fill(template: str, row: dict[str, Any], reply: Reply, quoted: Callable[[str], str] = str) -> str | None:
    """Returns None if the template names something that is not there. `quoted` gets each part of the reply."""
    pieces = PLACEHOLDER.split(template)
    for place in range(1, len(pieces), 2):
        if (text := _look_up(path := pieces[place].strip(), row, reply)) is None:
            return None
        pieces[place] = text if path.startswith(("row.", "item.")) else quoted(text)
    return "".join(pieces)


def _look_up(path: str, row: dict[str, Any], reply: Reply) -> str | None:
    match _STEP.findall(path):
        case ["reply", "text"]:
            return reply.whole
        case ["reply", "final"]:
            return reply.final
        case ["reply", "answer"]:
            return reply.answer
        case ["reply" | "sample", *_] as steps:
            return _as_text(_in_reply(steps, reply))
    return row_text(path, row)


def _in_reply(steps: list[str], reply: Reply) -> Any:
    if steps[0] == "sample":
        return _value_at(sample_of(reply), steps[1:])
    with suppress(ValueError):
        return _value_at(read_json(reply.final, code_fence=True), steps[2:])
    return None


def _value_at(value: Any, steps: list[str], *, into_text: bool = False) -> Any:
    """`into_text` is for a row, whose answer is always text, as a table's cells are."""
    for step in steps:
        if into_text and isinstance(value, str):
            value = _decoded(value)
        if isinstance(value, list):
            value = value[int(step)] if _INDEX.fullmatch(step) and -len(value) <= int(step) < len(value) else None
        else:
            value = value.get(step) if isinstance(value, dict) else None
    return value


def _as_text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else _as_json(value)


def _decoded(text: str) -> Any:
    with suppress(ValueError):
        return read_json(text, code_fence=False)
    return None


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True)
