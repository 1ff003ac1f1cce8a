"""Conversations, as OpenAI, ShareGPT and others write them, into canonical messages."""

from collections.abc import Collection
from typing import Any

from tuneyard.data.files.json_values import check_nesting, embedded, kind_of
from tuneyard.data.reading.problems import Kind, QuestionError, RowError, quote
from tuneyard.data.shapes import column_names
from tuneyard.data.shapes.cells import is_empty, is_prose, text_of
from tuneyard.data.shapes.column_names import plain
from tuneyard.data.shapes.content import Notes, as_text, is_blank
from tuneyard.data.shapes.image_marks import mark, place, sources_of
from tuneyard.data.shapes.loss_masks import is_mask, is_trained
from tuneyard.data.shapes.parts import is_parts, read_parts, role_of_item
from tuneyard.data.shapes.tags import split_thinking, tagged
from tuneyard.data.shapes.tools import read_tool_calls

Turn = dict[str, Any]

TAGS_KEPT = None, "Some replies keep <tool_call> tags as text, and are learnt in that form whatever the model."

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
# In the order of a canonical message.
_FIELDS = dict.fromkeys(("role", "content", "tool_calls", "tool_call_id", "name", "reasoning_content", "weight")).keys()
_FIELD_ALIASES = {
    **dict.fromkeys(_ROLE_KEYS[1:], "role"),
    **dict.fromkeys(("value", "text", "parts"), "content"),
    **dict.fromkeys(column_names.REASONING[1:], "reasoning_content"),
    **dict.fromkeys((_CALL, "function_calls", "tool_call"), "tool_calls"),
    "call_id": "tool_call_id",
}
_USUAL_KEYS = {key.replace("_", ""): key for key in (*_FIELDS, *_FIELD_ALIASES, "refusal", "channel")}
# Text under one of these is more likely a piece of the conversation than a note on it.
_MORE_TEXT = frozenset(
    (
        *column_names.INPUT,
        *column_names.CONTEXT,
        *column_names.BODY,
        *column_names.REASONING,
        "rationale",
        "reasoning_details",
        "analysis",
    )
)
_EXCHANGES = (("user", "assistant"), ("human", "assistant"), ("human", "gpt"), ("input", "output"))
_EXAMPLE = '{"role": "user", "content": "…"}'


def is_messages(value: Any) -> bool:
    """Whether a value that could also be a JSON reply is a message, or a list of them."""
    first = value[0] if type(value) is list and value else value
    if type(first) is not dict:
        return False
    if "content" in first and type(first.get("role")) is str:
        return True
    if type(value) is list and role_of_item(first):
        return type(value[-1]) is dict and "role" in value[-1]
    turn = {plain(key): item for key, item in first.items()}
    has_content = any(key in turn for key in ("content", "value", "parts", "tool_calls", _CALL))
    role = next((turn[key] for key in _ROLE_KEYS if key in turn), None)
    return isinstance(role, str) and (has_content or "text" in turn) and ("role" in turn or plain(role) in _ROLES)


def read_messages(value: Any, column: str, notes: Notes, ignore: Collection[str] = ()) -> list[Turn]:
    if type(value) is not list:
        value = [value] if type(value) is dict else _as_list(value, column)
    turns: list[Turn] = []
    in_pieces = False
    for turn in value:
        # Nearly every turn is just a role and a text, and this loop is where validation spends its time.
        try:
            if "role" in turn:
                role, content = _PLAIN_ROLES[turn["role"]], turn["content"]
            else:
                role, content = _PLAIN_ROLES[turn["from"]], turn["value"]
            # A text that ends with a tag needs a closer look.
            if len(turn) == 2 and content.rstrip()[-1] != ">":
                turns.append({"role": role, "content": content})
                continue
            is_result = role == "tool" and len(turn) == 3 and not ignore
            if is_result and content.rstrip()[-1] != ">" and turn["tool_call_id"].strip():
                turns.append({"role": role, "content": content, "tool_call_id": turn["tool_call_id"]})
                continue
        except (LookupError, TypeError, AttributeError):
            pass
        read = read_turn(turn, f"Message {len(turns) + 1} of {quote(column)}", notes, ignore)
        if read[0]["role"] == "assistant" and (
            "tool_calls" not in read[0] or (turns and turns[-1]["role"] == "assistant")
        ):
            in_pieces = True
        turns += read
    if not turns:
        raise RowError(Kind.MISSING, f"{quote(column)} holds no messages. Fill it in, or remove the row.")
    return join_replies(turns) if in_pieces else turns


