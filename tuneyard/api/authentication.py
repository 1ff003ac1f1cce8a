"""Who is calling: a key, a signed-in browser, a worker, or one of its attempts."""

from dataclasses import dataclass
from typing import Any

from rest_framework import authentication
from rest_framework.exceptions import AuthenticationFailed
from rest_framework.request import Request

from tuneyard.jobs.grants import attempt_of_token
from tuneyard.jobs.models import Attempt, WorkerToken
from tuneyard.platform.models import ApiKey, Membership, User
from tuneyard.platform.sessions import current_membership
from tuneyard.platform.tokens import hash_token


@dataclass(frozen=True)
class Caller:
    membership: Membership
    read_only: bool = False


class BearerAuthentication(authentication.BaseAuthentication):
    def authenticate(self, request: Request) -> tuple[Any, Any] | None:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        token = token if scheme.lower() == "bearer" else request.headers.get("X-API-Key", "")
        return self.identify(token.strip()) if token.strip() else None

    def authenticate_header(self, request: Request) -> str:
        return "Bearer"

    def identify(self, token: str) -> tuple[Any, Any]:
        raise NotImplementedError


class KeyAuthentication(BearerAuthentication):
    def identify(self, token: str) -> tuple[User, Caller]:
        keys = ApiKey.objects.select_related("membership__user", "membership__team")
        key = keys.filter(token_hash=hash_token(token), membership__user__is_active=True).first()
        if key is None or key.revoked_at or key.expired:
            state = "is not known" if key is None else "was revoked" if key.revoked_at else "has expired"
            raise AuthenticationFailed(f"This API key {state}. Make a new one on your account page.", "invalid_key")
        key.note_use()
        return key.membership.user, Caller(key.membership, key.read_only)


class BrowserAuthentication(authentication.SessionAuthentication):
    """The pages upload files and follow jobs through the same routes as everyone else."""

    def authenticate(self, request: Request) -> tuple[User, Caller] | None:
        membership = super().authenticate(request) and current_membership(request._request)
        return (membership.user, Caller(membership)) if membership else None


class WorkerAuthentication(BearerAuthentication):
    def identify(self, token: str) -> tuple[None, WorkerToken]:
        if found := WorkerToken.objects.filter(token_hash=hash_token(token), revoked=False).first():
            return None, found
        raise AuthenticationFailed("The worker token is unknown or revoked. Ask a site admin for one.", "invalid_token")


class AttemptAuthentication(BearerAuthentication):
    def identify(self, token: str) -> tuple[None, Attempt]:
        if attempt := attempt_of_token(token):
            return None, attempt
        raise AuthenticationFailed("The attempt's token is not valid, or its worker's was revoked.", "invalid_token")
