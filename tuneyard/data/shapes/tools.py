"""Tool definitions and tool calls, in OpenAI's form with the arguments decoded."""

from functools import lru_cache
from typing import Any

from tuneyard.data.names import plain
from tuneyard.data.problems import Kind, RowError, quote
from tuneyard.data.shapes.content import is_blank
from tuneyard.data.values import as_json, carried, embedded, kind_of

_DEFINITION_KEYS = ("name", "description", "parameters")


def read_tools(value: Any) -> list[dict[str, Any]]:
    # Files tend to repeat the same few definitions on every row.
    if type(value) is str and len(value) < 20_000:
        return _read_tools_text(value)
    return _read_tools(value)


def _read_tools(value: Any) -> list[dict[str, Any]]:
    tools = []
    for tool in _listed(value, "The list of tools"):
        function = _function_in(tool, "A tool")
        if "input_schema" in function:
            function.setdefault("parameters", function.pop("input_schema"))
        if isinstance(function.get("parameters"), str):
            function["parameters"] = _decoded(function["parameters"], "A tool's parameters")
        known = {key: function.pop(key) for key in _DEFINITION_KEYS if key in function}
        function.pop("type", None)
        tools.append({"type": "function", "function": carried(known | function, 4)})
    return tools


_read_tools_text = lru_cache(maxsize=256)(_read_tools)


def read_tool_calls(value: Any, where: str) -> list[dict[str, Any]]:
    calls = []
    for given in _listed(value, f"{where}'s tool call"):
        function = _function_in(given, f"{where}'s tool call")
        arguments = next((function[key] for key in ("arguments", "parameters", "args", "input") if key in function), "")
        what = f"{where}: the arguments value of {quote(function['name'])}"
        arguments = {} if is_blank(arguments) else _decoded(arguments, what)
        # Some exports encode the arguments twice.
        if isinstance(arguments, str) and arguments.startswith("{"):
            arguments = _decoded(arguments, what)
        if not isinstance(arguments, dict):
            raise RowError(Kind.TOOLS, f'{what} is {kind_of(arguments)}. Give an object, such as {{"city": "Oslo"}}.')
        call: dict[str, Any] = {"type": "function"}
        if not is_blank(identifier := _with_plain_keys(given).get("id")):
            call["id"] = identifier if isinstance(identifier, str) else as_json(identifier)
        call["function"] = {"name": function["name"], "arguments": carried(arguments, 7)}
        calls.append(call)
    return calls


def _listed(value: Any, what: str) -> list[Any]:
    value = None if is_blank(value) else _decoded(value, what)
    return [] if value is None else [_decoded(item, what) for item in value] if isinstance(value, list) else [value]


def _decoded(value: Any, what: str) -> Any:
    try:
        return embedded(value) if isinstance(value, str) else value
    except ValueError as error:
        raise RowError(Kind.TOOLS, f"{what} is not valid JSON: {error}. Correct it.") from None


def _function_in(value: Any, what: str) -> dict[str, Any]:
    function = _with_plain_keys(value)
    if isinstance(function.get("function"), dict):
        function = _with_plain_keys(function["function"])
    if not isinstance(function.get("name"), str) or not function["name"].strip():
        example = '{"type": "function", "function": {"name": "…"}}'
        raise RowError(Kind.TOOLS, f"{what} names no function. Write it as {example}.")
    return function


def _with_plain_keys(value: Any) -> dict[str, Any]:
    return {plain(key): item for key, item in value.items() if item is not None} if isinstance(value, dict) else {}
