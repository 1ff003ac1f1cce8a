"""Fetching a file over HTTPS. No error quotes the URL, since it may be signed."""

from contextlib import closing
from pathlib import Path

import httpx
from django.conf import settings

from tuneyard.common.errors import TuneyardError, UnavailableError, UserError
from tuneyard.common.guarded_http import guarded_client
from tuneyard.common.tls import certificate_problem
from tuneyard.jobs.datasets.import_meter import Meter

MAX_REDIRECTS = 5


def download(address: str, target: Path, meter: Meter) -> None:
    url = httpx.URL(address)
    for _ in range(MAX_REDIRECTS + 1):
        with closing(_get(url)) as response:
            if response.has_redirect_location:
                url = _next(url, response.headers["Location"])
                continue
            if response.status_code != 200:
                raise _refusal(url.host, response.status_code)
            meter.expect(int(response.headers.get("Content-Length", 0)))
            try:
                with target.open("wb") as file:
                    # Raw: the reader unpacks a file under its own limits.
                    file.writelines(meter.counted(response.iter_raw()))
            except httpx.TransportError:
                raise UnavailableError(f"The download from {url.host} broke off.") from None
            return
    raise UserError(f"The address redirects more than {MAX_REDIRECTS} times. Give the file's own address.")


def _get(url: httpx.URL) -> httpx.Response:
    client = guarded_client(settings.ADDRESS_POLICY)
    try:
        return client.send(client.build_request("GET", url, headers={"Accept-Encoding": "identity"}), stream=True)
    except httpx.TimeoutException:
        raise UnavailableError(f"{url.host} did not answer in time.") from None
    except (httpx.TransportError, httpx.InvalidURL, ValueError) as error:
        why = certificate_problem(error) or "Check the address, and that the server can reach it."
        raise UserError(f"{url.host} did not answer over HTTPS. {why}", code="import_failed") from None


def _next(url: httpx.URL, location: str) -> httpx.URL:
    try:
        following = url.join(location)
        if following.scheme == "https" and following.host and 0 < (following.port or 443) < 2**16:
            return following
    except (httpx.InvalidURL, ValueError):
        pass
    raise UserError(f"{url.host} redirects to something that is no https address. Give the file's own address.")


def _refusal(host: str, status: int) -> TuneyardError:
    if status in (408, 429) or status >= 500:
        return UnavailableError(f"{host} answered HTTP {status}.")
    if status in (400, 401, 403):
        fix = "The address must work without signing in. If it is signed, it may have expired: make a new one."
    else:
        fix = "Check that the address leads to a file."
    return UserError(f"{host} answered HTTP {status}. {fix}", code="import_failed")
