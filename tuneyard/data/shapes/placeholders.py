"""Finds template slots that nobody filled in, such as {{name}}."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import orjson

from tuneyard.data.reading.problems import Kind, quote
from tuneyard.spec.methods import METHODS

# Doubled braces after a LaTeX command, a script mark or another brace are maths, and after $ a CI expression.
_PLACEHOLDER = re.compile(r"\{\{(?<![\^_{}$]\{\{) ?[^\W\d][\w.-]+(?: [\w.-]+){0,3} ?\}\}")
_LATEX_COMMAND = re.compile(r"\\[a-zA-Z]+\Z")


def find_placeholders(rows: list[bytes], block: bytes) -> Iterator[tuple[int, Kind, str]]:
    """The index of each canonical row that has one, with the problem. `block` is the rows joined."""
    # JSON's own braces never open twice running, so this clears nearly every row, and far quicker than `in` does.
    braces = np.frombuffer(block, np.uint8) == ord("{")
    if not len(doubled := np.flatnonzero(braces[1:] & braces[:-1])):
        return
    ends = np.cumsum(list(map(len, rows)))
    for index in np.unique(np.searchsorted(ends, doubled, side="right")).tolist():
        if problem := _problem_in(orjson.loads(rows[index])):
            yield index, *problem


def _problem_in(row: dict[str, Any]) -> tuple[Kind, str] | None:
    if "text" in row:
        return _problem(Kind.REPLY_PLACEHOLDER, "text", found) if (found := _first_in(row["text"])) else None
    problem = None
    for turn in row.get("messages") or [*row["prompt"], *_given_replies(row)]:
        text = turn["content"]
        text = text if type(text) is str else " ".join(part.get("text", "") for part in text)
        if turn["role"] != "tool" and "{{" in text and (found := _first_in(text)):
            if turn["role"] == "assistant":
                return _problem(Kind.REPLY_PLACEHOLDER, "reply", found)
            problem = problem or _problem(Kind.PROMPT_PLACEHOLDER, "prompt", found)
    return problem


def _given_replies(row: dict[str, Any]) -> list[dict[str, Any]]:
    """A GRPO row carries its file's other columns, which may have such a name and hold anything."""
    sides = (row.get(side) for method in METHODS.values() for side in method.replies)
    turns = (turn for side in sides if type(side) is list for turn in side)
    return [turn for turn in turns if type(turn) is dict and "role" in turn and type(turn.get("content")) is str]


def _first_in(text: str) -> str | None:
    match = _PLACEHOLDER.search(text)
    while match and _LATEX_COMMAND.search(text, max(0, match.start() - 20), match.start()):
        match = _PLACEHOLDER.search(text, match.end())
    return match[0][:100] if match else None


@lru_cache(maxsize=256)
def _problem(kind: Kind, where: str, placeholder: str) -> tuple[Kind, str]:
    return kind, f"The {where} holds the unfilled placeholder {quote(placeholder)}. Replace it with the real text."
