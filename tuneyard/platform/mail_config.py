"""The operator's SMTP server, as Django's settings."""

from contextlib import suppress
from email.utils import parseaddr
from typing import NamedTuple
from urllib.parse import urlsplit

from tuneyard.common.errors import UserError

_PORTS = {"smtp": 587, "smtps": 465, "smtp+plain": 25}


class MailServer(NamedTuple):
    host: str = ""
    port: int = 0
    starts_tls: bool = False
    has_tls: bool = False


def read_mail_server(url: str, sender: str) -> MailServer:
    if not url.strip():
        return MailServer()
    if "@" not in parseaddr(sender)[1] or not sender.isprintable():
        raise UserError("Set TUNEYARD_EMAIL_FROM to the address that email comes from, such as tuneyard@example.com.")
    with suppress(ValueError):
        parts = urlsplit(url.strip())
        if parts.scheme in _PORTS and parts.hostname and "@" not in url and not (parts.path.strip("/") or parts.query):
            port = parts.port or _PORTS[parts.scheme]
            has_tls = parts.scheme == "smtps" or port == _PORTS["smtps"]
            return MailServer(parts.hostname, port, parts.scheme == "smtp" and not has_tls, has_tls)
    raise UserError(
        "Set TUNEYARD_SMTP_URL to smtp://HOST:PORT for STARTTLS, smtps:// for TLS, or smtp+plain:// for neither. "
        "A user and a password go in TUNEYARD_SMTP_USER and TUNEYARD_SMTP_PASSWORD."
    )
