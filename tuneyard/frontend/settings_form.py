"""Form controls made from a settings model, so that labels, help and defaults are written only on the spec."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin

from django.http import QueryDict
from pydantic import BaseModel


@dataclass(frozen=True)
class Control:
    name: str
    """The setting's dotted path, which is also how an error names it."""
    label: str
    help: str
    choices: list[tuple[str, str]]
    value: str


def as_text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:g}"
    return ", ".join(value) if isinstance(value, list) else "" if value is None else str(value)


def _choices(annotation: Any) -> list[tuple[str, str]]:
    members = [annotation] if get_origin(annotation) in (None, Literal) else get_args(annotation)
    members = [member for member in members if member is not type(None)]
    if members == [bool]:
        return [("true", "Yes"), ("false", "No")]
    if len(members) == 1 and get_origin(members[0]) is Literal:
        return [(value, value) for value in get_args(members[0])]
    return []


def controls(
    model: type[BaseModel], prefix: str = "", *, without: Iterable[str] = (), values: dict[str, Any] | None = None
) -> list[Control]:
    return [
        Control(
            name=f"{prefix}.{name}" if prefix else name,
            label=field.title or name.replace("_", " ").capitalize(),
            help=(field.description or "").replace("`", ""),
            choices=_choices(field.annotation),
            value=as_text((values or {}).get(name)),
        )
        for name, field in model.model_fields.items()
        if name not in without
    ]


def nested(posted: QueryDict, sections: Iterable[str], *, verbatim: Iterable[str] = ()) -> dict[str, Any]:
    """The filled-in controls of `sections`, nested by their dotted names. An empty one means the default."""
    result: dict[str, Any] = {}
    for name in posted:
        *parents, leaf = path = name.split(".")
        text = posted.get(name, "").replace("\r\n", "\n")
        if path[0] in sections and (value := text if path[0] in verbatim else text.strip()):
            section = result
            for parent in parents:
                if not isinstance(section.get(parent), dict):
                    section[parent] = {}
                section = section[parent]
            section[leaf] = value
    return result
