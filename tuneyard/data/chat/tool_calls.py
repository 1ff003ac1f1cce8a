"""The ways in which chat templates write tool calls, each as a field of a response template for transformers' parser.

TRL has such templates too, but importing them imports torch, which the server does not have.
"""

import ast
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from tuneyard.data.rendering.chat_template import Tools
from tuneyard.rewards.reply import Reply


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]

    def as_text(self) -> tuple[str, str]:
        return self.name, json.dumps(self.arguments, ensure_ascii=False)


@dataclass(frozen=True)
class CallFormat:
    opening: str
    """Where an answer ends and its calls begin."""
    field: dict[str, Any]
    prepare: Callable[[str], str] = str

    def read(self, text: str, tools: Tools) -> tuple[list[ToolCall], str]:
        """The calls from the opening on, and any text beside them. If one is malformed, all of it is text."""
        from transformers.utils.chat_parsing import parse_response

        try:
            message = parse_response(self.prepare(text), self._template, prefix="", tools=tools)  # type: ignore[arg-type]
            found = [call for item in message.get("calls", []) for call in (item if type(item) is list else [item])]
            calls = [_checked(call["function"]["name"], call["function"]["arguments"], tools) for call in found]
        except (ValueError, KeyError, TypeError, RecursionError):
            return [], text
        return calls, message.get("rest", "") if calls else text

    def with_calls(self, reply: Reply, tools: Tools) -> Reply:
        """Finds the calls in a reply that a user typed, and that so has no tokens."""
        _, opening, rest = reply.content.partition(self.opening)
        calls = self.read(opening + rest, tools)[0] if opening else []
        return replace(reply, calls=tuple(map(ToolCall.as_text, calls)), calls_opening=opening) if calls else reply

    @cached_property
    def _template(self) -> Any:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        fields = {"calls": self.field | {"repeats": True}, "rest": {"repeats": True, "join": ""}}
        return load_response_template({"start_anchor": self.opening, "fields": fields})


@dataclass(frozen=True)
class CallLayout:
    """What a template writes around calls whose arguments are JSON, with `NAME` for each tool's."""

    NAME = "Zq7tool"

    before: str
    after: str
    between: str | None
    """None where it writes only one call."""


def _checked(name: Any, arguments: Any, tools: Tools) -> ToolCall:
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("Not a call")
    # Some templates write a list or an object as Python prints it, which the parser leaves as text.
    function: Any = next((tool["function"] for tool in tools or [] if tool["function"]["name"] == name), {})
    for key, value in arguments.items():
        with suppress(ValueError, SyntaxError, KeyError, TypeError, MemoryError):
            if isinstance(value, str) and function["parameters"]["properties"][key]["type"] in ("array", "object"):
                arguments[key] = json.loads(json.dumps(ast.literal_eval(value)))
    return ToolCall(name, arguments)


def _field(start: str, end: str, content: str, name: str = "{name}", given: str = "{content}", **how: Any) -> Any:
    """`start` and `end` are patterns around one call. `name` and `given` say where its name and arguments are."""
    call = {"type": "function", "function": {"name": name, "arguments": given}}
    return {"open_pattern": start, "close_pattern": end, "content": content, "content_args": how, "transform": call}


def _list_field(start: str, end: str, content: str) -> Any:
    return _field(start, end, content, given="{arguments}") | {"transform_each": True}


def _tagged_field(start: str, end: str, argument: str) -> Any:
    """Tags hold the text 12 and the number 12 alike, so the parser asks the tool's schema which is meant."""
    return _field(start, end, "xml-inline", tag_pattern=argument)


def _as_python_list(text: str) -> str:
    lines = text.strip().removeprefix("<function_calls>").removesuffix("</function_calls>").strip().split("\n")
    return f"<function_calls>[{','.join(lines)}]"


_NAME = r"(?P<name>[\w.:-]+)"
# An argument's text may spell the closing tag, so the tag counts only where a call or the reply ends.
_END_TAG = r"</tool_call>(?=\s*(?:<tool_call>|\Z))"
_DEEPSEEK = r"(?:<｜tool▁calls▁begin｜>)?<｜tool▁call▁begin｜>"
_END_DEEPSEEK = r"<｜tool▁call▁end｜>\s*(?:<｜tool▁calls▁end｜>)?"

