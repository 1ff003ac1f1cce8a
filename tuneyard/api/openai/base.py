"""The base of the OpenAI-compatible views: that API's errors and lists."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import datetime
from typing import Any, TypeVar

from django.db.models import Model, Q, QuerySet
from django.http import HttpResponse, JsonResponse
from pydantic import Field
from rest_framework.request import Request

from tuneyard.api.base import KeyView
from tuneyard.api.errors import ApiError
from tuneyard.spec.base import Message
from tuneyard.spec.errors import FieldError, NotFoundError

Row = TypeVar("Row", bound=Model)
Json = dict[str, Any]

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_CODES = {"invalid_key": "invalid_api_key"}


class Cursor(Message):
    after: str | None = Field(None, pattern=r"^[\w-]+$")
    limit: int | None = Field(None, ge=1, le=10_000)


class OpenAIView(KeyView):
    def error_body(self, error: ApiError) -> Json:
        kind = _TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
        param, code = next(iter(error.fields), None), _CODES.get(error.code, error.code)
        return {"error": {"message": error.message, "type": kind, "param": param, "code": code}}

    def error_reply(self, error: ApiError) -> HttpResponse:
        if error.status == 409:
            # The SDK would try a conflict twice more, to no end.
            error = replace(error, status=400)
        elif error.code == "queue_full":
            error = replace(error, status=429)
        return super().error_reply(error)

    def page(self, rows: QuerySet[Row], present: Callable[[Row], Json], size: int = 20) -> HttpResponse:
        """Newest first. The SDK asks for the next page with `after`, the id of the last item that it has."""
        cursor = self.query(Cursor)
        if cursor.after:
            made_at = rows.filter(pk=cursor.after).values_list("created_at", flat=True).first()
            if made_at is None:
                raise FieldError("after", f"This list has no item '{cursor.after}'. Give the last id of a page.")
            rows = rows.filter(Q(created_at__lt=made_at) | Q(created_at=made_at, pk__lt=cursor.after))
        limit = cursor.limit or size
        found = list(rows.order_by("-created_at", "-pk")[: limit + 1])
        return listing(map(present, found[:limit]), has_more=len(found) > limit)


def listing(items: Iterable[Json], *, has_more: bool = False) -> HttpResponse:
    return JsonResponse({"object": "list", "data": list(items), "has_more": has_more})


def seconds(moment: datetime) -> int:
    return int(moment.timestamp())


class NoSuchRoute(OpenAIView):
    changes_nothing = True

    def get(self, request: Request) -> HttpResponse:
        route = f"{request.method} {request.path}"
        raise NotFoundError(f"Tuneyard has no {route}. For text, use POST /v1/chat/completions.", code="unknown_url")

    post = put = patch = delete = get