def join_replies(turns: list[Turn]) -> list[Turn]:
    """Thinking, text and calls that stand in turns of their own are one reply. Apart, each would teach a stop."""
    # From the end, since it is a call that takes in what stands before it.
    runs: list[list[Turn]] = []
    has_call = False
    for turn in reversed(turns):
        is_piece = runs and turn["role"] == runs[-1][-1]["role"] == "assistant" and (has_call or _only_thinks(turn))
        if is_piece and ("weight" in turn) == ("weight" in runs[-1][-1]):
            runs[-1].append(turn)
        elif is_piece and ("weight" not in turn or (has_call and _only_thinks(turn))):
            message = "Two turns that make one reply differ in weight, but a reply is learnt whole or not at all."
            raise RowError(Kind.WRONG_TYPE, f"{message} Give both the same weight.")
        else:
            runs.append([turn])
            has_call = False
        has_call |= "tool_calls" in turn
    joined = [_one_reply(run[::-1]) if run[1:] else run[0] for run in reversed(runs)]
    for turn in joined:
        if not turn["content"] and turn["role"] == "assistant" and "tool_calls" not in turn:
            raise RowError(Kind.MISSING, "A reply has no content, or only reasoning. Fill it in, or remove it.")
    return joined


def _only_thinks(turn: Turn) -> bool:
    return "tool_calls" not in turn and not split_thinking(turn["content"])[1]


def _one_reply(turns: list[Turn]) -> Turn:
    calls = [call for turn in turns for call in turn.get("tool_calls", ())]
    reply = {key: value for turn in turns for key, value in turn.items()}
    stays_inline = not calls and "reasoning_content" not in reply
    texts, thoughts = [], []
    for turn in turns:
        inline, text = ("", turn["content"]) if stays_inline else split_thinking(turn["content"])
        texts.append(text)
        thoughts += [turn.get("reasoning_content", ""), inline]
    fields = {"content": "\n\n".join(filter(None, texts)), "reasoning_content": "\n\n".join(filter(None, thoughts))}
    reply |= fields | {"tool_calls": calls}
    return {key: reply[key] for key in _FIELDS if reply.get(key) not in (None, "", []) or key == "content"}


