"""Email through the operator's SMTP server."""

import smtplib
from email.header import Header
from urllib.parse import urlsplit

from django.conf import settings
from django.core.mail import EmailMessage
from django.core.mail.backends.smtp import EmailBackend

from tuneyard.common.errors import UnavailableError
from tuneyard.common.tls import certificate_problem

NO_MAIL = "This server sends no email. Ask its operator to set TUNEYARD_SMTP_URL."


def one_line(text: str) -> str:
    return " ".join("".join(character if character.isprintable() else " " for character in text).split())


def send(address: str, subject: str, body: str, message_id: str) -> None:
    """A message that is sent again has the same id, by which most mailboxes drop it."""
    if not settings.EMAIL_HOST:
        raise UnavailableError(NO_MAIL)
    subject = one_line(subject)
    if "=?" in subject:
        # A mail program would decode what follows, unless the whole subject is encoded.
        subject = " ".join(Header(subject, "utf-8").encode().split())
    host = urlsplit(settings.PUBLIC_URL).hostname
    headers = {"Message-ID": f"<{message_id}@{host}>", "Auto-Submitted": "auto-generated"}
    try:
        EmailMessage(subject, body, to=[address], headers=headers, connection=EmailBackend()).send()
    except smtplib.SMTPRecipientsRefused:
        raise UnavailableError(f"The mail server refused {address}. Check the address.") from None
    except OSError as error:
        cause = certificate_problem(error) or f"{one_line(str(error))[:200].rstrip('.')}."
        raise UnavailableError(f"The mail server took no message: {cause} Tell the operator.") from None
