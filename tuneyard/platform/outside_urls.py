"""A URL that a user gives, and that the server will call."""

from ipaddress import ip_address

import httpx
from django.conf import settings

from tuneyard.common.addresses import AddressRefusedError, host_and_port
from tuneyard.common.errors import FieldError


def read_url(text: str, example: str, field: str = "url") -> httpx.URL:
    """No error quotes the URL, since it may hold a secret."""
    try:
        url = httpx.URL(text.strip())
        host, port = host_and_port(str(url))
        is_sound = url.scheme in ("http", "https") and host and "%" not in host and url.port != 0
    except (httpx.InvalidURL, ValueError):
        is_sound = False
    if not is_sound:
        raise FieldError(field, f"Give a whole http or https URL, such as {example}.")
    try:
        ip_address(host)
        settings.ADDRESS_POLICY.resolve(host, port)
    except ValueError:
        pass  # A name is checked at each try, since where it leads can change.
    except AddressRefusedError as refusal:
        raise FieldError(field, refusal.message, code=refusal.code) from None
    return url


def read_base_url(text: str, example: str, field: str = "url") -> str:
    """One that is stored and shown, and so may hold no secret."""
    url = read_url(text, example, field)
    if url.userinfo or url.query or url.fragment:
        raise FieldError(
            field, f"The URL is shown to your team. Give it with no password, query or fragment: {example}."
        )
    return str(url).rstrip("/")
