"""The parts of a message's content, as OpenAI, Anthropic, Gemini, Bedrock and LLaMA-Factory write them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tuneyard.data.files.json_values import as_json, check_nesting
from tuneyard.data.images.embedded import is_embedded
from tuneyard.data.reading.problems import Kind, RowError, quote
from tuneyard.data.shapes.column_names import plain
from tuneyard.data.shapes.content import Notes
from tuneyard.data.shapes.image_marks import mark, source_of
from tuneyard.data.shapes.loss_masks import is_mask

Fields = dict[str, Any]

# By a part's type or, where it has none, by its key. Names are in lower case with nothing between their words.
_KINDS = {
    name: kind
    for kind, spellings in {
        "text": "text inputtext outputtext refusal",
        "reasoning": "reasoning thinking think thought reasoningcontent",
        "call": "tooluse toolcall functioncall",
        "result": "toolresult toolresponse functionresponse functioncalloutput",
        "image": "image imageurl inputimage",
        "other": "audio audiourl inputaudio video videourl file inputfile document "
        "inlinedata filedata redactedthinking executablecode codeexecutionresult",
    }.items()
    for name in spellings.split()
}
_ROLES = {"reasoning": ("assistant",), "call": ("assistant",), "result": ("user", "tool")}
_TEXT_KEYS = ("text", "value", "content", "thinking", "reasoning", "thought", "refusal", "reasoningtext", "summary")
_RESULT_KEYS = ("content", "output", "response", "result", "value", "text")
_ID_KEYS = ("callid", "tooluseid", "toolcallid", "id")
# These say how to cache or check a part, and nothing that a model sees.
_SILENT_KEYS = frozenset(("thought", "thoughtsignature", "cachepoint", "cachecontrol"))
_TYPE = re.compile(r"[a-z][\w.-]*")
_CAMEL_CASE = re.compile(r"[a-z]+[A-Z]\w+")


@dataclass
class Parts:
    text: str = ""
    reasoning: list[str] = field(default_factory=list)
    calls: list[Any] = field(default_factory=list)
    results: list[Fields] = field(default_factory=list)
    """Tool results, each of which becomes a message of its own."""


def is_parts(value: Any, *, bare_text: bool = True, unknown: bool = False) -> bool:
    """Whether a value is parts, and not JSON to learn. `{"text": …}` and unknown types count only if asked for."""
    if type(value) is dict:
        return _KINDS.get(_squashed(value.get("type"))) == "text" and ("text" in value or "value" in value)
    for item in value if type(value) is list else ():
        if type(item) is dict and item.get("type") == "text":
            return True
        part = _fields(item)
        if type(name := part.get("type")) is str:
            if _squashed(name) in _KINDS or (unknown and _TYPE.fullmatch(name)):
                return True
        elif (keys := part.keys() - _SILENT_KEYS) == {"text"}:
            if bare_text or part.get("thought") is True:
                return True
        elif len(keys) == 1 and type(part[key := keys.pop()]) is dict:
            if key in _KINDS or (unknown and any(map(_CAMEL_CASE.fullmatch, item))):
                return True
        elif unknown and part and all(_KINDS.get(key) in ("text", "image", "other") for key in part):
            return True
    return False


def read_parts(value: Any, role: str, where: str, notes: Notes) -> Parts:
    parts, texts = Parts(), []
    for item in value if type(value) is list else [value]:
        # The usual part, of which a file may hold millions.
        if (
            type(item) is dict
            and type(text := item.get("text")) is str
            and len(item) == 1 + (item.get("type") == "text")
        ):
            texts.append(text)
            continue
        check_nesting(item, 5)
        for name, kind, body in _opened(item, where):
            if kind == "text":
                texts.append(_text(body, where))
            elif kind == "image" or (_squashed(name) == "inlinedata" and is_embedded(source_of(body))):
                if role == "assistant":
                    message = f"{where} has a part of type {quote(name)}, and a model writes only text."
                    raise RowError(Kind.NOT_TEXT, f"{message} Move the image to a message of the user.")
                texts.append(mark(source_of(body), notes))
            elif kind not in _ROLES:
                known = "only text, images, reasoning and tools are read"
                message = f"{where} has a part of type {quote(name)}, and {known}."
                raise RowError(Kind.NOT_TEXT, f"{message} Remove that part. Give JSON that is to be learnt as text.")
            elif role not in _ROLES[kind]:
                owner = f"which belongs in a message of the {_ROLES[kind][-1]}"
                raise RowError(Kind.ROLE, f"{where} has a part of type {quote(name)}, {owner}. Move it there.")
            elif kind == "reasoning":
                parts.reasoning.append(_text(body, where, "\n\n"))
            elif kind == "call":
                parts.calls.append(_call(body))
            else:
                parts.results.append(_result(body, where, notes))
    parts.text = "".join(texts)
    return parts


def role_of_item(item: Fields) -> str | None:
    """For an item of OpenAI's Responses API that stands among the messages, and has no role."""
    return _ROLES.get(_KINDS.get(_squashed(item.get("type")), ""), [None])[-1]


