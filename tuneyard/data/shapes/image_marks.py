"""While a row is read, each image is one character of its text, so the code for text carries it along.

The character is half of a surrogate pair, which no valid text holds, and it counts the sources in the row's notes.
A source is a path, an address or the file in base64.
"""

import re
from collections.abc import Callable
from typing import Any

from tuneyard.data.reading.problems import Kind, RowError
from tuneyard.data.shapes.cells import decoded, is_empty
from tuneyard.data.shapes.content import Notes

Turn = dict[str, Any]

MOST_IMAGES = 100

_FIRST = 0xDB80
_MARK = re.compile(f"([{chr(_FIRST)}-{chr(_FIRST + MOST_IMAGES)}])")
# LLaVA puts its tag on a line of its own. The chat template sets an image apart as its model expects.
_TAG = r"\n<image>\Z|<image>\n?"
_SOURCE_KEYS = ("bytes", "base64", "data", "imageurl", "url", "image", "source", "path", "filename", "src", "value")
_SEVERAL_NAMES = re.compile(r"(?:(?<=\.png)|(?<=\.jpg)|(?<=\.jpeg)|(?<=\.webp))\s*[,;|\n]\s*", re.IGNORECASE)
_MESSAGE_KEYS = ("messages", "prompt", "completion", "chosen", "rejected")


def source_of(value: Any, depth: int = 4) -> str:
    """Looks into a part or a cell as any of the vendors nests it. Empty if it names no image."""
    if type(value) is dict and depth:
        fields = {key.lower().replace("_", ""): item for key, item in value.items()}
        return next(filter(None, (source_of(fields[key], depth - 1) for key in _SOURCE_KEYS if key in fields)), "")
    return value.strip() if type(value) is str else str(value) if type(value) is int else ""


def sources_of(cell: Any) -> list[str]:
    if is_empty(cell := decoded(cell)):
        return []
    if type(cell) is str and not cell.startswith(("http", "data:")) and len(cell) < 20_000:
        cell = [name for name in _SEVERAL_NAMES.split(cell) if name]
    return [source_of(item) for item in (cell if type(cell) is list else [cell]) if item is not None]


def sources_in(notes: Notes) -> list[str]:
    return [source for kind, source in notes if kind is Kind.IMAGE]


def mark(source: str, notes: Notes) -> str:
    """An empty source is a place that the row's image column has to fill."""
    sources = sources_in(notes)
    if source not in sources:
        if len(sources) + ("" not in sources and source != "") > MOST_IMAGES:
            raise RowError(Kind.TOO_LARGE, f"The row has more than {MOST_IMAGES} images. Split it up.")
        sources.append(source)
        notes.append((Kind.IMAGE, source))
    return chr(_FIRST + sources.index(source))


def replace_marks(text: str, sources: list[str], name: Callable[[str], str]) -> str:
    return _MARK.sub(lambda found: name(_source(found[0], sources)), text)


def turns_of(row: dict[str, Any]) -> list[Turn]:
    """A GRPO row may carry a `completion` column of its file, which holds no canonical messages."""
    keys = (key for key in _MESSAGE_KEYS if key != "completion" or type(row.get("label")) is bool)
    turns = (turn for key in keys if type(row.get(key)) is list for turn in row[key])
    return [turn for turn in turns if type(turn) is dict and "role" in turn and type(turn.get("content")) is str]


def place(marks: str, turns: list[Turn], notes: Notes) -> None:
    """Puts images where the turns have `<image>` tags or empty image parts, or else before the user's first words."""
    slot = re.compile(f"{_TAG}|{mark('', notes)}" if (Kind.IMAGE, "") in notes else _TAG)
    given = [turn for turn in turns if turn["role"] != "assistant"]
    slots = sum(len(slot.findall(turn["content"])) for turn in given)
    if slots != len(marks):
        marks = "".join(one for one in marks if not any(one in turn["content"] for turn in turns))
    if slots == len(marks):
        remaining = iter(marks)
        for turn in given:
            turn["content"] = slot.sub(lambda _: next(remaining), turn["content"])
    elif slots:
        counts = f"The row has {_count(len(marks), 'image')}, and its text has {_count(slots, 'place')} for one"
        raise RowError(Kind.IMAGE, f"{counts}, such as <image>. Give each image one place.")
    elif first := next((turn for turn in given if turn["role"] == "user"), None):
        first["content"] = marks + first["content"]
    else:
        raise RowError(Kind.IMAGE, "The row has an image, and no user's message to show it in. Map a prompt.")


def split_into_parts(turns: list[Turn], sources: list[str], part_of: Callable[[str], dict[str, Any]]) -> None:
    """Gives each turn that has images its canonical content."""
    for turn in turns:
        if len(pieces := _MARK.split(turn["content"])) == 1:
            continue
        if turn["role"] == "assistant":
            raise RowError(Kind.NOT_TEXT, "A reply has an image, and a model writes only text. Move it to the prompt.")
        turn["content"] = [
            part_of(_source(piece, sources)) if index % 2 else {"type": "text", "text": piece}
            for index, piece in enumerate(pieces)
            if piece.strip()
        ]


def _source(character: str, sources: list[str]) -> str:
    if (index := ord(character) - _FIRST) >= len(sources):
        raise RowError(Kind.CHARACTERS, "The text holds half of a surrogate pair. Correct it.")
    if not sources[index]:
        fix = 'Write {"type": "image_url", "image_url": {"url": "…"}}, or give the row `images`.'
        raise RowError(Kind.IMAGE, f"A part of type 'image' or 'image_url' names no image. {fix}")
    return sources[index]


def _count(number: int, thing: str) -> str:
    return f"{number} {thing}{'s' * (number != 1)}"
