"""The OpenAPI schema as it is now, and as it was last promised."""

import json

from drf_spectacular.generators import SchemaGenerator
from drf_spectacular.renderers import OpenApiJsonRenderer

from tests.api.contract.breaks import breaking_changes
from tests.support.processes import ROOT

SNAPSHOT = ROOT / "docs/openapi.json"


def current_schema():
    return json.loads(OpenApiJsonRenderer().render(SchemaGenerator().get_schema(public=True)))


def refresh(snapshot, schema, force):
    """Returns the breaking changes. With any, only `force` writes the file."""
    found = breaking_changes(json.loads(snapshot.read_text()), schema) if snapshot.exists() else []
    if force or not found:
        snapshot.write_text(json.dumps(schema, indent=1, ensure_ascii=False) + "\n")
    return found
