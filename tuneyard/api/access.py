"""Letting a caller in, for views that are not a `KeyView`, such as those that wait without a thread."""

from django.http import HttpRequest
from rest_framework.exceptions import NotAuthenticated

from tuneyard.api.authentication import Caller, KeyAuthentication


def admit(request: HttpRequest, *, changes: bool, rate_limited: bool = True) -> Caller:
    """Raises what `errors.explain` turns into a 401, 403 or 429."""
    if (found := KeyAuthentication().authenticate(request)) is None:
        raise NotAuthenticated
    caller: Caller = found[1]
    caller.admit(changes=changes, rate_limited=rate_limited)
    return caller
