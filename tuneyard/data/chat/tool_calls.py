"""The ways in which chat templates write tool calls, and reading each of them back."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from tuneyard.data.chat_template import Tools
from tuneyard.rewards.reply import Reply

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_BLOCK = re.compile(f"{_OPEN}(.*?){_CLOSE}", re.DOTALL)
_JSON = json.JSONDecoder(strict=False)


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class CallFormat:
    opening: str
    _read: Callable[[str, Tools], Iterator[ToolCall]]

    def read(self, text: str, tools: Tools) -> list[ToolCall]:
        """`text` runs from the opening to the reply's end. Unless it is all well-formed calls, there are none."""
        try:
            return list(self._read(text, tools))
        except (ValueError, RecursionError):
            return []

    def with_calls(self, reply: Reply, tools: Tools) -> Reply:
        """For rewards to read."""
        _, opening, rest = reply.content.partition(self.opening)
        calls = self.read(opening + rest, tools) if opening else []
        written = tuple((call.name, json.dumps(call.arguments, ensure_ascii=False)) for call in calls)
        return replace(reply, calls=written, calls_opening=opening) if calls else reply


def _json_calls(text: str, tools: Tools, *, between: str) -> Iterator[ToolCall]:
    """Parsed from the left, since an argument's text may spell whatever closes the call."""
    separator, position = re.compile(rf"(?:\s|{between})*"), 0
    while (gap := separator.match(text, position)) and gap.end() < len(text):
        value, position = _JSON.raw_decode(text, gap.end())
        for call in value if isinstance(value, list) else [value]:
            fields = call if isinstance(call, dict) else {}
            name, arguments = fields.get("name"), fields.get("arguments", fields.get("parameters"))
            if not isinstance(name, str) or not isinstance(arguments, dict):
                raise ValueError("Not a call")
            yield ToolCall(name, arguments)


def _tagged_calls(text: str, tools: Tools, *, call: str, argument: str) -> Iterator[ToolCall]:
    """`call` has groups for the name and the arguments, and `argument` for a key and its value."""
    if _BLOCK.sub("", text).strip():
        raise ValueError("Text between the calls")
    for block in _BLOCK.findall(text):
        found = re.fullmatch(call, block.strip(), re.DOTALL)
        if found is None or re.sub(argument, "", found[2], flags=re.DOTALL).strip():
            raise ValueError("Not a call")
        pairs = re.findall(argument, found[2], re.DOTALL)
        yield ToolCall(found[1], {key: _typed(value, _schema(tools, found[1], key)) for key, value in pairs})


def _schema(tools: Tools, name: str, key: str) -> Any:
    found: Any = next((tool["function"] for tool in tools or [] if tool["function"]["name"] == name), None)
    for part in ("parameters", "properties", key):
        found = found.get(part) if isinstance(found, dict) else None
    return found


def _typed(text: str, schema: Any) -> Any:
    """Tags hold the text 12 and the number 12 alike, so only the tool's schema can tell which is meant."""
    if _allows_text(schema):
        return text
    try:
        # Jinja writes these three as Python does.
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def _allows_text(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    kind, choices = schema.get("type"), schema.get("anyOf")
    is_named = "string" in (kind if isinstance(kind, list) else [kind])
    return is_named or (isinstance(choices, list) and any(map(_allows_text, choices)))


# Qwen2.5 and Qwen3, and what the renderer gives a template that has no tools.
COMMON_FORMAT = CallFormat(_OPEN, partial(_json_calls, between=f"{_OPEN}|{_CLOSE}"))
FORMATS = [
    COMMON_FORMAT,
    # Llama 3.
    CallFormat('{"name"', partial(_json_calls, between=";")),
    # Mistral.
    CallFormat("[TOOL_CALLS]", partial(_json_calls, between=r"\[TOOL_CALLS\]")),
    # Qwen3.5, Qwen3-Coder and Nemotron.
    CallFormat(
        _OPEN,
        partial(
            _tagged_calls,
            call=r"<function=([^>\n]+)>(.*)</function>",
            argument=r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>",
        ),
    ),
    # GLM.
    CallFormat(
        _OPEN,
        partial(
            _tagged_calls, call=r"([\w.-]+)(.*)", argument=r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"
        ),
    ),
]
