"""An account has an address only once its owner has opened a link that was sent there."""

from datetime import timedelta

from django.conf import settings
from django.core import signing
from django.urls import reverse
from django.utils.http import urlencode

from tuneyard.common.errors import UserError
from tuneyard.platform import audit, mail
from tuneyard.platform.auth.rate_limits import count_email
from tuneyard.platform.models import User
from tuneyard.platform.tokens import new_id

_LINK_LIFETIME = timedelta(days=1)


def _salt(user: User) -> str:
    """A link works for one account, until its address changes."""
    return f"tuneyard.email {user.pk} {user.email}"


def ask_to_confirm(user: User, address: str) -> None:
    count_email(user)
    query = urlencode({"token": signing.dumps(address, salt=_salt(user))})
    body = (
        f"To have news of your jobs sent here, open this link within a day, signed in as {user.username}:\n\n"
        f"{settings.PUBLIC_URL}{reverse('confirm-email')}?{query}\n\n"
        "If you did not ask for this, do nothing, and show the link to nobody.\n"
    )
    mail.send(address, "Confirm your address for Tuneyard", body, new_id("msg"))


def confirm(user: User, token: str) -> None:
    try:
        user.email = signing.loads(token, salt=_salt(user), max_age=_LINK_LIFETIME)
    except signing.BadSignature:
        raise UserError("That link is used, too old, or for another account. Ask for a new one.") from None
    user.save(update_fields=["email"])
    audit.record(user, "user.change_email")
