"""The base of the OpenAI-compatible views: that API's errors and lists."""

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any, TypeVar

from django.db.models import Model, Q, QuerySet
from django.http import HttpResponse, JsonResponse
from pydantic import Field, model_validator
from rest_framework.request import Request

from tuneyard.api.base import KeyView
from tuneyard.api.errors import ApiError
from tuneyard.common.errors import FieldError, NotFoundError
from tuneyard.common.schema import Json, Message, Settings

Row = TypeVar("Row", bound=Model)

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_CODES = {"invalid_key": "invalid_api_key"}


class Body(Settings):
    """In OpenAI's API, null means the same as leaving a key out."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, body: Any) -> Any:
        return {key: value for key, value in body.items() if value is not None} if isinstance(body, dict) else body


class Cursor(Message):
    after: str | None = Field(None, pattern=r"^[\w-]+$")
    limit: int | None = Field(None, ge=1, le=10_000)


class OpenAIView(KeyView):
    def error_body(self, error: ApiError) -> Json:
        kind = _TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
        param, code = next(iter(error.fields), None), _CODES.get(error.code, error.code)
        return {"error": {"message": error.message, "type": kind, "param": param, "code": code}}

    def error_reply(self, error: ApiError) -> HttpResponse:
        return super().error_reply(error.for_retrying_clients())

    def page(
        self, rows: QuerySet[Row], present: Callable[[Row], Json], size: int = 20, *, oldest_first: bool = False
    ) -> HttpResponse:
        """The SDK asks for the next page with `after`, the id of the last item that it has."""
        cursor = self.query(Cursor)
        found = rows_after(rows, cursor.after, oldest_first=oldest_first)
        return page_of(found, cursor.limit or size, present)


def rows_after(rows: QuerySet[Row], after: str | None, *, oldest_first: bool = False) -> QuerySet[Row]:
    beyond, order = ("gt", "") if oldest_first else ("lt", "-")
    if after:
        made_at = rows.filter(pk=after).values_list("created_at", flat=True).first()
        if made_at is None:
            raise no_such_cursor(after)
        # The first filter is the one that an index can serve.
        rows = rows.filter(**{f"created_at__{beyond}e": made_at})
        rows = rows.filter(~Q(created_at=made_at) | Q(**{f"pk__{beyond}": after}))
    return rows.order_by(f"{order}created_at", f"{order}pk")


def no_such_cursor(after: str) -> FieldError:
    return FieldError("after", f"This list has no item '{after}'. Give the last id of a page, or list it afresh.")


def page_of(items: QuerySet[Any] | list[Any], limit: int, present: Callable[[Any], Json]) -> HttpResponse:
    found = list(items[: limit + 1])
    return listing(map(present, found[:limit]), has_more=len(found) > limit)


def listing(items: Iterable[Json], *, has_more: bool = False) -> HttpResponse:
    data = list(items)
    ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
    return JsonResponse({"object": "list", "data": data, "has_more": has_more, **ends})


def seconds(moment: datetime) -> int:
    return int(moment.timestamp())


class NoSuchRoute(OpenAIView):
    changes_nothing = True

    def get(self, request: Request) -> HttpResponse:
        route = f"{request.method} {request.path}"
        known = "files, uploads, fine-tuning jobs, graders, models, batches, chat completions and completions"
        raise NotFoundError(f"Tuneyard has no {route}. It has {known}.", code="unknown_url")

    post = put = patch = delete = get
