"""Limits on signing in and on the API. Web processes count together in Redis, and each by itself without it."""

import hashlib
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from ipaddress import IPv6Address, ip_network
from typing import TypeVar

from django.conf import settings
from limits import RateLimitItem, RateLimitItemPerMinute
from limits.errors import StorageError
from limits.storage import MemoryStorage, RedisStorage
from limits.strategies import FixedWindowRateLimiter
from redis.backoff import NoBackoff
from redis.retry import Retry

from tuneyard.platform.models import Membership
from tuneyard.spec.errors import TuneyardError

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

SIGN_IN_MINUTES = 15
_WIDER = 10
_REDIS_TIMEOUT_SECONDS = 0.25
_REDIS_REST_SECONDS = 10


class RateLimitedError(TuneyardError):
    code = "rate_limited"


class Counters:
    def __init__(self, redis_url: str | None) -> None:
        self._own = FixedWindowRateLimiter(MemoryStorage())
        self._shared = FixedWindowRateLimiter(_redis(redis_url)) if redis_url else None
        self._away_until = 0.0

    def _ask(self, question: Callable[[FixedWindowRateLimiter], Result]) -> Result:
        if self._shared and time.monotonic() > self._away_until:
            try:
                return question(self._shared)
            except StorageError as error:
                # Or every request would wait for the timeout.
                self._away_until = time.monotonic() + _REDIS_REST_SECONDS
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


class SignInTry:
    """Few tries at one account from one address, and more at either alone, so that no one address locks anyone out."""

    def __init__(self, username: str, address: str) -> None:
        account, network = hashlib.sha256(username.encode(errors="replace")).hexdigest(), _network_of(address)
        self._narrow = RateLimitItemPerMinute(settings.SIGN_IN_TRIES, SIGN_IN_MINUTES)
        self._wide = RateLimitItemPerMinute(_WIDER * settings.SIGN_IN_TRIES, SIGN_IN_MINUTES)
        self._both = "sign-in", account, network
        self._either = [("sign-in-at", account), ("sign-in-from", network)]

    def begin(self) -> None:
        """Counted before the password is checked, so that tries sent at once cannot all slip through."""
        seconds = max(counters().wait(self._wide, *key) for key in self._either)
        if seconds := seconds or counters().hit(self._narrow, *self._both):
            raise _refuse(f"Too many wrong passwords. Try again in {math.ceil(seconds / 60)} min.", seconds)

    def failed(self) -> None:
        for key in self._either:
            counters().hit(self._wide, *key)

    def succeeded(self) -> None:
        counters().clear(self._narrow, *self._both)


def _network_of(address: str) -> str:
    """One IPv6 subscriber has a whole /64."""
    with suppress(ValueError):
        return str(IPv6Address(address).ipv4_mapped or ip_network((address, 64), strict=False))
    return address