def read_history(value: Any, column: str, notes: Notes, ignore: Collection[str]) -> list[Turn]:
    """Alpaca's earlier exchanges, as [prompt, reply] pairs or as messages."""
    turns = []
    for item in _as_list(value, column):
        if isinstance(item, list) and len(item) == 2:
            turns += [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
        elif isinstance(item, dict):
            turns.append(item)
        else:
            raise RowError(Kind.WRONG_TYPE, f'{quote(column)} must be a list of pairs: [["prompt", "reply"], …].')
    return read_messages(turns, column, notes, ignore) if turns else []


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


def read_turn(given: Any, where: str, notes: Notes, ignore: Collection[str] = ()) -> list[Turn]:
    """One message may give several turns, as a user's does that holds tools' results."""
    if type(given) is not dict:
        raise RowError(Kind.WRONG_TYPE, f"{where} is {kind_of(given)}. Write it as {_EXAMPLE}.")
    if ignore:
        given = {key: value for key, value in given.items() if plain(key) not in ignore or _is_essential(key)}
    fields = given if given.keys() <= _FIELDS else _with_usual_keys(given)
    name, content, calls = fields.get("role"), fields.get("content"), fields.get("tool_calls")
    role = (_ROLES.get(name) or _ROLES.get(plain(name))) if type(name) is str else None
    if role is None:
        if is_blank(name):
            return _read_without_role(given, where, notes)
        shown = quote(as_text(name, where, []))
        raise RowError(Kind.ROLE, f"{where} has the unknown role {shown}. Use system, user, assistant or tool.")
    results: list[Turn] = []
    if role == _CALL:
        role, fields = "assistant", _with_call_as_content(fields)
        content, calls = "", fields["tool_calls"]
    elif (
        type(content) is not str
        and content is not None
        and (_holds_parts(content, role) or column_names.find("parts", given))
    ):
        fields, results = _with_parts_read(fields, role, where, notes)
        content, calls = fields["content"], fields["tool_calls"]
        if results and is_blank(content):
            return results
    text = content if type(content) is str else as_text(content, where, notes)
    turn: Turn = {"role": role, "content": text}
    if calls and (calls := read_tool_calls(calls, where)):
        if role != "assistant":
            raise RowError(Kind.TOOLS, f"{where} has tool calls, which only the assistant can make. Correct its role.")
        turn["tool_calls"] = calls
    elif (not text or text.isspace()) and (role in ("user", "assistant") or content is None):
        # Reasoning alone is joined with the turn that follows.
        if role != "assistant" or fields.get("reasoning_content") is None:
            raise RowError(Kind.MISSING, f"{where} ({role}) has no content. Fill it in, or remove the message.")
        turn["content"] = ""
    for key in ("tool_call_id", "name", "reasoning_content"):
        if key in fields and not is_blank(value := fields[key]):
            turn[key] = value if type(value) is str else as_text(value, f"{where}'s {key}", notes)
    if "weight" in fields and role == "assistant" and not is_trained("weight", fields["weight"], where):
        turn["weight"] = 0
    if fields is not given:
        _read_other_keys(fields, turn, where, notes)
    if "</tool_" in text:
        if role == "tool" and (inner := tagged(text, "tool_response")):
            # The template writes these tags itself.
            return [*results, *(turn | {"content": result} for result in inner)]
        if role == "assistant" and "</tool_call>" in text:
            notes.append(TAGS_KEPT)
    return [*results, turn] if results else [turn]


def _is_essential(key: str) -> bool:
    """A message key that is read even if `ignore` names it, since an ignored column may share its name."""
    return _FIELD_ALIASES.get(plain(key), plain(key)) in ("role", "content")


def _with_usual_keys(given: dict[str, Any]) -> dict[str, Any]:
    """Renames keys to the usual ones. If both are there, the alias keeps its own name."""
    fields = {
        _USUAL_KEYS.get(plain(key).replace("_", ""), key): value for key, value in given.items() if value is not None
    }
    if is_blank(fields.get("content")) and "refusal" in fields:
        fields["content"] = fields.pop("refusal")
    for alias in sorted(fields.keys() & _FIELD_ALIASES.keys()):
        key = _FIELD_ALIASES[alias]
        if fields.get(key) in (None, "", []) and (key != "reasoning_content" or type(fields[alias]) is str):
            fields[key] = fields.pop(alias)
    # OpenAI's Harmony writes reasoning as a message of its own.
    if fields.get("channel") == "analysis" and "content" in fields:
        fields["content"] = [{"type": "reasoning", "content": fields["content"]}]
    return fields


def _holds_parts(content: Any, role: str) -> bool:
    if role in ("system", "user") and type(content) is list and all(type(item) is str for item in content):
        return True
    return is_parts(content, unknown=role != "tool") or (role != "tool" and content == [])


def _with_parts_read(fields: Turn, role: str, where: str, notes: Notes) -> tuple[Turn, list[Turn]]:
    parts = read_parts(fields["content"], role, where, notes)
    read = fields | {"content": parts.text, "tool_calls": fields.get("tool_calls")}
    for key, value in (("tool_calls", parts.calls), ("reasoning_content", "\n\n".join(filter(None, parts.reasoning)))):
        if value and fields.get(key) and fields[key] != value:
            raise RowError(Kind.NOT_TEXT, f"{where} has {quote(key)} both among its parts and beside them. Keep one.")
        if value or (key == "reasoning_content" and parts.reasoning and not fields.get(key)):
            read[key] = value
    named = {key: fields[key] for key in ("tool_call_id", "name") if role == "tool" and key in fields}
    return read, [turn for result in parts.results for turn in read_turn(named | result, where, notes)]


def _with_call_as_content(fields: Turn) -> Turn:
    """LLaMA-Factory lets reasoning come before the call, and tags stand around it."""
    calls = fields.get("tool_calls") or fields.get("content")
    if type(calls) is str and "<" in calls:
        reasoning, calls = split_thinking(calls)
        calls = tagged(calls, "tool_call") or calls
        if reasoning:
            fields = fields | {"reasoning_content": reasoning}
    return fields | {"tool_calls": calls}


def _read_other_keys(fields: Turn, turn: Turn, where: str, notes: Notes) -> None:
    for key in sorted(fields.keys() - _FIELDS):
        check_nesting(value := fields[key], 4)
        if turn["role"] == "assistant" and (trained := is_trained(key, value, where)) is not None:
            if not trained:
                turn["weight"] = 0
        elif column_names.is_image(key) and turn["role"] == "user" and (sources := sources_of(value)):
            # As Ollama has them.
            place("".join(mark(source, notes) for source in sources), [turn], notes)
        elif (column_names.is_media(key) or plain(key) in ("attachments", "files")) and not is_empty(value):
            message = f"{where} has {quote(key)}, and only text and a user's images are read. Remove the row, or add"
            raise RowError(Kind.NOT_TEXT, f"{message} {quote(key)} to the read option `ignore`.")
        elif plain(key) in _MORE_TEXT and is_prose(value) and text_of(value) not in text_of(turn):
            doubt = f"{where} has text under {quote(key)}, which the model would not see."
            raise QuestionError(f"{doubt} Move it into `content` or `reasoning_content`.", key)
        elif not is_mask(key, value):
            notes.append((None, f"The messages' {quote(key)} is not used."))


def _read_without_role(given: dict[str, Any], where: str, notes: Notes) -> list[Turn]:
    """An item of OpenAI's Responses API, or one object that holds both a user's turn and the reply."""
    if role := role_of_item(given):
        return read_turn({"role": role, "content": [given]}, where, notes)
    fields = {plain(key): value for key, value in given.items() if not is_blank(value)}
    for user, assistant in _EXCHANGES:
        if fields.keys() - {"system", "source"} == {user, assistant}:
            keys = {"system": "system", "user": user, "assistant": assistant}
            turns = [{"role": role, "content": fields[key]} for role, key in keys.items() if key in fields]
            return [read for turn in turns for read in read_turn(turn, where, notes)]
    raise RowError(Kind.ROLE, f"{where} has no role. Write it as {_EXAMPLE}.")
