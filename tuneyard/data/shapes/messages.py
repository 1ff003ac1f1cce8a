"""Conversations, as OpenAI, ShareGPT and others write them, into canonical messages."""

from typing import Any

from tuneyard.data.names import plain
from tuneyard.data.problems import Kind, RowError, quote
from tuneyard.data.shapes.content import Notes, as_text, is_blank, is_parts, join_parts
from tuneyard.data.shapes.tools import read_tool_calls
from tuneyard.data.values import Number, check_nesting, embedded, kind_of

Turn = dict[str, Any]

_CALL = "function_call"
_ROLES = {
    alias: role
    for role, aliases in {
        "system": ("system", "developer"),
        "user": ("user", "human", "prompter"),
        "assistant": ("assistant", "gpt", "chatgpt", "bot", "chatbot", "model", "ai", "bard", "bing"),
        "tool": ("tool", "observation", "function", "function_response", "tool_response", "tool_result", "ipython"),
        _CALL: (_CALL, "tool_call"),
    }.items()
    for alias in aliases
}
_PLAIN_ROLES = {alias: role for alias, role in _ROLES.items() if role != _CALL}
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_WEIGHT_KEYS = ("weight", "train", "loss")
_EXCHANGES = (("user", "assistant"), ("human", "assistant"), ("human", "gpt"), ("input", "output"))
_EXAMPLE = '{"role": "user", "content": "…"}'


def is_messages(value: Any) -> bool:
    """Whether a value that could also be a JSON reply is a message, or a list of them."""
    first = value[0] if type(value) is list and value else value
    if type(first) is not dict:
        return False
    turn = {plain(key): item for key, item in first.items()}
    has_content = any(key in turn for key in ("content", "value", "parts", "tool_calls", _CALL))
    role = next((turn[key] for key in _ROLE_KEYS if key in turn), None)
    return isinstance(role, str) and (has_content or "text" in turn) and ("role" in turn or plain(role) in _ROLES)


def read_messages(value: Any, column: str, notes: Notes) -> list[Turn]:
    if type(value) is not list:
        value = _as_list(value, column)
    turns: list[Turn] = []
    for turn in value:
        # Nearly every turn is just a role and a text, and this loop is where validation spends its time.
        try:
            if "role" in turn:
                role, content = _PLAIN_ROLES[turn["role"]], turn["content"]
            else:
                role, content = _PLAIN_ROLES[turn["from"]], turn["value"]
            if len(turn) == 2 and type(content) is str and content and not content.isspace():
                turns.append({"role": role, "content": content})
                continue
        except (KeyError, TypeError):
            pass
        turns += _read_turn(turn, f"Message {len(turns) + 1} of {quote(column)}", notes)
    if not turns:
        raise RowError(Kind.MISSING, f"{quote(column)} holds no messages. Fill it in, or remove the row.")
    return turns


def read_history(value: Any, column: str, notes: Notes) -> list[Turn]:
    """Alpaca's earlier exchanges, as [prompt, reply] pairs or as messages."""
    turns = []
    for item in _as_list(value, column):
        if isinstance(item, list) and len(item) == 2:
            turns += [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
        elif isinstance(item, dict):
            turns.append(item)
        else:
            raise RowError(Kind.WRONG_TYPE, f'{quote(column)} must be a list of pairs: [["prompt", "reply"], …].')
    return read_messages(turns, column, notes) if turns else []


def _as_list(value: Any, column: str) -> list[Any]:
    if is_blank(value):
        return []
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            value = embedded(value)
        except ValueError as error:
            raise RowError(Kind.SYNTAX, f"{quote(column)} is not valid JSON: {error}. Correct it.") from None
    if not isinstance(value, dict | list):
        raise RowError(Kind.WRONG_TYPE, f"{quote(column)} is {kind_of(value)}. Give a list such as [{_EXAMPLE}].")
    return value if isinstance(value, list) else [value]


def _read_turn(given: Any, where: str, notes: Notes) -> list[Turn]:
    if not isinstance(given, dict):
        raise RowError(Kind.WRONG_TYPE, f"{where} is {kind_of(given)}. Write it as {_EXAMPLE}.")
    fields = {plain(key): value for key, value in given.items() if value is not None}
    name = _take(fields, _ROLE_KEYS)
    if is_blank(name):
        return _read_exchange(fields, where, notes)
    role = _ROLES.get(plain(name)) if isinstance(name, str) else None
    if role is None:
        shown = quote(name if isinstance(name, str) else as_text(name, where, []))
        raise RowError(Kind.ROLE, f"{where} has the unknown role {shown}. Use system, user, assistant or tool.")
    if "parts" in fields and "content" not in fields:
        fields["content"] = join_parts(fields.pop("parts"), where)
    content = _take(fields, _CONTENT_KEYS)
    calls = _take(fields, ("tool_calls", _CALL))
    if role == _CALL:
        role, content, calls = "assistant", None, content
    turn = {"role": role, "content": _read_content(content, role, where, notes)}
    if calls := read_tool_calls(calls, where):
        if role != "assistant":
            raise RowError(Kind.TOOLS, f"{where} has tool calls, which only the assistant can make. Correct its role.")
        turn["tool_calls"] = calls
    elif is_blank(turn["content"]) and (role in ("user", "assistant") or content is None):
        raise RowError(Kind.MISSING, f"{where} ({role}) has no content. Fill it in, or remove the message.")
    for key, aliases in (("tool_call_id", ()), ("name", ()), ("reasoning_content", _REASONING_KEYS)):
        if not is_blank(value := _take(fields, aliases or (key,))):
            turn[key] = as_text(value, f"{where}'s {key}", notes)
    if not _is_trained(_take(fields, _WEIGHT_KEYS), where) and role == "assistant":
        turn["weight"] = 0
    for key, value in fields.items():
        check_nesting(value, 4)
        notes.append((None, f"The messages' {quote(key)} is not used."))
    return [turn]


def _read_exchange(fields: dict[str, Any], where: str, notes: Notes) -> list[Turn]:
    for user, assistant in _EXCHANGES:
        if user in fields and assistant in fields and fields.keys() <= {"system", user, assistant}:
            parts = [("system", fields.get("system")), ("user", fields[user]), ("assistant", fields[assistant])]
            turns = [{"role": role, "content": text} for role, text in parts if role != "system" or not is_blank(text)]
            return [read for turn in turns for read in _read_turn(turn, where, notes)]
    raise RowError(Kind.ROLE, f"{where} has no role. Write it as {_EXAMPLE}.")


def _read_content(content: Any, role: str, where: str, notes: Notes) -> str:
    if isinstance(content, dict | list):
        if is_parts(content) or (role != "tool" and content == []):
            return join_parts(content, where)
        if role in ("system", "user") and isinstance(content, list) and all(type(item) is str for item in content):
            return join_parts(content, where)
    return as_text(content, where, notes)


def _is_trained(weight: Any, where: str) -> bool:
    if isinstance(weight, Number):
        weight = float(weight.text)
    if weight is None or weight in (1, "1"):
        return True
    if weight in (0, "0"):
        return False
    raise RowError(Kind.WRONG_TYPE, f"{where} has a weight other than 0 or 1. Use 0 to leave a reply untrained.")


def _take(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields.pop(key) for key in keys if key in fields), None)
