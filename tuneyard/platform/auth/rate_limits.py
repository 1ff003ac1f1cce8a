"""Limits on signing in and on the API. Web processes count together in Redis, and each by itself without it."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache
from ipaddress import IPv6Address, ip_network
from typing import TypeVar

from django.conf import settings
from django.http import HttpRequest, HttpResponseBase
from limits import RateLimitItem, RateLimitItemPerMinute
from limits.errors import StorageError
from limits.storage import MemoryStorage, RedisStorage
from limits.strategies import FixedWindowRateLimiter
from redis.backoff import NoBackoff
from redis.retry import Retry

from tuneyard.common.errors import TuneyardError
from tuneyard.platform.auth.proxies import claimed_address, may_be_a_silent_proxy
from tuneyard.platform.models import Membership, User
from tuneyard.platform.tokens import hash_token, new_id
from tuneyard.platform.web.middleware import client_address

logger = logging.getLogger(__name__)
Result = TypeVar("Result")
_Counter = tuple[RateLimitItem, *tuple[str, ...]]

SIGN_IN_MINUTES = 15
_WIDE_LIMIT_FACTOR = 10
_TRIES_BEHIND_A_PROXY = 2
_KNOWN_BROWSER, _KNOWN_FOR = "tuneyard_browser", timedelta(days=365)
_REDIS_TIMEOUT_SECONDS = 0.25
_REDIS_REST_SECONDS = 10


class RateLimitedError(TuneyardError):
    code = "rate_limited"


class Counters:
    def __init__(self, redis_url: str | None) -> None:
        self._own = FixedWindowRateLimiter(MemoryStorage())
        self._shared = FixedWindowRateLimiter(_redis(redis_url)) if redis_url else None
        self._down_until = 0.0

    def _ask(self, question: Callable[[FixedWindowRateLimiter], Result]) -> Result:
        if self._shared and time.monotonic() > self._down_until:
            try:
                return question(self._shared)
            except StorageError as error:
                # Or every request would wait for the timeout.
                self._down_until = time.monotonic() + _REDIS_REST_SECONDS
                logger.warning("Redis did not answer, so this process counts requests alone: %s", error.storage_error)
        return question(self._own)

    def hit(self, limit: RateLimitItem, *key: str) -> int:
        """Count one. Returns 0 within the limit, else the seconds until it is lifted."""
        if not limit.amount or self._ask(lambda limiter: limiter.hit(limit, *key)):
            return 0
        return max(
            1, math.ceil(self._ask(lambda limiter: limiter.get_window_stats(limit, *key)).reset_time - time.time())
        )

    def wait(self, limit: RateLimitItem, *key: str) -> int:
        """What `hit` would return, without counting."""
        return 0 if self._ask(lambda limiter: limiter.test(limit, *key)) else self.hit(limit, *key)

    def clear(self, limit: RateLimitItem, *key: str) -> None:
        self._ask(lambda limiter: limiter.clear(limit, *key))


def _redis(url: str) -> RedisStorage:
    return RedisStorage(
        url,
        key_prefix="tuneyard.limits",
        wrap_exceptions=True,
        socket_timeout=_REDIS_TIMEOUT_SECONDS,
        socket_connect_timeout=_REDIS_TIMEOUT_SECONDS,
        retry=Retry(NoBackoff(), 0),  # type: ignore[arg-type]
    )


@cache
def counters() -> Counters:
    return Counters(settings.RATE_LIMIT_REDIS_URL)


def _refuse(message: str, seconds: int) -> RateLimitedError:
    error = RateLimitedError(message)
    error.retry_after_seconds = seconds
    return error


def count_request(actor: Membership) -> None:
    """By person, since anyone can make more keys."""
    limit = RateLimitItemPerMinute(settings.API_REQUESTS_PER_MINUTE)
    if seconds := counters().hit(limit, "api", str(actor.user_id), actor.team_id):
        raise _refuse(f"You have made over {limit.amount:,} requests in a minute. Try again in {seconds} s.", seconds)


def count_email(user: User) -> None:
    """For a message to an address that is not confirmed, which may be anybody's."""
    if seconds := counters().hit(RateLimitItemPerMinute(5, 60), "email", str(user.pk)):
        raise _refuse(f"You have asked for five links in an hour. Try again in {math.ceil(seconds / 60)} min.", seconds)


class SignInTry:
    """One try at signing in. The tight limit is per account and client together, so no client can lock a user out."""

    def __init__(self, request: HttpRequest, username: str, user: User | None) -> None:
        tries, account = settings.SIGN_IN_TRIES, _account_key(username, user)
        narrow, wide = (
            RateLimitItemPerMinute(amount, SIGN_IN_MINUTES) for amount in (tries, _WIDE_LIMIT_FACTOR * tries)
        )
        peer = _network_of(client_address(request))
        client = f"{peer} {_network_of(claimed_address(request))}"
        # A try is counted in `_own` as it begins, and in the others once it has failed.
        self._own: list[_Counter] = []
        self._shared: list[_Counter] = []
        self._peer: _Counter = wide, "sign-in-through", peer
        known = request.get_signed_cookie(_KNOWN_BROWSER, "", salt=account, max_age=_KNOWN_FOR)
        if known:
            # This browser has signed in with the current password, so other people's wrong guesses do not count against
            # it.
            self._own.append((narrow, "sign-in-again", account, known))
            return
        self._own.append((narrow, "sign-in", account, client))
        self._shared.append((wide, "sign-in-at", account))
        if not may_be_a_silent_proxy(request):
            self._shared.append((wide, "sign-in-from", client))
        if counters().wait(*self._peer):
            # All users may share this proxy, and the addresses that it forwards may be forged. So slow it down, but let
            # it in.
            few = RateLimitItemPerMinute(min(tries, _TRIES_BEHIND_A_PROXY), SIGN_IN_MINUTES)
            self._own.append((few, "sign-in-crowded", account, peer))

    def begin(self) -> None:
        """Counted before the password is checked, so that tries sent at once cannot all slip through."""
        seconds = max((counters().wait(*counter) for counter in self._shared), default=0)
        for counter in self._own:
            seconds = seconds or counters().hit(*counter)
        if seconds:
            wait = f"Try again in {math.ceil(seconds / 60)} min"
            raise _refuse(f"Too many wrong passwords. {wait}, or have a site admin set a new one.", seconds)

    def failed(self) -> None:
        for counter in (*self._shared, self._peer):
            counters().hit(*counter)

    def succeeded(self) -> None:
        for counter in self._own:
            counters().clear(*counter)


def remember_browser(response: HttpResponseBase, user: User) -> None:
    response.set_signed_cookie(
        _KNOWN_BROWSER,
        new_id("browser"),
        salt=_account_key(user.username, user),
        max_age=_KNOWN_FOR,
        secure=settings.SESSION_COOKIE_SECURE,
        httponly=True,
        samesite="Lax",
    )


def _account_key(username: str, user: User | None) -> str:
    """A new password starts a new count, wherever it was set, and makes every browser unknown again."""
    return hash_token(f"{username} {user.get_session_auth_hash() if user else ''}")


def _network_of(address: str) -> str:
    """One IPv6 subscriber has a whole /64."""
    with suppress(ValueError):
        return str(IPv6Address(address).ipv4_mapped or ip_network((address, 64), strict=False))
    return address
