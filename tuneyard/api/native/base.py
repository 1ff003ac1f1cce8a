"""The base of the native views: the caller's team, read-only keys, and lists."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from django.core.exceptions import ValidationError
from django.db.models import Model, QuerySet
from django.http import HttpResponse
from pydantic import BaseModel
from rest_framework.exceptions import NotFound, PermissionDenied
from rest_framework.pagination import CursorPagination
from rest_framework.permissions import SAFE_METHODS
from rest_framework.request import Request

from tuneyard.api.authentication import BrowserAuthentication, Caller, KeyAuthentication
from tuneyard.api.base import AuthenticatedView, reply
from tuneyard.api.native.openapi import NativeSchema
from tuneyard.api.native.schemas import Page
from tuneyard.platform.models import Membership
from tuneyard.spec.errors import UserError

Row = TypeVar("Row", bound=Model)


class TeamView(AuthenticatedView):
    authentication_classes = [KeyAuthentication, BrowserAuthentication]
    schema = NativeSchema()
    changes_nothing = False
    """For a POST that only asks a question, which a read-only key may do."""

    def check_permissions(self, request: Request) -> None:
        super().check_permissions(request)
        if cast(Caller, request.auth).read_only and request.method not in SAFE_METHODS and not self.changes_nothing:
            raise PermissionDenied("This API key is read-only. Make a full one on your account page.", "read_only_key")

    @property
    def actor(self) -> Membership:
        return cast(Caller, self.request.auth).membership

    def page(
        self, rows: QuerySet[Row], present: Callable[[Row], Any], ordering: str = "-created_at", size: int = 100
    ) -> HttpResponse:
        paginator = CursorPagination()
        paginator.ordering, paginator.page_size = ordering, size
        paginator.page_size_query_param, paginator.max_page_size = "limit", 10 * size
        try:
            found = paginator.paginate_queryset(rows, self.request) or []
        except (NotFound, ValidationError, ValueError):
            raise UserError("The cursor is not one of ours. Follow a list's `next` URL as it is.") from None
        return reply(Page[Any](results=[present(row) for row in found], next=paginator.get_next_link()))


def whole_list(items: Iterable[BaseModel]) -> HttpResponse:
    return reply(Page[Any](results=list(items), next=None))
