"""Tells the kind of a file by its content. Its name is never looked at."""

import json
import re
from typing import BinaryIO

from tuneyard.data import limits, names
from tuneyard.data.containers.base import Container, Reading
from tuneyard.data.containers.delimited import Delimited
from tuneyard.data.containers.json_lines import JsonLines
from tuneyard.data.containers.json_stream import WRAPPER_START, JsonStream
from tuneyard.data.containers.text import CHUNK_BYTES, Text
from tuneyard.data.problems import FileError
from tuneyard.data.shapes.messages import is_messages
from tuneyard.spec.sizes import size_text

_PREAMBLE = re.compile(r"(?:[\s\ufeff\x1e]++|(?://|#|```)[^\r\n]*+)*+")
_ARRAY_START = re.compile(r"""\[\s*+(?:[\[\]{"'/#]|$|(?:[-\d.]++|null|true|false)\s*+[,\]])""")
_OBJECT_START = re.compile(r"""\{\s*+(?:["'“}]|\w++\s*+:|$)""")
_ENCODED_TWICE = re.compile(r'"\{\\"[^\r\n]*\}"(?:[\r\n]|$)')
# Only a value's extent matters here, and `int` refuses very long numbers.
_STRICT = json.JSONDecoder(parse_int=str)


def open_container(file: BinaryIO, reading: Reading) -> Container:
    if reading.path.stat().st_size > limits.MAX_FILE_BYTES:
        limit = size_text(limits.MAX_FILE_BYTES)
        raise FileError(f"The file is larger than the limit of {limit}. Split it; a job can mix several datasets.")
    start = file.read(5)
    file.seek(0)
    # The two libraries take longer to import than most text files take to read.
    if start.startswith(b"PAR1") and start[4:] < b" ":
        from tuneyard.data.containers.parquet import Parquet

        return Parquet(file, reading)
    if start.startswith(b"PK\x03\x04"):
        from tuneyard.data.containers.xlsx import Workbook

        return Workbook(file, reading)
    return _text_container(Text(file, reading))


def _text_container(text: Text) -> Container:
    head = _content(text.head())
    if _OBJECT_START.match(head):
        if _wraps_the_rows(head):
            return JsonStream(text, wrapped=True)
        if len(_lines(head)) < 3:
            head = _content(text.head(8 * CHUNK_BYTES))
        return JsonStream(text) if _spans_lines(head) else JsonLines(text)
    if _ARRAY_START.match(head):
        return JsonLines(text) if _first_list_is_a_row(_lines(head)) else JsonStream(text)
    if _ENCODED_TWICE.match(head):
        return JsonLines(text)
    if not text.head().strip() or (text.reading.options.delimiter is None and _is_one_a_line(_lines(head)[1:])):
        return JsonLines(text)
    return Delimited(text)


def _content(head: bytes) -> str:
    text = head.decode(errors="surrogateescape")
    preamble = _PREAMBLE.match(text)
    return text[preamble.end() if preamble else 0 :]


def _lines(head: str) -> list[str]:
    return [line for line in re.split(r"[\r\n]+", head, maxsplit=200)[:200] if line.strip()]


def _is_one_a_line(lines: list[str]) -> bool:
    objects = sum(line.startswith('{"') and line.rstrip(", \t").endswith("}") for line in lines)
    return objects > 0 and objects * 2 >= len(lines)


def _first_list_is_a_row(lines: list[str]) -> bool:
    """A conversation on one line, or a stray list at the top of a JSONL file."""
    try:
        first = _STRICT.decode(lines[0])
    except (json.JSONDecodeError, RecursionError):
        return False
    return is_messages(first) or _is_one_a_line(lines[1:])


def _wraps_the_rows(head: str) -> bool:
    """A row that happens to have a list of `examples` does not."""
    wrapper = WRAPPER_START.match(head)
    if not wrapper or any(names.plain(key) in names.KNOWN for key in re.findall(r'"([^"]*)"\s*:', wrapper[0])):
        return False
    try:
        value, end = _STRICT.raw_decode(head)
    except (json.JSONDecodeError, RecursionError):
        return True
    return not any(names.plain(key) in names.KNOWN for key in value) and not head[end:].lstrip().startswith("{")


def _spans_lines(head: str) -> bool:
    """Whether a file that starts with an object is pretty-printed."""
    lines = [line.rstrip() for line in _lines(head)]
    try:
        _, end = _STRICT.raw_decode(head)
    except (json.JSONDecodeError, RecursionError):
        indented = sum(line.startswith((" ", "\t")) for line in lines)
        return (lines[0] == "{" or indented * 2 > len(lines)) and not _is_one_a_line(lines[1:])
    return "\n" in head[:end] or "\r" in head[:end] or ("{" in lines and "}" in lines)
