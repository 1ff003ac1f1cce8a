"""What TRL and verl give a reward function. They do not rename a file's columns, so these are the file's own."""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from tuneyard.rewards.base import Row
from tuneyard.rewards.reply import Reply, read_json
from tuneyard.rewards.samples import sample_of
from tuneyard.spec.dataset import ORIGINAL

# Code that would fail on text, as `completion[0]["content"]` does. Given messages, code for text could score 0 unseen.
_READS_MESSAGES = re.compile(
    r"""^[^#\n]*(?:\[-?\d\](?:\[|\.get\()["'](?:content|role|tool_calls)["']|\[["']role["']\] *[=!]=)|^ *from trl\b""",
    re.MULTILINE,
)
_NOT_COLUMNS = {ORIGINAL, "prompt", "completion"}


def columns_of(row: Row) -> Row:
    return {name: value for name, value in (row | row.get(ORIGINAL, {})).items() if name not in _NOT_COLUMNS}


def trl_arguments(row: Row, replies: Sequence[Reply], columns: Collection[str], source: str) -> dict[str, Any]:
    """`columns` are those of the other rows too, which are None in a row that lacks them."""
    original, prompt = row.get(ORIGINAL, row), row.get("prompt", [])
    # For a prompt that is text, TRL gives text. But scripts often make it a conversation before TRL sees it.
    is_conversation = any(isinstance(original.get(name), list) for name in ("prompt", "messages"))
    if is_conversation or replies[0].episode or _READS_MESSAGES.search(source):
        completions: list[Any] = [_messages(reply, "reasoning_content" in source) for reply in replies]
    else:
        completions = [reply.whole for reply in replies]
        prompt = text_in(prompt[-1]["content"]) if isinstance(prompt, list) and prompt else prompt or ""
    each = dict.fromkeys(columns) | columns_of(row) | {"prompts": prompt}
    lists = {"completions": completions, "completion_ids": [reply.token_ids for reply in replies]}
    if episodes := [reply.episode for reply in replies if reply.episode]:
        lists["environments"] = [json.loads(episode.attributes) for episode in episodes]
    return {name: [value] * len(replies) for name, value in each.items()} | lists


def text_in(content: Any) -> Any:
    """A message's content without its images."""
    if not isinstance(content, list):
        return content
    return "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))


def _messages(reply: Reply, parts_reasoning: bool) -> list[dict[str, Any]]:
    if reply.episode is None:
        return [_message(reply, parts_reasoning)]
    replies, messages = iter(reply.episode.replies), []
    for turn in reply.episode.turns:
        if turn.role == "tool":
            messages.append({"role": "tool", "name": turn.tool, "content": turn.text})
        elif turn.role == "assistant":
            messages.append(_message(next(replies), parts_reasoning))
    return messages


def _message(reply: Reply, parts_reasoning: bool) -> dict[str, Any]:
    """TRL takes the reasoning out of the content only for some models."""
    content, reasoning = sample_of(reply)["output_text"], reply.whole.removesuffix(reply.content)
    message: dict[str, Any] = {"role": "assistant", "content": content if parts_reasoning else reasoning + content}
    if parts_reasoning:
        message["reasoning_content"] = reasoning.strip().removeprefix("<think>").removesuffix("</think>").strip()
    if reply.calls:
        functions = ({"name": name, "arguments": _decoded(arguments)} for name, arguments in reply.calls)
        message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
    return message


def verl_arguments(row: Row, reply: Reply) -> dict[str, Any]:
    columns = columns_of(row)
    # A table holds verl's objects as JSON text.
    model, extra = (_decoded(columns.get(name)) for name in ("reward_model", "extra_info"))
    truths = (model if isinstance(model, dict) else columns).get("ground_truth"), row.get("answer")
    return {
        "data_source": columns.get("data_source", ""),
        "solution_str": reply.whole,
        "ground_truth": next((truth for truth in truths if truth is not None), None),
        "extra_info": extra or {},
    }


def _decoded(value: Any) -> Any:
    with suppress(ValueError):
        return read_json(value, code_fence=False) if isinstance(value, str) else value
    return value
