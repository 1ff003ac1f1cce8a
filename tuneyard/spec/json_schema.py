"""A JSON Schema that replies are held to, as a setting."""

import json
from typing import Annotated, Any

from pydantic import BeforeValidator

from tuneyard.spec.rewards import read_object

MOST_SCHEMA_CHARACTERS = 100_000


def _as_text(value: Any) -> str:
    schema = read_object(value, '{"type": "object", "required": ["city"]}', MOST_SCHEMA_CHARACTERS)
    return json.dumps(schema, ensure_ascii=False)


SchemaText = Annotated[str, BeforeValidator(_as_text, dict[str, Any] | str)]
"""Kept as text, since a reply's fields come in the schema's order, and PostgreSQL would sort them."""
