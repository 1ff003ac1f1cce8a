"""Form controls made from a settings model, so that labels, help and defaults are written only on the spec."""

import csv
import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin

from django.http import QueryDict
from pydantic import BaseModel, SecretStr
from pydantic.fields import FieldInfo

_YES_NO = [("true", "Yes"), ("false", "No")]


@dataclass(frozen=True)
class Control:
    name: str
    """The setting's dotted path, which is also how an error names it."""
    label: str
    help: str
    choices: list[tuple[str, str]]
    value: str
    default: str
    """What an empty control stands for."""
    is_long: bool
    is_secret: bool
    when: str
    """The other controls' values under which it applies, as settings.js reads them."""


def as_text(value: Any) -> str:
    match value:
        case bool():
            return str(value).lower()
        case float():
            return repr(value).removesuffix(".0")
        case list():
            return ", ".join('"{}"'.format(item.replace('"', '""')) if {*item} & {*',"'} else item for item in value)
        case dict():
            return json.dumps(value, ensure_ascii=False, indent=2)
    return "" if value is None else str(value)


def as_list(text: str) -> list[str]:
    """Items with commas between them. One that holds a comma stands in double quotes."""
    items = next(csv.reader([" ".join(text.splitlines())[: csv.field_size_limit()]], skipinitialspace=True), [])
    return [item.strip() for item in items if item.strip()]


def as_default(value: Any) -> str:
    return ("yes" if value else "no") if isinstance(value, bool) else as_text(value)


def plain(docstring: str | None) -> str:
    return (docstring or "").replace("`", "")


def _members(annotation: Any) -> list[Any]:
    """The types that a value may have, with unions and `Annotated` taken apart."""
    if hasattr(annotation, "__metadata__"):
        return _members(annotation.__origin__)
    if get_origin(annotation) in (None, Literal, list, dict):
        return [] if annotation is type(None) else [annotation]
    return [member for part in get_args(annotation) for member in _members(part)]


def _choices(members: list[Any]) -> list[tuple[str, str]]:
    if members == [bool]:
        return _YES_NO
    if len(members) == 1 and get_origin(members[0]) is Literal:
        return [(value, value) for value in get_args(members[0])]
    return []


def _control(path: str, field: FieldInfo, value: Any, when: str) -> Control:
    members, is_long = _members(field.annotation), field.json_schema_extra == {"multiline": True}
    default = None if field.is_required() else field.default
    if is_long and value is None:
        value = field.examples[0] if field.examples else default
    is_list = any(get_origin(member) is list for member in members)
    return Control(
        name=path,
        label=field.title or path.rpartition(".")[2].replace("_", " ").capitalize(),
        help=plain(field.description) + (" Put commas between them." if is_list else ""),
        choices=_choices(members),
        value=as_text(value),
        default=as_default(default),
        # A control of one line would drop a value's line breaks.
        is_long=is_long or "\n" in as_text(value),
        is_secret=SecretStr in members,
        when=when,
    )


def controls(
    model: type[BaseModel],
    prefix: str = "",
    *,
    only: Collection[str] | None = None,
    without: Collection[str] = (),
    values: Mapping[str, Any] | None = None,
    when: Mapping[str, str] | None = None,
) -> list[Control]:
    return [
        _control(f"{prefix}.{name}" if prefix else name, field, (values or {}).get(name), (when or {}).get(name, ""))
        for name, field in model.model_fields.items()
        if name not in without and (only is None or name in only)
    ]


def nested(posted: QueryDict, sections: Iterable[str], *, verbatim: Collection[str] = ()) -> dict[str, Any]:
    """The filled-in controls of `sections`, nested by their dotted names. An empty one means the default.

    Numbers in a name, as in `sources.0.id`, make a list. White space is kept under any name in `verbatim`.
    """
    result: dict[str, Any] = {}
    for name in posted:
        *parents, leaf = path = name.split(".")
        text = posted.get(name, "").replace("\r\n", "\n")
        if path[0] in sections and (value := text if set(path) & set(verbatim) else text.strip()):
            section = result
            for parent in parents:
                if not isinstance(section.get(parent), dict):
                    section[parent] = {}
                section = section[parent]
            section[leaf] = value
    return _with_lists(result)


def _with_lists(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if value and set(value) == set(places := [str(place) for place in range(len(value))]):
        return [_with_lists(value[place]) for place in places]
    return {key: _with_lists(item) for key, item in value.items()}
