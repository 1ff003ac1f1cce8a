"""Finds template slots that nobody filled in, such as {{name}}."""

import re
from collections.abc import Iterator
from typing import Any

from tuneyard.data.problems import Kind, quote

# Doubled braces after a LaTeX command, a script mark or another brace are maths, and after $ a CI expression.
_PLACEHOLDER = re.compile(r"(\\[a-zA-Z]+|[\^_{}$])?\{\{ ?[^\W\d][\w.-]+(?: [\w.-]+){0,3} ?\}\}")


def find_placeholders(row: dict[str, Any]) -> Iterator[tuple[Kind, str]]:
    turns = [turn for key in ("messages", "prompt", "chosen", "rejected") for turn in row.get(key, ())]
    replies = [turn["content"] for turn in turns if turn["role"] == "assistant"] + [row.get("text", "")]
    prompts = [turn["content"] for turn in turns if turn["role"] in ("system", "user")]
    for kind, what, texts in ((Kind.REPLY_PLACEHOLDER, "reply", replies), (Kind.PROMPT_PLACEHOLDER, "prompt", prompts)):
        matches = (match for text in texts if "{{" in text for match in _PLACEHOLDER.finditer(text))
        if found := next((match[0] for match in matches if not match[1]), None):
            yield kind, f"The {what} holds the unfilled placeholder {quote(found)}. Replace it with the real text."
            return
