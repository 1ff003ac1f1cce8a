"""What the views of every dialect share."""

from typing import Any

from django.http import Http404, HttpResponse
from pydantic import BaseModel
from rest_framework.exceptions import NotAuthenticated
from rest_framework.request import Request
from rest_framework.views import APIView

from tuneyard.spec.base import Model, parse
from tuneyard.spec.errors import UserError


class AuthenticatedView(APIView):
    def check_permissions(self, request: Request) -> None:
        if request.auth is None:
            raise NotAuthenticated
        # PostgreSQL raises on a NUL where it should find nothing.
        if "\0" in request.path:
            raise Http404

    def perform_content_negotiation(self, request: Request, force: bool = False) -> Any:
        """Each route has one media type, whatever the client says that it accepts."""
        return super().perform_content_negotiation(request, force=True)

    def body(self, model: type[Model]) -> Model:
        data = self.request.data
        if not isinstance(data, dict):
            raise UserError("The request's body must be a JSON object.")
        return parse(model, dict(data.items()))

    def query(self, model: type[Model]) -> Model:
        return parse(model, self.request.query_params.dict())


def reply(model: BaseModel | None = None, status: int = 200) -> HttpResponse:
    if model is None:
        return HttpResponse(status=204)
    return HttpResponse(model.model_dump_json(), status=status, content_type="application/json")