# Qwen2.5 and Qwen3, and what the renderer gives a template that has no tools.
COMMON_FORMAT = CallFormat(
    "<tool_call>", _field("<tool_call>", _END_TAG, "json", "{content.name}", "{content.arguments}")
)
_BEFORE, _AFTER = f'<tool_call>\n{{"name": "{CallLayout.NAME}", "arguments": ', "}\n</tool_call>"
COMMON_LAYOUT = CallLayout(_BEFORE, _AFTER, f"{_AFTER}\n{_BEFORE}")
FORMATS = [
    COMMON_FORMAT,
    # Qwen3.5, Qwen3-Coder and Nemotron.
    CallFormat(
        "<tool_call>",
        _tagged_field(
            rf"<tool_call>\s*<function={_NAME}>",
            rf"</function>\s*{_END_TAG}",
            r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
        ),
    ),
    # GLM and Laguna.
    CallFormat(
        "<tool_call>",
        _tagged_field(
            rf"<tool_call>\s*{_NAME}(?=\s*(?:<arg_key>|</tool_call>))",
            _END_TAG,
            r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        ),
    ),
    # Llama 3.
    CallFormat(
        '{"name"',
        _field(rf'\{{"name":\s*"{_NAME}",\s*"(?:parameters|arguments)":', r'\}\s*(?:;\s*(?=\{"name")|\Z)', "json"),
    ),
    # Mistral, since and before its tokenizer's version 11.
    CallFormat(
        "[TOOL_CALLS]", _field(rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]", r"(?=\[TOOL_CALLS\])", "json")
    ),
    CallFormat("[TOOL_CALLS]", _list_field(r"\[TOOL_CALLS\]", r"(?=\[TOOL_CALLS\])", "json")),
    # Gemma 4.
    CallFormat(
        "<|tool_call>",
        _field(
            rf"<\|tool_call>call:{_NAME}", r"<tool_call\|>", "json", string_delims=[['<|"|>'] * 2], unquoted_keys=True
        ),
    ),
    # gpt-oss. Its template names the tool before the channel, and the model often does so after it.
    CallFormat(
        "<|end|>",
        _field(
            rf"(?:<\|end\|><\|start\|>assistant)?(?:<\|channel\|>\w+)?\s*to=functions\.{_NAME}.{{0,60}}?<\|message\|>",
            r"<\|call\|>",
            "json",
        ),
    ),
    # DeepSeek V3 and R1, V3.1, and V4.
    CallFormat(
        "<｜tool▁calls▁begin｜>",
        _field(rf"{_DEEPSEEK}function<｜tool▁sep｜>{_NAME}\n```json", rf"```{_END_DEEPSEEK}", "json"),
    ),
    CallFormat("<｜tool▁calls▁begin｜>", _field(rf"{_DEEPSEEK}{_NAME}<｜tool▁sep｜>", _END_DEEPSEEK, "json")),
    CallFormat(
        "<｜DSML｜",
        _field(
            rf'(?:<｜DSML｜ ?\w*calls>\s*)?<｜DSML｜ ?invoke name="{_NAME}">',
            r"</｜DSML｜ ?invoke>\s*(?:</｜DSML｜ ?\w*calls>)?",
            "xml-inline",
            tag_pattern=r'parameter name="(?P<key>[^"]+)" string="(?P<text>\w+)">(?P<value>.*?)</｜DSML｜ ?parameter>',
            value_parser_by={"group": "text", "parsers": {"false": {"name": "json"}}},
        ),
    ),
    # LFM2 and OLMo 3.
    CallFormat(
        "<|tool_call_start|>", _list_field(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", "python-call-list")
    ),
    CallFormat("<function_calls>", _list_field("<function_calls>", r"\Z", "python-call-list"), _as_python_list),
    # Inkling and Muse, where each call is a message of its own.
    CallFormat(
        "<|end_message|>",
        _field(
            r"(?:<\|end_message\|><\|message_model\|>)?[\w.:-]*<\|content_invoke_tool_json\|>",
            r"<\|end_message\|>(?:<\|message_model\|>)?",
            "json",
            "{content.name}",
            "{content.args}",
        ),
    ),
    CallFormat(
        "<|eom|>",
        _tagged_field(
            r"(?:<\|eom\|><\|start\|>assistant)?\s*to=[\w.:-]+<\|message\|><atem:function_calls>\s*"
            rf'<atem:invoke name="{_NAME}">',
            r"</atem:invoke>\s*</atem:function_calls>",
            r'<atem:parameter name="(?P<key>[^"]+)">(?P<value>.*?)</atem:parameter>',
        ),
        lambda text: text.removeprefix("to=commentary<|message|>"),
    ),
]
