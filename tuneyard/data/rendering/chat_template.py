"""A model's chat template, probed once and extended where it would refuse or drop part of a conversation.

The extensions are Jinja in front of the model's own template, not Python, so that the template saved with an
adapter gives the same prompts at inference as it did in training.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from jinja2 import Environment

from tuneyard.data.model.config import unusable_model
from tuneyard.data.rendering.findings import Finding, UnusableRowError
from tuneyard.data.rendering.image_formats import ImageFormat

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Messages = list[dict[str, Any]]
Tools = list[dict[str, Any]] | None
Options = dict[str, Any] | None
"""Variables for the template, such as `enable_thinking`."""


@dataclass(frozen=True)
class _Probe:
    """A conversation whose marked words must all come out of the template."""

    messages: Messages
    tools: Tools = None

    @property
    def words(self) -> list[str]:
        return [word for word in json.dumps([self.messages, self.tools]).split('"') if word.startswith("probe_")]


def _turns(*roles: str) -> Messages:
    return [{"role": role, "content": f"probe_{role}_{index}"} for index, role in enumerate(roles)]


def _tool_probe(description: str, calls: int = 1) -> _Probe:
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "Key"}}, "required": []}
    tool = {"type": "function", "function": {"name": "look", "description": description, "parameters": parameters}}
    made = [{"name": "look", "arguments": {"key": f"probe_argument_{index}"}} for index in range(calls)]
    reply = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": one} for one in made]}
    return _Probe([*_turns("user"), reply, *_turns(*["tool"] * calls)], [tool])


def image_parts(messages: Messages) -> list[dict[str, Any]]:
    return [
        part
        for message in messages
        if type(message.get("content")) is list
        for part in message["content"]
        if part["type"] == "image"
    ]


def texts_of(message: dict[str, Any]) -> list[str]:
    content = message.get("content") or ""
    return [part["text"] for part in content if part["type"] == "text"] if type(content) is list else [content]


def _uses_tools(messages: Messages, tools: Tools) -> bool:
    return bool(tools) or any(message["role"] == "tool" or message.get("tool_calls") for message in messages)


@dataclass(frozen=True)
class _Prelude:
    name: str
    probe: _Probe
    changes: Callable[[Messages, Tools], bool] = lambda messages, tools: False
    """Whether the model then reads anything else than its publisher would give it."""


_SIMPLEST = _Probe(_turns("user", "assistant", "user"))


# Each goes in front of those before it, and is kept only if it repairs its probe.
_PRELUDES = [
    _Prelude(
        "join_user_turns",
        _Probe(_turns("user", "user")),
        lambda messages, _: any(first["role"] == second["role"] == "user" for first, second in pairwise(messages)),
    ),
    _Prelude(
        "system_as_user",
        _Probe(_turns("system", "user", "assistant", "user")),
        lambda messages, _: any(message["role"] == "system" for message in messages),
    ),
    _Prelude(
        "late_system_as_user",
        _Probe(_turns("system", "user", "assistant", "system", "user")),
        lambda messages, _: any(message["role"] == "system" for message in messages[1:]),
    ),
    _Prelude("number_tool_calls", _tool_probe("Looks"), _uses_tools),
    _Prelude("arguments_as_text", _tool_probe("Looks")),
    _Prelude("list_tools", _tool_probe("probe_tool"), lambda _, tools: bool(tools)),
    _Prelude("tools_as_text", _tool_probe("probe_tool"), _uses_tools),
]


class ChatTemplate:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", opening_token: str, closing_token: str) -> None:
        """The two tokens start the text and end a reply in the plain template, where the model needs that."""
        self._tokenizer = tokenizer
        self.images: ImageFormat | None = None
        self.source = _single_source(tokenizer.chat_template)
        self._preludes: list[_Prelude] = []
        if self.source:
            self._extend(_Prelude("content_as_parts", _SIMPLEST))
            self._require_running(_SIMPLEST)
        self.is_plain = not self.source or not self._shows(self.source, _SIMPLEST)
        if self.is_plain:
            self.source = (
                _read("plain")
                .replace("opening_token", json.dumps(opening_token, ensure_ascii=False))
                .replace("closing_token", json.dumps(closing_token, ensure_ascii=False))
            )
        for prelude in _PRELUDES:
            self._extend(prelude)
        self.shows_parallel_calls = self._shows(self.source, _tool_probe("Looks", calls=2))

    def write(
        self, messages: Messages, tools: Tools = None, options: Options = None, *, as_prompt: bool = False
    ) -> str:
        if (parts := image_parts(messages)) and self.images is None:
            raise UnusableRowError("no_vision")
        text = self._apply(self.source, messages, tools, options, as_prompt)
        return self.images.spelled_in(text, parts) if parts and self.images else text

    def with_defaults(self, options: Options) -> str:
        """The source with `options` written into it. Whoever applies it can still give other values."""
        lines = [
            f"{{%- if {name} is not defined -%}}{{%- set {name} = {_literal(value)} -%}}{{%- endif -%}}\n"
            for name, value in (options or {}).items()
        ]
        heading = "{#- Added by Tuneyard: the options that the model was trained with. -#}\n"
        return "".join([heading, *lines, self.source]) if lines else self.source

    def variables(self) -> set[str]:
        """Every word of the template's code, and so also the options that it reads."""
        return {text for _, kind, text in Environment().lex(self.source) if kind == "name"}

    def changes(self, messages: Messages, tools: Tools) -> list[Finding]:
        """How this conversation differs from what the model's own template would have made of it."""
        findings = [Finding(prelude.name) for prelude in self._preludes if prelude.changes(messages, tools)]
        return [Finding("plain_template"), *findings] if self.is_plain else findings

    def _extend(self, prelude: _Prelude) -> None:
        extended = _read(prelude.name) + self.source
        if not self._shows(self.source, prelude.probe) and self._shows(extended, prelude.probe):
            self.source = extended
            self._preludes.append(prelude)

    def _apply(self, source: str, messages: Messages, tools: Tools, options: Options, as_prompt: bool) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
                tools=tools or None,  # type: ignore[arg-type]
                chat_template=source,
                add_generation_prompt=as_prompt,
                tokenize=False,
                **(options or {}),
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise UnusableRowError("template_refused", str(error)[:200].rstrip(".") or type(error).__name__) from error
        return str(text)

    def _require_running(self, probe: _Probe) -> None:
        """A model with a broken template was still trained on some format, and the plain one is not it."""
        try:
            self.write(probe.messages, as_prompt=True)
        except UnusableRowError as error:
            cause = error.finding.detail
            raise unusable_model(f"its chat template fails on a simple chat ({cause}). Repair the template.") from error

    def _shows(self, source: str, probe: _Probe) -> bool:
        try:
            text = self._apply(source, probe.messages, probe.tools, None, as_prompt=True)
        except UnusableRowError:
            return False
        return all(word in text for word in probe.words)


def _literal(value: Any) -> str:
    """Writes a value as Jinja reads it, which is JSON except for `none`."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _read(name: str) -> str:
    return (files("tuneyard.data.rendering") / "templates" / f"{name}.jinja").read_text(encoding="utf-8")


def _single_source(template: str | dict[str, str] | None) -> str:
    """Some models ship one template for chats with tools and another for the rest."""
    if not isinstance(template, dict):
        return template or ""
    default = template.get("default", "")
    if "tool_use" not in template:
        return default
    # Jinja drops a template's last newline, and the one after a block tag.
    with_tools, without = (source.removesuffix("\n") for source in (template["tool_use"], default))
    return "{% if tools %}\n" + with_tools + "{% else %}\n" + without + "{% endif %}"
