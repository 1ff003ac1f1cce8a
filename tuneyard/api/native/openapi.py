"""Teaches drf-spectacular about our pydantic models, keys and errors."""

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from drf_spectacular.contrib.pydantic import PydanticExtension
from drf_spectacular.extensions import OpenApiAuthenticationExtension
from drf_spectacular.openapi import AutoSchema
from drf_spectacular.plumbing import ResolvedComponent
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, extend_schema
from pydantic import BaseModel

from tuneyard.api.native import examples
from tuneyard.api.native.schemas import ErrorReply, Page

_PAGING = [
    OpenApiParameter("cursor", str, description="Follow the `next` URL, which holds it."),
    OpenApiParameter("limit", int, description="Entries on a page."),
]
EVENT_STREAM = {(200, "text/event-stream"): OpenApiTypes.STR}
CSV = {(200, "text/csv"): OpenApiTypes.STR}
BYTES = {(200, "application/octet-stream"): OpenApiTypes.BINARY}
IMAGE = {(200, "image/*"): OpenApiTypes.BINARY}
ZIP = {(200, "application/zip"): OpenApiTypes.BINARY}
Handler = TypeVar("Handler", bound=Callable[..., Any])


def route(
    name: str, responses: Any, *, query: type[BaseModel] | None = None, parameters: Sequence[Any] = (), **more: Any
) -> Callable[[Handler], Handler]:
    """Describe a view's method for the schema. `name` is its operation id, and its docstring is the description."""
    schema = query.model_json_schema() if query else {}
    in_query = [
        OpenApiParameter(key, field, required=key in schema.get("required", []), description=field.get("description"))
        for key, field in schema.get("properties", {}).items()
    ]
    return extend_schema(operation_id=name, parameters=[*parameters, *in_query], responses=responses, **more)


def paged_route(name: str, item: Any, *, query: type[BaseModel] | None = None) -> Callable[[Handler], Handler]:
    return route(name, Page[item], query=query, parameters=_PAGING)


def _add_plain_texts(schema: Any) -> None:
    if isinstance(schema, dict) and isinstance(pattern := schema.get("pattern"), str):
        schema.setdefault("examples", [text for text in examples.TEXTS if re.search(pattern, text)][:1])
    elif isinstance(schema, dict | list):
        for part in schema.values() if isinstance(schema, dict) else schema:
            _add_plain_texts(part)


class ModelSchemas(PydanticExtension):
    priority = 1

    def get_name(self, auto_schema: AutoSchema, direction: Any) -> str:
        return re.sub(r"Page\[(\w+)\]", r"\1Page", super().get_name(auto_schema, direction))

    def map_serializer(self, auto_schema: AutoSchema, direction: Any) -> dict[str, Any]:
        """In validation mode, since the other leaves out write-only fields such as a tracker's key."""
        schema: dict[str, Any] = self.target.model_json_schema(ref_template="#/components/schemas/{model}")
        _add_plain_texts(schema)
        for name, part in schema.pop("$defs", {}).items():
            auto_schema.registry.register_on_missing(ResolvedComponent(name, ResolvedComponent.SCHEMA, part, name))
        return schema


class KeyScheme(OpenApiAuthenticationExtension):
    target_class = "tuneyard.api.authentication.KeyAuthentication"
    name = "apiKey"

    def get_security_definition(self, auto_schema: AutoSchema) -> dict[str, str]:
        return {"type": "http", "scheme": "bearer", "description": "A key from your account page. Or send X-API-Key."}


class BrowserScheme(OpenApiAuthenticationExtension):
    target_class = "tuneyard.api.authentication.BrowserAuthentication"
    name = "session"

    def get_security_definition(self, auto_schema: AutoSchema) -> dict[str, str]:
        return {"type": "apiKey", "in": "cookie", "name": "tuneyard_session", "description": "A signed-in browser."}


class NativeSchema(AutoSchema):
    def get_operation(self, *args: Any, **kwargs: Any) -> Any:
        operation = super().get_operation(*args, **kwargs)
        if operation is not None:
            content = {"application/json": {"schema": self.resolve_serializer(ErrorReply, "response").ref}}  # type: ignore[arg-type]
            operation["responses"]["default"] = {"description": "An error.", "content": content}
            self._add_examples(operation)
        return operation

    def _add_examples(self, operation: dict[str, Any]) -> None:
        bodies = operation.get("requestBody", {}).get("content", {})
        if example := examples.JSON_BODIES.get(operation["operationId"]):
            bodies["application/json"]["example"] = example
        if form := bodies.get("multipart/form-data"):
            fields = self.registry[form["schema"]["$ref"].rpartition("/")[2], ResolvedComponent.SCHEMA].schema
            for name in fields["properties"].keys() - fields["required"]:
                field = fields["properties"][name]
                field["examples"] = [{} if "$ref" in field else field.get("default") or ""]
        for parameter in (item for item in operation.get("parameters", []) if item["in"] == "query"):
            if parameter.get("required"):
                parameter["example"] = examples.PARAMETERS[parameter["name"]]
            elif parameter["schema"].get("default", "") is None:
                # A query has no null, so it would be sent as that word.
                del parameter["schema"]["default"]
                parameter["example"] = ""
