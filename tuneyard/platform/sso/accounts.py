"""Which account belongs to the person whom the provider vouches for. A name never decides that."""

import re
from contextlib import suppress
from itertools import count
from typing import Any

from allauth.socialaccount.models import SocialAccount
from django.conf import settings
from django.core.exceptions import ValidationError
from django.core.validators import validate_email
from django.db import transaction
from django.db.models import QuerySet

from tuneyard.common.errors import UserError
from tuneyard.platform import audit
from tuneyard.platform.models import User
from tuneyard.platform.sso import groups
from tuneyard.platform.tokens import hash_token


def _identities() -> QuerySet[SocialAccount]:
    return SocialAccount.objects.filter(provider=_issuer())


def _issuer() -> str:
    # Another provider may give the same subject to another person.
    return hash_token(settings.SINGLE_SIGN_ON.issuer)


def is_connected(user: User) -> bool:
    return _identities().filter(user=user).exists()


@transaction.atomic
def admit(claims: dict[str, Any], *, connecting: User | None, is_invited: bool) -> User:
    """The person's account, with the teams that their groups give. `connecting` is signed in, and has asked for it."""
    rules, email, subject = groups.rules_for(claims), _verified_email(claims), hash_token(str(claims["sub"]))
    if identity := _identities().filter(uid=subject).first():
        if connecting and connecting.pk != identity.user_id:
            raise UserError(f"That sign-in belongs to the account {identity.user}. Ask a site admin to disconnect it.")
        user = User.objects.select_for_update(no_key=True).get(pk=identity.user_id)
    else:
        known = connecting or _only_owner_of(email)
        if not (known or rules or is_invited):
            raise UserError(
                "None of your groups has a team here. Ask to be added to one that does, or for an invitation link."
            )
        identity = _connect(user := known or User.objects.create_user(_free_name(claims)), subject)
    if not user.is_active:
        raise UserError("Your account here is turned off. Ask a site admin.")
    # An address that they have chosen here since stays, until the provider's changes.
    if email and email != identity.extra_data.get("email"):
        user.email, identity.extra_data = email, {"email": email}
        user.save(update_fields=["email"])
        identity.save(update_fields=["extra_data"])
    groups.require_listed(user, claims, rules)
    groups.apply(user, rules)
    return user


def _connect(user: User, subject: str) -> SocialAccount:
    if is_connected(user):
        raise UserError(f"The account {user} is connected to another sign-in. Ask a site admin to disconnect that.")
    user.uses_provider = True
    # A password would let them in after the provider no longer does. A site admin needs it when the provider is down.
    if not user.is_superuser:
        user.set_unusable_password()
    user.save(update_fields=["uses_provider", "password"])
    audit.record(user, "user.connect")
    return SocialAccount.objects.create(user=user, provider=_issuer(), uid=subject)


def _verified_email(claims: dict[str, Any]) -> str:
    email = claims.get("email")
    # Cognito sends the flag as text.
    if isinstance(email, str) and len(email) <= 254 and claims.get("email_verified") in (True, "true"):
        with suppress(ValidationError):
            validate_email(email)
            return email
    return ""


def _only_owner_of(email: str) -> User | None:
    """An account's address is always one that was confirmed, or that a site admin gave it."""
    # Letters outside ASCII can fold to the letters of another address.
    owners = list(User.objects.filter(email__iexact=email)[:2]) if email and email.isascii() else []
    # A site admin's may be a shared mailbox, given only for news of jobs.
    return owners[0] if len(owners) == 1 and not (owners[0].is_superuser or is_connected(owners[0])) else None


def _free_name(claims: dict[str, Any]) -> str:
    wanted = str(claims.get("preferred_username") or claims.get("email") or claims.get("name") or "")
    name = re.sub(r"[^\w.+-]+", "-", User.normalize_username(wanted).partition("@")[0]).strip("-")[:100] or "user"
    names = (name if number == 1 else f"{name}-{number}" for number in count(1))
    return next(name for name in names if not User.objects.filter(username__iexact=name).exists())
