import json

import pytest
from pydantic import BaseModel, ValidationError

from tuneyard.cli.output import exit_as
from tuneyard.spec import api
from tuneyard.spec.replies import read_reply

REPLIES = [kind for kind in vars(api).values() if isinstance(kind, type) and issubclass(kind, BaseModel)]
PLAIN = {"string": "a" * 64, "integer": 1, "number": 0.5, "boolean": True}


def from_a_later_server(schema, definitions):
    """With every field, one more in each object, and a new value for each choice."""
    if "$ref" in schema or "anyOf" in schema:
        inner = schema["anyOf"][0] if "anyOf" in schema else definitions[schema["$ref"].rpartition("/")[2]]
        return from_a_later_server(inner, definitions)
    if "enum" in schema or "const" in schema:
        return schema.get("const", "something_new")
    if schema["type"] == "array":
        return [from_a_later_server(item, definitions) for item in schema.get("prefixItems") or [schema["items"]]]
    if schema["type"] == "object":
        fields = {name: from_a_later_server(field, definitions) for name, field in schema.get("properties", {}).items()}
        return fields | {"new_field": 1} if fields else {}
    return "2030-01-01T00:00:00Z" if schema.get("format") == "date-time" else PLAIN[schema["type"]]


def later(kind):
    schema = kind.model_json_schema()
    return from_a_later_server(schema, schema.get("$defs", {}))


@pytest.mark.parametrize("kind", REPLIES)
def test_a_client_keeps_new_choices_and_passes_over_new_fields(kind):
    sent = later(kind)

    printed = read_reply(kind, sent).model_dump_json(warnings="error")

    assert printed.count("something_new") == json.dumps(sent).count("something_new")


def test_the_server_itself_takes_only_the_choices_that_it_knows():
    with pytest.raises(ValidationError, match="verdict"):
        api.Job.model_validate(later(api.Job))


def test_an_end_that_the_command_line_does_not_know_is_a_failure():
    assert exit_as(read_reply(api.Job, later(api.Job))).exit_code == 1
    assert exit_as(read_reply(api.Job, later(api.Job) | {"ended_at": None})).exit_code == 0
