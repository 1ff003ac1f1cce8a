"""The account page: API keys, email, saved secrets and the password."""

from typing import Any, cast

from django.conf import settings
from django.contrib import messages
from django.contrib.auth import update_session_auth_hash
from django.contrib.auth.forms import PasswordChangeForm
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.utils import timezone
from django.views.decorators.http import require_POST

from tuneyard.common.errors import TuneyardError, UserError
from tuneyard.frontend.forms import EmailForm, KeyForm, SecretForm, ServerSecretForm
from tuneyard.frontend.views.base import personal_page, show, viewer_page
from tuneyard.frontend.views.sign_in import ways_to_sign_in
from tuneyard.jobs.webhooks import emails
from tuneyard.platform import audit
from tuneyard.platform.auth import email_addresses
from tuneyard.platform.models import ApiKey, Membership, Secret, User
from tuneyard.platform.sso.accounts import is_connected
from tuneyard.spec.webhooks import JOB_EVENT_TYPES, NotificationsChange

_SECRET_USES = {
    Secret.Kind.WANDB: "Lets your jobs log to W&B.",
    Secret.Kind.SWANLAB: "Lets your jobs log to SwanLab.",
    Secret.Kind.MLFLOW: "A token, or USER:PASSWORD.",
    Secret.Kind.HUB: "For gated or private models and datasets, and for pushing exports.",
}
_EVENT_WORDS = {
    "job.succeeded": "succeeds",
    "job.failed": "fails",
    "job.blocked": "cannot start",
    "job.cancelled": "is cancelled",
    "job.running": "starts",
    "job.paused": "is paused",
    "job.queued": "is queued",
}


def _user(request: HttpRequest) -> User:
    return cast(User, request.user)


def _page(request: HttpRequest, actor: Membership | None, **context: Any) -> HttpResponse:
    saved = dict(_user(request).secrets.values_list("kind", "saved_at"))
    password_form = context.pop("password_form", None) or PasswordChangeForm(_user(request))
    password_form.fields["old_password"].widget.attrs.pop("autofocus")
    return show(
        request,
        actor,
        "accounts/account.html",
        keys=actor and actor.api_keys.order_by("-created_at"),
        secrets=[{"kind": kind, "use": use, "saved_at": saved.get(kind)} for kind, use in _SECRET_USES.items()],
        password_form=password_form,
        is_connected=settings.SINGLE_SIGN_ON and is_connected(_user(request)),
        **ways_to_sign_in(),
        notifications=emails.describe(_user(request)),
        event_words=_EVENT_WORDS,
        **{"key_form": KeyForm(), "email_form": EmailForm(), **context},
    )


@personal_page
def account(request: HttpRequest, actor: Membership | None) -> HttpResponse:
    return _page(request, actor)


@require_POST
@viewer_page
def create_key(request: HttpRequest, actor: Membership) -> HttpResponse:
    form = KeyForm(request.POST)
    if not form.is_valid():
        return _page(request, actor, key_form=form)
    access = form.cleaned_data["access"]
    limits = {"read_only": access == "read", "endpoints_only": access == "endpoints"}
    key, token = ApiKey.issue(actor, form.cleaned_data["name"], **limits, expires_at=form.expires_at)
    audit.record(actor, "key.create", key, team=actor.team, **limits, expires_at=key.expires_at)
    # No redirect, since the token would have to be stored to survive one.
    return _page(request, actor, new_token=token)


@require_POST
@viewer_page
def revoke_key(request: HttpRequest, actor: Membership, id: str) -> HttpResponse:
    key = get_object_or_404(actor.api_keys, pk=id)
    if actor.api_keys.filter(pk=id, revoked_at=None).update(revoked_at=timezone.now()):
        audit.record(actor, "key.revoke", key)
    messages.success(request, f"The key “{key.name}” no longer works.")
    return redirect("account")


@require_POST
@personal_page
def save_secret(request: HttpRequest, actor: Membership | None, kind: str) -> HttpResponse:
    if kind not in Secret.Kind.values:
        raise Http404
    label, form = (
        Secret.Kind(kind).label,
        (ServerSecretForm if kind == Secret.Kind.MLFLOW else SecretForm)(request.POST),
    )
    if "remove" in request.POST:
        _user(request).secrets.filter(kind=kind).delete()
        audit.record(_user(request), "secret.remove", kind=kind)
        messages.success(request, f"Your {label} is removed.")
    elif form.is_valid():
        _user(request).save_secret(Secret.Kind(kind), form.cleaned_data["value"])
        audit.record(_user(request), "secret.save", kind=kind)
        messages.success(request, f"Your {label} is saved.")
    else:
        return _page(request, actor, wrong_secret=kind)
    return redirect("account")


@require_POST
@personal_page
def change_email(request: HttpRequest, actor: Membership | None) -> HttpResponse:
    if (form := EmailForm(request.POST)).is_valid():
        try:
            email_addresses.ask_to_confirm(_user(request), address := form.cleaned_data["email"])
            messages.success(request, f"Open the link that has been sent to {address}.")
            return redirect("account")
        except TuneyardError as error:
            form.add_error("email", error.message)
    return _page(request, actor, email_form=form)


@personal_page
def confirm_email(request: HttpRequest, actor: Membership | None) -> HttpResponse:
    try:
        email_addresses.confirm(_user(request), request.GET.get("token", ""))
        messages.success(request, f"News of your jobs now goes to {_user(request).email}.")
    except UserError as error:
        messages.error(request, error.message)
    return redirect("account")


@require_POST
@personal_page
def choose_emails(request: HttpRequest, actor: Membership | None) -> HttpResponse:
    chosen = [kind for kind in JOB_EVENT_TYPES if kind in request.POST.getlist("events")]
    emails.change(_user(request), NotificationsChange(events=chosen))
    messages.success(request, "Your choice of emails is saved.")
    return redirect("account")


@require_POST
@personal_page
def change_password(request: HttpRequest, actor: Membership | None) -> HttpResponse:
    if not settings.PASSWORDS:
        raise PermissionDenied("Passwords are turned off on this server.")
    form = PasswordChangeForm(_user(request), request.POST)
    if not form.is_valid():
        return _page(request, actor, password_form=form)
    update_session_auth_hash(request, form.save())
    audit.record(_user(request), "user.change_password")
    messages.success(request, "Your password is changed.")
    return redirect("account")
