"""Signing in and out. The admin site sends people here too, so that one limit covers both."""

from typing import Any

from django.conf import settings
from django.contrib.auth import views as auth
from django.contrib.auth.forms import AuthenticationForm
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.utils.http import url_has_allowed_host_and_scheme
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_GET, require_POST

from tuneyard.platform import audit
from tuneyard.platform.auth.proxies import claimed_address
from tuneyard.platform.auth.rate_limits import RateLimitedError, SignInTry, remember_browser
from tuneyard.platform.models import User
from tuneyard.platform.sso import provider


def ways_to_sign_in() -> dict[str, Any]:
    """For a page's context."""
    return {"provider": settings.SINGLE_SIGN_ON and settings.SINGLE_SIGN_ON.name, "passwords": settings.PASSWORDS}


class SignIn(auth.LoginView):
    template_name = "accounts/sign_in.html"

    def get_context_data(self, **kwargs: Any) -> dict[str, Any]:
        return super().get_context_data(**kwargs, **ways_to_sign_in())

    def post(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        if not settings.PASSWORDS:
            return self.render_to_response(self.get_context_data(form=AuthenticationForm()), status=403)
        form = self.get_form()
        # As the form will read it, or each spelling of a name would have tries of its own.
        username = form.fields["username"].to_python(request.POST.get("username", "")) or ""
        account = User.objects.filter(username=username).first() if username.isprintable() else None
        sign_in = SignInTry(request, username, account)
        try:
            sign_in.begin()
        except RateLimitedError as error:
            context = self.get_context_data(form=AuthenticationForm(initial={"username": username}), error=error)
            return self.render_to_response(context, status=429, headers={"Retry-After": error.retry_after_seconds})
        if form.is_valid():
            sign_in.succeeded()
            user, details = form.get_user(), {"untrusted_proxy": True} if claimed_address(request) else {}
            audit.record(user, "user.sign_in", None, team=None, **details)
            remember_browser(response := self.form_valid(form), user)
            return response
        sign_in.failed()
        # A name that is no account's is left out: it is often a password in the wrong box.
        audit.record(None, "user.sign_in_failed", account)
        return self.form_invalid(form)


@never_cache
@require_POST
def start_single_sign_on(request: HttpRequest) -> HttpResponse:
    if not settings.SINGLE_SIGN_ON:
        return redirect("sign-in")
    wanted = request.POST.get("next", "")
    is_ours = wanted.startswith("/") and wanted.isprintable() and url_has_allowed_host_and_scheme(wanted, None)
    response = provider.start(request, wanted if is_ours else reverse("jobs"), connect="connect" in request.POST)
    if (address := response["Location"]).startswith("/"):
        return response
    # Under `form-action 'self'`, a browser follows no redirect from a form to another site.
    response = render(request, "accounts/to_provider.html", {"address": address, **ways_to_sign_in()})
    response["Refresh"] = f"0; url={address}"
    return response


@never_cache
@require_GET
def finish_single_sign_on(request: HttpRequest) -> HttpResponse:
    return provider.finish(request) if settings.SINGLE_SIGN_ON else redirect("sign-in")


class SignOut(auth.LogoutView):
    def post(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        if isinstance(request.user, User):
            audit.record(request.user, "user.sign_out")
        return super().post(request, *args, **kwargs)
