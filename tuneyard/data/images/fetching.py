"""An image at an address that a row names."""

import time
from contextlib import closing

import httpx

from tuneyard import __version__
from tuneyard.common.addresses import AddressPolicy, AddressRefusedError
from tuneyard.common.guarded_http import guarded_client
from tuneyard.data.images.decoding import ImageError, check_bytes

_SECONDS = 20
_REDIRECTS = 5
# Bytes as they are, since a compressed answer could expand without end.
_HEADERS = {"Accept": "image/*", "Accept-Encoding": "identity", "User-Agent": f"Tuneyard/{__version__}"}


def fetch(url: str, policy: AddressPolicy) -> bytes:
    deadline = time.monotonic() + _SECONDS
    try:
        for _ in range(_REDIRECTS + 1):
            timeout = httpx.Timeout(max(deadline - time.monotonic(), 0.1)).as_dict()
            # Not built by the client, which is shared and would add the cookies that others were given.
            request = httpx.Request("GET", url, headers=_HEADERS, extensions={"timeout": timeout})
            with closing(guarded_client(policy).send(request, stream=True)) as response:
                if response.next_request is None:
                    return _body(response, deadline)
                url = str(response.next_request.url)
        cause = "it redirects too often"
    except AddressRefusedError as error:
        raise ImageError(f"was not fetched: {error.message}") from None
    except httpx.TimeoutException:
        cause = f"it took more than {_SECONDS} s"
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        cause = str(error)[:100].rstrip(".") or "the connection failed"
    raise ImageError(f"could not be fetched: {cause}. Correct its address, or remove the row.")


def _body(response: httpx.Response, deadline: float) -> bytes:
    if response.status_code != 200:
        raise httpx.HTTPError(f"its server answered {response.status_code}")
    body = bytearray()
    for chunk in response.iter_raw():
        body += chunk
        check_bytes(len(body))
        if time.monotonic() > deadline:
            raise httpx.ReadTimeout("")
    return bytes(body)
