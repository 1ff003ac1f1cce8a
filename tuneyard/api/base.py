"""What the views of every dialect share."""

from collections.abc import Sequence
from typing import Any, cast

from django.http import Http404, HttpRequest, HttpResponse
from django.utils import timezone
from pydantic import BaseModel
from rest_framework.authentication import BaseAuthentication
from rest_framework.exceptions import NotAuthenticated
from rest_framework.permissions import SAFE_METHODS
from rest_framework.renderers import JSONRenderer
from rest_framework.request import Request
from rest_framework.views import APIView

from tuneyard.api.authentication import Caller, KeyAuthentication
from tuneyard.api.errors import ApiError, explain
from tuneyard.common.errors import UserError
from tuneyard.common.schema import Model, parse
from tuneyard.platform.auth import permissions, rate_limits, revocation
from tuneyard.platform.models import Membership


class AuthenticatedView(APIView):
    rate_limited = True
    """Whether a member's requests count against the rate limit. False for a poll that the server holds open."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.arrived_at = timezone.now()

    @classmethod
    def check_headers(cls, request: HttpRequest, **arguments: Any) -> HttpResponse | None:
        """See `large_bodies`. The request is counted, and its CSRF token checked, once its body has come."""
        assert request.resolver_match is not None
        view = cls(**request.resolver_match.func.view_initkwargs, rate_limited=False)  # type: ignore[attr-defined]
        request._dont_enforce_csrf_checks = True  # type: ignore[attr-defined]
        view.setup(request, **arguments)
        view.request = view.initialize_request(request)
        try:
            view.check_permissions(view.request)
        except Exception as error:
            return view.handle_exception(error)
        return None

    def check_permissions(self, request: Request) -> None:
        if request.auth is None:
            raise NotAuthenticated
        # PostgreSQL raises on a NUL where it should find nothing.
        if "\0" in request.path:
            raise Http404

    def perform_content_negotiation(self, request: Request, force: bool = False) -> Any:
        """Each route has one media type, whatever the client says that it accepts."""
        return JSONRenderer(), JSONRenderer.media_type

    def handle_exception(self, exc: Exception) -> Any:
        return self.error_reply(explain(exc))

    def error_reply(self, error: ApiError) -> HttpResponse:
        return error.response(self.error_body(error))

    def error_body(self, error: ApiError) -> dict[str, Any]:
        return error.body

    def body(self, model: type[Model]) -> Model:
        data = self.request.data
        if not isinstance(data, dict):
            raise UserError("The request's body must be a JSON object.")
        return parse(model, dict(data.items()))

    def query(self, model: type[Model]) -> Model:
        return parse(model, self.request.query_params.dict())


class KeyView(AuthenticatedView):
    """For a member of a team. Whatever is not a read is refused to viewers and read-only keys."""

    authentication_classes: Sequence[type[BaseAuthentication]] = [KeyAuthentication]
    schema: Any = None
    changes_nothing = False
    """True for a POST that viewers may make: it changes nothing, and uses no GPU and none of the user's code."""
    endpoint_methods: Sequence[str] = ()
    """Those that a key for endpoints may use. The view must then show it nothing but endpoints."""

    def check_permissions(self, request: Request) -> None:
        super().check_permissions(request)
        if self.caller.endpoints_only and request.method not in self.endpoint_methods:
            raise permissions.NotAllowedError(permissions.ENDPOINTS_ONLY, "endpoints_only_key")
        revocation.note(request, self.actor, self.caller.key_id)
        if self.rate_limited:
            rate_limits.count_request(self.actor)
        if request.method not in SAFE_METHODS and not self.changes_nothing:
            self.caller.require_change()

    @property
    def caller(self) -> Caller:
        return cast(Caller, self.request.auth)

    @property
    def actor(self) -> Membership:
        return self.caller.membership


def reply(model: BaseModel | None = None, status: int = 200) -> HttpResponse:
    if model is None:
        return HttpResponse(status=204)
    return HttpResponse(model.model_dump_json(), status=status, content_type="application/json")
