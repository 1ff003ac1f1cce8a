"""What an exception means to a caller. Native routes say it as {"error": {"code", "message", "fields"?}}."""

import logging
from dataclasses import dataclass, field, replace
from typing import Any, Self

from django.core.exceptions import RequestDataTooBig, TooManyFieldsSent, TooManyFilesSent
from django.db import OperationalError
from django.http import Http404, JsonResponse
from rest_framework import exceptions

from tuneyard.common.errors import ConflictError, NotFoundError, StaleAttemptError, TuneyardError, UnavailableError
from tuneyard.jobs.models import WORK_MODELS
from tuneyard.platform.auth.permissions import NotAllowedError
from tuneyard.platform.auth.rate_limits import RateLimitedError

logger = logging.getLogger(__name__)

_STATUSES = {
    NotFoundError: 404,
    ConflictError: 409,
    StaleAttemptError: 409,
    RateLimitedError: 429,
    UnavailableError: 503,
}


@dataclass(frozen=True)
class ApiError:
    status: int
    code: str
    message: str
    fields: dict[str, str] = field(default_factory=dict)
    headers: dict[str, str] = field(default_factory=dict)

    @property
    def body(self) -> dict[str, Any]:
        fields = {"fields": self.fields} if self.fields else {}
        return {"error": {"code": self.code, "message": self.message, **fields}}

    def for_retrying_clients(self) -> Self:
        """The openai, tinker and hpcai packages repeat a request after a 409, to no end, and slow down at a 429."""
        status = 429 if self.code == "queue_full" else 400 if self.status == 409 else self.status
        return replace(self, status=status)

    def response(self, body: dict[str, Any] | None = None) -> JsonResponse:
        challenge = {"WWW-Authenticate": "Bearer"} if self.status == 401 else {}
        return JsonResponse(body or self.body, status=self.status, headers=challenge | self.headers)


def error_response(status: int, code: str, message: str) -> JsonResponse:
    return ApiError(status, code, message).response()


def explain(error: Exception) -> ApiError:
    """Logs what was not expected."""
    # Another request can delete it after a view has found it, and before that view has locked it.
    if isinstance(error, tuple(model.DoesNotExist for model in WORK_MODELS)):
        return ApiError(404, "not_found", "The job, export or evaluation has just been deleted.")
    match error:
        case TuneyardError():
            status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 400)
            headers = {"Retry-After": str(error.retry_after_seconds)} if error.retry_after_seconds else {}
            return ApiError(status, error.code, error.message, error.fields, headers)
        case NotAllowedError():
            return ApiError(403, error.code, str(error))
        case Http404():
            return ApiError(404, "not_found", "Your team has nothing with this id. Check the id and the key.")
        case exceptions.NotAuthenticated():
            message = "Send an API key as `Authorization: Bearer KEY`. You can make one on your account page."
            return ApiError(401, "not_authenticated", message)
        case exceptions.APIException():
            code = getattr(error.detail, "code", None) or error.default_code
            return ApiError(error.status_code, code, str(error.detail))
        case RequestDataTooBig():
            return ApiError(413, "too_large", "The request's body is too large for this route.")
        case TooManyFieldsSent() | TooManyFilesSent():
            return ApiError(400, "parse_error", "The request has too many parameters or files. Send fewer.")
        case RecursionError():
            return ApiError(400, "parse_error", "The request's JSON is nested too deeply.")
        case OperationalError():
            logger.warning("The database did not answer: %s", error)
            return ApiError(503, "unavailable", "The server's database did not answer. Try again shortly.")
    logger.error("A request failed", exc_info=error)
    return ApiError(500, "internal", "The server failed on this request. Its log has the trace.")
