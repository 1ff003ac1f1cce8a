"""JSON values that keep the spelling of their numbers: 1.50 stays 1.50."""

import ast
import json
import math
import re
import warnings
from dataclasses import dataclass
from typing import Any

import orjson

from tuneyard.common.sizes import size_text
from tuneyard.data.files import limits
from tuneyard.data.images.embedded import is_embedded
from tuneyard.data.reading.problems import Kind, RowError, quote


@dataclass(frozen=True, slots=True)
class Number:
    """A number as the file wrote it. A `float` in a record comes from the fast parser, which forgets that."""

    text: str


class InexactNumberError(Exception):
    """A number's spelling is needed, so its record must be parsed again, exactly."""


def _integer(text: str) -> int | Number:
    return int(text) if len(text) < 19 and text != "-0" else Number(text)


def _constant(text: str) -> str | None:
    # pandas writes NaN for a missing value.
    return None if text == "NaN" else text


def exact_decoder(**options: Any) -> json.JSONDecoder:
    return json.JSONDecoder(parse_float=Number, parse_int=_integer, parse_constant=_constant, strict=False, **options)


EXACT = exact_decoder()
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|\}\s++(?=\{)""")
_PLAIN = frozenset((str, int, bool, type(None)))


def too_deep() -> RowError:
    return RowError(Kind.TOO_LARGE, f"The row is nested more than {limits.MAX_NESTING} levels deep. Flatten it.")


def too_large() -> RowError:
    size = size_text(limits.MAX_ROW_BYTES)
    return RowError(Kind.TOO_LARGE, f"The row is larger than the limit of {size}. Shorten it, or split it up.")


def check_nesting(value: Any, depth: int = 1) -> None:
    if type(value) is dict:
        value = value.values()
    elif type(value) is not list:
        return
    if depth > limits.MAX_NESTING:
        raise too_deep()
    for item in value:
        if type(item) is dict or type(item) is list:
            check_nesting(item, depth + 1)


def carried(value: Any, depth: int = 2, *, sort: bool = False) -> Any:
    """A value that goes into a canonical row as it is, such as a tool's arguments."""
    kind = type(value)
    if kind is dict or kind is list:
        if depth > limits.MAX_NESTING:
            raise too_deep()
        if kind is list:
            return [item if type(item) in _PLAIN else carried(item, depth + 1, sort=sort) for item in value]
        items = sorted(value.items()) if sort else value.items()
        return {key: item if type(item) in _PLAIN else carried(item, depth + 1, sort=sort) for key, item in items}
    if kind is float:
        raise InexactNumberError
    if kind is Number:
        # Whoever reads the rows would refuse a number that no float can hold.
        return orjson.Fragment(value.text) if math.isfinite(float(value.text)) else value.text
    return value


def as_json(value: Any, depth: int = 2) -> str:
    if isinstance(value, dict | list) and depth > limits.MAX_NESTING:
        raise too_deep()
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_json(key)}: {as_json(item, depth + 1)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(as_json(item, depth + 1) for item in value) + "]"
    if isinstance(value, Number):
        return value.text
    if type(value) is float:
        raise InexactNumberError
    return str(value) if type(value) is int else json.dumps(value, ensure_ascii=False)


def embedded(text: str) -> Any:
    """The JSON in a string, or the Python literal that pandas writes into a cell. Raises ValueError."""
    try:
        value = EXACT.decode(text)
        if len(text) <= 2 * limits.MAX_NESTING:
            return value
    except RecursionError:
        raise too_deep() from None
    except json.JSONDecodeError as error:
        try:
            # A syntax tree takes hundreds of times the memory of its text.
            if len(text) > 200_000:
                raise ValueError from None
            with warnings.catch_warnings(action="ignore"):
                value = EXACT.decode(json.dumps(ast.literal_eval(_with_commas(text.strip()))))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, OverflowError):
            raise ValueError(f"{error.msg.removesuffix(' at').lower()} near {near(text, error.pos)}") from None
    check_nesting(value)
    return value


def _with_commas(text: str) -> str:
    """numpy prints an array of objects with no commas between them, and `Dataset.to_csv` saves that."""
    if not text.startswith("[{'"):
        return text
    return _STRING_OR_GAP.sub(lambda match: match[1] or "}, ", text)


def near(text: str, position: int) -> str:
    return quote(text[max(0, position - 20) : position + 20].strip())


def kind_of(value: Any) -> str:
    words = {dict: "an object", list: "a list", str: "text", bool: "true or false", type(None): "null"}
    return words.get(type(value), "a number")


def for_display(value: Any) -> Any:
    """Plain JSON. A number that a browser would respell becomes text."""
    if isinstance(value, dict):
        return {for_display(key): for_display(item) for key, item in value.items()}
    if isinstance(value, list):
        return [for_display(item) for item in value]
    if isinstance(value, str):
        return f"{value[:40]}…" if is_embedded(value) else value.encode(errors="replace").decode()
    if isinstance(value, Number):
        return float(value.text) if repr(float(value.text)) == value.text else value.text
    return value
