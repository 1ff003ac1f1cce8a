"""Conversations, as OpenAI, ShareGPT and others write them, into canonical messages."""

from typing import Any

from tuneyard.data.names import plain
from tuneyard.data.problems import Kind, RowError, quote
from tuneyard.data.shapes.blocks import split_blocks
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
_FIELDS = frozenset(("role", "content", "tool_calls", "tool_call_id", "name", "reasoning_content", "weight"))
_FIELD_ALIASES = {
    **dict.fromkeys(_ROLE_KEYS[1:], "role"),
    **dict.fromkeys(("value", "text", "parts"), "content"),
    **dict.fromkeys(("reasoning", "thinking"), "reasoning_content"),
    **dict.fromkeys(("train", "training", "loss"), "weight"),
    _CALL: "tool_calls",
}
_EXCHANGES = (("user", "assistant"), ("human", "assistant"), ("human", "gpt"), ("input", "output"))
_EXAMPLE = '{"role": "user", "content": "…"}'


def is_messages(value: Any) -> bool:
    """Whether a value that could also be a JSON reply is a message, or a list of them."""
    first = value[0] if type(value) is list and value else value
    if type(first) is not dict:
        return False
    if "content" in first and type(first.get("role")) is str:
        return True
    turn = {plain(key): item for key, item in first.items()}
    has_content = any(key in turn for key in ("content", "value", "parts", "tool_calls", _CALL))
    role = next((turn[key] for key in _ROLE_KEYS if key in turn), None)
    return isinstance(role, str) and (has_content or "text" in turn) and ("role" in turn or plain(role) in _ROLES)


def read_messages(value: Any, column: str, notes: Notes) -> list[Turn]:
    if type(value) is not list:
        value = [value] if type(value) is dict else _as_list(value, column)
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
        turns += read_turn(turn, f"Message {len(turns) + 1} of {quote(column)}", notes)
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


def read_turn(given: Any, where: str, notes: Notes) -> list[Turn]:
    if type(given) is not dict:
        raise RowError(Kind.WRONG_TYPE, f"{where} is {kind_of(given)}. Write it as {_EXAMPLE}.")
    fields = given if given.keys() <= _FIELDS else _with_usual_keys(given, where)
    name, content, calls = fields.get("role"), fields.get("content"), fields.get("tool_calls")
    role = (_ROLES.get(name) or _ROLES.get(plain(name))) if type(name) is str else None
    if role is None:
        if is_blank(name):
            return _read_exchange(given, where, notes)
        shown = quote(as_text(name, where, []))
        raise RowError(Kind.ROLE, f"{where} has the unknown role {shown}. Use system, user, assistant or tool.")
    if type(content) is list and (turns := split_blocks(fields | {"role": role})):
        return [read for turn in turns for read in read_turn(turn, where, notes)]
    if role == _CALL:
        role, content, calls = "assistant", None, calls or content
    text = content if type(content) is str else "" if content is None else _read_content(content, role, where, notes)
    turn: Turn = {"role": role, "content": text}
    if calls and (calls := read_tool_calls(calls, where)):
        if role != "assistant":
            raise RowError(Kind.TOOLS, f"{where} has tool calls, which only the assistant can make. Correct its role.")
        turn["tool_calls"] = calls
    elif (not text or text.isspace()) and (role in ("user", "assistant") or content is None):
        raise RowError(Kind.MISSING, f"{where} ({role}) has no content. Fill it in, or remove the message.")
    for key in ("tool_call_id", "name", "reasoning_content"):
        if key in fields and not is_blank(value := fields[key]):
            turn[key] = value if type(value) is str else as_text(value, f"{where}'s {key}", notes)
    if "weight" in fields and not _is_trained(fields["weight"], where) and role == "assistant":
        turn["weight"] = 0
    if fields is not given:
        for key in sorted(fields.keys() - _FIELDS):
            check_nesting(fields[key], 4)
            notes.append((None, f"The messages' {quote(key)} is not used."))
    return [turn]


def _with_usual_keys(given: dict[str, Any], where: str) -> dict[str, Any]:
    """An alias gives way to the usual key. It then stays under its own name, and is reported as not used."""
    fields = {plain(key): value for key, value in given.items() if value is not None}
    if is_blank(fields.get("content")) and "refusal" in fields:
        fields["content"] = fields.pop("refusal")
    for alias, key in _FIELD_ALIASES.items():
        if alias in fields and key not in fields:
            fields[key] = join_parts(fields.pop(alias), where) if alias == "parts" else fields.pop(alias)
    return fields


def _read_exchange(given: dict[str, Any], where: str, notes: Notes) -> list[Turn]:
    """One object that holds both a user's turn and the reply."""
    fields = {plain(key): value for key, value in given.items() if not is_blank(value)}
    for user, assistant in _EXCHANGES:
        if fields.keys() - {"system"} == {user, assistant}:
            keys = {"system": "system", "user": user, "assistant": assistant}
            turns = [{"role": role, "content": fields[key]} for role, key in keys.items() if key in fields]
            return [read for turn in turns for read in read_turn(turn, where, notes)]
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
