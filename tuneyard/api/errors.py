"""Every error leaves as {"error": {"code", "message", "fields"?}}."""

import logging
from typing import Any

from django.core.exceptions import RequestDataTooBig
from django.db import OperationalError
from django.http import Http404, JsonResponse
from rest_framework import exceptions

from tuneyard.spec.errors import ConflictError, StaleAttemptError, TuneyardError, UnavailableError

logger = logging.getLogger(__name__)

_STATUSES = {ConflictError: 409, StaleAttemptError: 409, UnavailableError: 503}


def error_response(status: int, code: str, message: str, fields: dict[str, str] | None = None) -> JsonResponse:
    error: dict[str, Any] = {"code": code, "message": message}
    response = JsonResponse({"error": error | ({"fields": fields} if fields else {})}, status=status)
    if status == 401:
        response["WWW-Authenticate"] = "Bearer"
    return response


def handle_exception(error: Exception, context: dict[str, Any]) -> JsonResponse:
    match error:
        case TuneyardError():
            status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 400)
            return error_response(status, error.code, error.message, error.fields)
        case Http404():
            return error_response(404, "not_found", "Your team has nothing with this id. Check the id and the key.")
        case exceptions.NotAuthenticated():
            message = "Send an API key as `Authorization: Bearer KEY`. You can make one on your account page."
            return error_response(401, "not_authenticated", message)
        case exceptions.APIException():
            code = getattr(error.detail, "code", None) or error.default_code
            return error_response(error.status_code, code, str(error.detail))
        case RequestDataTooBig():
            return error_response(413, "too_large", "The request's body is too large for this route.")
        case RecursionError():
            return error_response(400, "parse_error", "The request's JSON is nested too deeply.")
        case OperationalError():
            logger.warning("The database did not answer: %s", error)
            return error_response(503, "unavailable", "The server's database did not answer. Try again shortly.")
    logger.error("A request failed", exc_info=error)
    return error_response(500, "internal", "The server failed on this request. Its log has the trace.")
