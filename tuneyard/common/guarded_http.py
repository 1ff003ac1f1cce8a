"""An HTTP client for URLs whose host a user supplied."""

import threading
import time
from functools import lru_cache
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any
from urllib.request import getproxies, proxy_bypass

import httpcore
import httpx
from httpcore._backends.sync import SyncStream

from tuneyard.common.addresses import AddressPolicy, host_and_port


class _Head(threading.local):
    """The headers that this thread waits for. With only a limit on each read, a server could drip them for ever."""

    is_awaited = False
    due_at: float | None = None

    def seconds_left(self, timeout: float | None) -> float | None:
        if not self.is_awaited or timeout is None:
            return timeout
        self.due_at = self.due_at or time.monotonic() + timeout
        if (left := self.due_at - time.monotonic()) <= 0:
            raise httpcore.ReadTimeout("The headers took too long")
        return left


_head = _Head()


class _Stream(SyncStream):
    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        return super().read(max_bytes, _head.seconds_left(timeout))

    def start_tls(self, *args: Any, **options: Any) -> httpcore.NetworkStream:
        return _Stream(super().start_tls(*args, **options).get_extra_info("socket"))


class GuardedBackend(httpcore.SyncBackend):
    def __init__(self, policy: AddressPolicy) -> None:
        self._policy = policy

    def connect_tcp(
        self, host: str, port: int, timeout: float | None = None, *args: Any, **options: Any
    ) -> httpcore.NetworkStream:
        try:
            return _Stream(self._policy.connect(host, port, timeout))
        except OSError as error:
            kind = httpcore.ConnectTimeout if isinstance(error, TimeoutError) else httpcore.ConnectError
            raise kind(error) from error


def proxy_for(url: httpx.URL, policy: AddressPolicy) -> str | None:
    """A proxy looks the name up by itself, unchecked, so only a host that the operator names may go through one."""
    host, port = host_and_port(str(url))
    proxy = policy.names(host, port) and not proxy_bypass(host) and getproxies().get(url.scheme)
    if not proxy:
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


@lru_cache
def _through(proxy: str) -> httpx.HTTPTransport:
    return httpx.HTTPTransport(proxy=proxy)


class _GuardedTransport(httpx.HTTPTransport):
    def __init__(self, policy: AddressPolicy) -> None:
        super().__init__()
        self._policy = policy
        self._pool = httpcore.ConnectionPool(
            httpx.create_ssl_context(), max_connections=100, keepalive_expiry=5, network_backend=GuardedBackend(policy)
        )

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        proxy = proxy_for(request.url, self._policy)
        _head.is_awaited, _head.due_at = True, None
        try:
            return _through(proxy).handle_request(request) if proxy else super().handle_request(request)
        finally:
            _head.is_awaited = False


@lru_cache
def guarded_client(policy: AddressPolicy) -> httpx.Client:
    """Shared, so never closed. It follows no redirect, and raises `AddressRefusedError` before it connects."""
    # It keeps no cookie, which would carry one team's session into another's calls.
    cookies, timeout = CookieJar(DefaultCookiePolicy(allowed_domains=[])), httpx.Timeout(60, connect=10)
    return httpx.Client(transport=_GuardedTransport(policy), cookies=cookies, timeout=timeout, trust_env=False)