def _opened(item: Any, where: str) -> Iterator[tuple[str, str | None, Any]]:
    """The name, the kind and the body of each thing in a part."""
    if type(item) is not dict:
        yield "text", "text", item
        return
    part = _fields(item)
    if mask := next((key for key, value in item.items() if value is not None and is_mask(key, value)), None):
        message = f"{where} has a part with {quote(mask)}, but a reply is learnt whole or not at all."
        raise RowError(Kind.WRONG_TYPE, f"{message} Give the message a `weight` of 0 or 1 instead.")
    found = {name: item} if type(name := part.get("type")) is str else item
    for name, body in found.items():
        key = _squashed(name)
        if body is not None and (key not in _SILENT_KEYS or (key == "thought" and type(body) is not bool)):
            kind = _KINDS.get(key)
            if key == "json" and found is item:
                kind, body = "text", as_json(body)
            yield name, "reasoning" if kind == "text" and part.get("thought") is True else kind, body


def _text(body: Any, where: str, gap: str = "") -> str:
    if type(body) is dict:
        part = _fields(body)
        given = [part[key] for key in _TEXT_KEYS if type(part.get(key)) in (str, list, dict)]
        if given:
            return _text(next(filter(None, given), ""), where, gap)
    if type(body) is list:
        return gap.join(_text(item, where, gap) for item in body)
    if type(body) is not str:
        raise RowError(Kind.NOT_TEXT, f'{where} has a part with no text. Write {{"type": "text", "text": "…"}}.')
    return body


def _call(body: Any) -> Any:
    part = _fields(body)
    if not (name := part.get("name") or part.get("toolname")):
        inner = _first(part, ("value", "content", "text", "toolcall", "functioncall"))
        return body if inner is None else inner
    return body | {"name": name, "id": _first(part, _ID_KEYS)}


def _result(body: Any, where: str, notes: Notes) -> Fields:
    part = _fields(body)
    content = _first(part, _RESULT_KEYS) if part else body
    if type(content) is list and (is_parts(content) or all(_fields(item).keys() == {"json"} for item in content)):
        content = read_parts(content, "result", where, notes).text
    elif type(content) is not str:
        content = "" if content is None else as_json(content)
    name = _first(part, ("name", "toolname"))
    return {"role": "tool", "content": content, "tool_call_id": _first(part, _ID_KEYS), "name": name}


def _first(part: Fields, keys: tuple[str, ...]) -> Any:
    return next((part[key] for key in keys if key in part), None)


def _fields(item: Any) -> Fields:
    return {_squashed(key): value for key, value in item.items() if value is not None} if type(item) is dict else {}


def _squashed(name: Any) -> str:
    return plain(name).replace("_", "") if type(name) is str else ""
