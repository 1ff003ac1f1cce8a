"""All contact with django-allauth's sign-in. It ends in `Adapter.pre_social_login`, so none of its pages is used."""

import logging
import re
from typing import Any, NoReturn

from allauth.core.exceptions import ImmediateHttpResponse
from allauth.socialaccount.adapter import DefaultSocialAccountAdapter
from allauth.socialaccount.models import SocialApp, SocialLogin
from allauth.socialaccount.providers.base.constants import AuthError
from allauth.socialaccount.providers.oauth2.client import OAuth2Error
from allauth.socialaccount.providers.oauth2.views import OAuth2CallbackView
from allauth.socialaccount.providers.openid_connect.provider import OpenIDConnectProvider
from allauth.socialaccount.providers.openid_connect.views import OpenIDConnectOAuth2Adapter
from django.conf import settings
from django.contrib import messages
from django.contrib.auth import login
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse
from django.utils.http import urlencode

from tuneyard.common.errors import UserError
from tuneyard.platform import audit
from tuneyard.platform.models import Invitation, User
from tuneyard.platform.sso import accounts

logger = logging.getLogger(__name__)

_ID = "sso"
_NEEDED = {"issuer", "authorization_endpoint", "token_endpoint", "userinfo_endpoint", "jwks_uri"}
# Groups are read at each sign-in, so a session is short.
_SESSION_SECONDS = 12 * 3600


def start(request: HttpRequest, next_url: str, *, connect: bool) -> HttpResponse:
    """A redirect to the provider, or back here with a message."""
    data = {"connect": request.user.pk if connect else None}
    return Adapter(request).get_provider(request, _ID).redirect(request, "login", next_url, data)


def finish(request: HttpRequest) -> HttpResponse:
    return OAuth2CallbackView.adapter_view(_Protocol(request, _ID))(request)


class _Protocol(OpenIDConnectOAuth2Adapter):
    @property
    def openid_config(self) -> dict[str, Any]:
        config = super().openid_config
        if missing := _NEEDED - config.keys():
            raise OAuth2Error(f"The issuer's openid-configuration has no {', '.join(sorted(missing))}.")
        return config

    @property
    def basic_auth(self) -> bool:
        """The standard's default. allauth prefers the other way, which a strict provider refuses by default."""
        config, basic = settings.SINGLE_SIGN_ON, "client_secret_basic"
        # Providers disagree on how that header escapes other characters.
        is_plain = all(re.fullmatch(r"[\w.~-]+", text, re.ASCII) for text in (config.client_id, config.client_secret))
        return is_plain and basic in self.openid_config.get("token_endpoint_auth_methods_supported", [basic])

    def get_callback_url(self, request: HttpRequest, app: SocialApp) -> str:
        return settings.PUBLIC_URL + reverse("sso-callback")

    def complete_login(self, request: HttpRequest, app: SocialApp, token: Any, **kwargs: Any) -> SocialLogin:
        signed_in = super().complete_login(request, app, token, **kwargs)
        said = signed_in.account.extra_data
        if said.get("id_token", {}).get("sub") != said["userinfo"]["sub"]:
            raise OAuth2Error("The ID token is missing, or is of another person than the user info.")
        return signed_in


class Provider(OpenIDConnectProvider):
    oauth2_adapter_class = _Protocol


class Adapter(DefaultSocialAccountAdapter):
    def list_apps(self, request: HttpRequest, provider: Any = None, client_id: Any = None) -> list[SocialApp]:
        config = settings.SINGLE_SIGN_ON
        options = {"server_url": config.issuer, "scope": config.scopes, "oauth_pkce_enabled": True}
        keys = {"client_id": config.client_id, "secret": config.client_secret}
        return [SocialApp(provider=Provider.id, provider_id=_ID, name=config.name, settings=options, **keys)]

    def pre_social_login(self, request: HttpRequest, sociallogin: SocialLogin) -> NoReturn:
        said, state = sociallogin.account.extra_data, sociallogin.state
        # Some providers list groups in the one, and some in the other. An address and its flag must come from the same.
        claims = said["id_token"] | {"email_verified": None} | said["userinfo"]
        if claims.get("email") == said["id_token"].get("email") and claims["email_verified"] is None:
            claims["email_verified"] = said["id_token"].get("email_verified")
        asked = isinstance(request.user, User) and state["data"]["connect"] == request.user.pk
        invitation = Invitation.find(state["next"].removeprefix("/invitations/"))
        try:
            user = accounts.admit(claims, connecting=request.user if asked else None, is_invited=bool(invitation))  # type: ignore[arg-type]
        except UserError as refusal:
            audit.record(None, "user.sign_in_failed", subject_at_provider=claims["sub"], reason=refusal.message)
            _turn_back(request, refusal.message, state)
        if asked:
            # Its password may be gone, and the session with it.
            request.session.flush()
            messages.success(request, f"You can now sign in with {settings.SINGLE_SIGN_ON.name}.")
        login(request, user)
        request.session.set_expiry(_SESSION_SECONDS)
        audit.record(user, "user.sign_in", by="provider")
        raise ImmediateHttpResponse(redirect(state["next"]))

    def on_authentication_error(
        self, request: HttpRequest, provider: Any, error: Any = None, exception: Any = None, extra_context: Any = None
    ) -> NoReturn:
        state, name = extra_context.get("state"), settings.SINGLE_SIGN_ON.name
        if error == AuthError.CANCELLED:
            _turn_back(request, f"Signing in with {name} was cancelled, or is not allowed for you.", state)
        if exception is None and state is None:
            _turn_back(request, "That sign-in took too long, or began in another browser. Try again.", None)
        told = [request.GET.get(name) for name in ("error", "error_description")]
        cause = (exception.__cause__ or exception) if exception else told
        logger.warning("Single sign-on failed. Check the TUNEYARD_OIDC_* settings. The cause: %.500r", cause)
        _turn_back(request, f"Signing in with {name} failed. Try again, or ask the operator to see the log.", state)


def _turn_back(request: HttpRequest, message: str, state: dict[str, Any] | None) -> NoReturn:
    messages.error(request, message)
    query = f"?{urlencode({'next': state['next']})}" if state else ""
    raise ImmediateHttpResponse(redirect("account" if request.user.is_authenticated else reverse("sign-in") + query))
