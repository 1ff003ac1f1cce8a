"""Who is calling: a key, a signed-in browser, a worker, or one of its attempts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from django.conf import settings
from django.http import HttpRequest
from rest_framework import authentication
from rest_framework.exceptions import AuthenticationFailed
from rest_framework.request import Request

from tuneyard.jobs.attempts.credentials import attempt_id_of
from tuneyard.jobs.models import Attempt, WorkerToken
from tuneyard.platform import audit
from tuneyard.platform.auth import permissions
from tuneyard.platform.auth.sessions import current_membership
from tuneyard.platform.models import ApiKey, Membership, User
from tuneyard.platform.tokens import hash_token

# The `tinker` client refuses a key that does not start with this.
_TINKER_PREFIX = "tml-"


@dataclass(frozen=True)
class Caller:
    membership: Membership
    read_only: bool = False
    key_id: str | None = None
    endpoints_only: bool = False

    @property
    def can_change(self) -> bool:
        return self.membership.can_change and not self.read_only

    def require_change(self) -> None:
        permissions.require_change(self.membership, read_only_key=self.read_only)


def bearer_token(request: HttpRequest) -> str:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return (token if scheme.lower() == "bearer" else request.headers.get("X-API-Key", "")).strip()


class BearerAuthentication(authentication.BaseAuthentication):
    def authenticate(self, request: HttpRequest) -> tuple[Any, Any] | None:
        return self.identify(token) if (token := bearer_token(request)) else None

    def identify(self, token: str) -> tuple[Any, Any]:
        raise NotImplementedError


class KeyAuthentication(BearerAuthentication):
    def identify(self, token: str) -> tuple[User, Caller]:
        keys = ApiKey.objects.select_related("membership__user", "membership__team")
        token_hash = hash_token(token.removeprefix(_TINKER_PREFIX))
        key = keys.filter(token_hash=token_hash, membership__user__is_active=True).first()
        if key is None or key.revoked_at or key.expired:
            state = "is not known" if key is None else "was revoked" if key.revoked_at else "has expired"
            raise AuthenticationFailed(f"This API key {state}. Make a new one on your account page.", "invalid_key")
        if key.membership.user.must_sign_in_again and not key.endpoints_only:
            fix = f"Sign in at {settings.PUBLIC_URL}, and it works again."
            since = f"its owner has not signed in for {settings.OIDC_KEY_DAYS:g} days"
            raise AuthenticationFailed(f"This API key is on hold, since {since}. {fix}", "invalid_key")
        key.note_use()
        if origin := audit.origin.get():
            origin.key_id = key.id
        return key.membership.user, Caller(key.membership, key.read_only, key.id, key.endpoints_only)


class BrowserAuthentication(authentication.SessionAuthentication):
    """The pages upload files and follow jobs through the same routes as everyone else."""

    def authenticate(self, request: Request) -> tuple[User, Caller] | None:
        membership = super().authenticate(request) and current_membership(request._request)
        return (membership.user, Caller(membership)) if membership else None


class FleetAuthentication(BearerAuthentication):
    refusal: str

    def find(self, tokens: list[str]) -> Sequence[Any]:
        """Who holds each token, or None, in one query."""
        raise NotImplementedError

    def identify(self, token: str) -> tuple[None, Any]:
        if found := self.find([token])[0]:
            return None, found
        raise AuthenticationFailed(self.refusal, "invalid_token")


class WorkerAuthentication(FleetAuthentication):
    refusal = "The worker token is unknown or revoked. Ask a site admin for one."

    def find(self, tokens: list[str]) -> list[WorkerToken | None]:
        hashes = [hash_token(token) for token in tokens]
        found = WorkerToken.objects.filter(revoked=False).in_bulk(set(hashes), field_name="token_hash")
        return [found.get(token_hash) for token_hash in hashes]


class AttemptAuthentication(FleetAuthentication):
    refusal = "The attempt's token is not valid, or its worker's was revoked."

    def find(self, tokens: list[str]) -> list[Attempt | None]:
        """Ended attempts too, so that they can be told that they are stale."""
        ids = [attempt_id_of(token) for token in tokens]
        found = Attempt.objects.filter(worker__token__revoked=False).in_bulk(set(ids) - {None})
        return [found.get(id) for id in ids]
