"""Base classes for models, and pydantic's errors put in a user's words."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import InitErrorDetails, PydanticCustomError

from tuneyard.common.errors import UserError

Model = TypeVar("Model", bound=BaseModel)
Json = dict[str, Any]

_PLAINER = {
    "missing": "This is required",
    "int_parsing": "Give a whole number",
    "int_from_float": "Give a whole number",
    "float_parsing": "Give a number, such as 0.5 or 1e-4",
    "model_type": "Give a group of settings, as {name: value}",
    "string_pattern_mismatch": "It holds characters that are not allowed here, or is not of the usual form. Check it",
}


class Message(BaseModel):
    """Passed between our processes. Unknown keys are ignored, so that the two ends can be upgraded in turn."""

    model_config = ConfigDict(use_attribute_docstrings=True)


class Settings(BaseModel):
    """Written by a user. An unknown key is an error, since a misspelt setting would silently not apply."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_cannot_be_meant(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        errors = [
            InitErrorDetails(type=PydanticCustomError("refused", "{why}", {"why": why}), loc=(str(key),), input=value)
            for key, value in data.items()
            if (why := cls._objection(str(key), value))
        ]
        if errors:
            raise ValidationError.from_exception_data(cls.__name__, errors)
        return data

    @classmethod
    def _objection(cls, key: str, value: Any) -> str | None:
        if key not in cls.model_fields:
            return f"Unknown setting. {suggest(key, [*cls.model_fields, *cls._nested_keys()])}"
        if isinstance(value, str) and not is_storable(value):
            return "The text holds a NUL or half of a surrogate pair. Remove it."
        # pydantic would read `true` as the number 1.
        annotation = cls.model_fields[key].annotation
        if isinstance(value, bool) and annotation not in (bool, bool | None, Any):
            return f"{str(value).lower()} is not a value of this setting."
        return None

    @classmethod
    def _nested_keys(cls) -> list[str]:
        return [
            f"{name}.{key}"
            for name, field in cls.model_fields.items()
            if isinstance(field.annotation, type) and issubclass(field.annotation, Settings)
            for key in field.annotation.model_fields
        ]


def is_storable(text: str) -> bool:
    return "\0" not in text and not any("\ud800" <= character <= "\udfff" for character in text)


def suggest(given: str, known: Iterable[str]) -> str:
    """A sentence naming the known value nearest to `given`, or all of them when none is near."""
    names = list(known)
    by_last_part = {name.rpartition(".")[2].lower(): name for name in reversed(names)}
    by_spelling = by_last_part | {name.lower(): name for name in names}
    if nearest := get_close_matches(given.lower(), by_spelling, n=1):
        return f"Did you mean '{by_spelling[nearest[0]]}'?"
    return f"Choose from: {', '.join(names)}." if names else "There are none to choose from."


def parse(model: type[Model], data: Any) -> Model:
    """Validate a user's input, raising one `UserError` with a message for each wrong field."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        fields: dict[str, str] = {}
        for detail in error.errors():
            path = ".".join(str(part) for part in detail["loc"])
            text = _PLAINER.get(detail["type"]) or detail["msg"].removeprefix("Value error, ")
            fields.setdefault(path, text if text.endswith((".", "?")) else f"{text}.")
        message = " ".join(f"{path}: {text}" if path else text for path, text in fields.items())
        raise UserError(message, fields={path: text for path, text in fields.items() if path}) from None
