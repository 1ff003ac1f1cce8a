"""What every page shares: a signed-in member of a team."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.contrib.auth.views import redirect_to_login
from django.core.paginator import Page, Paginator
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseBase
from django.shortcuts import render
from django.utils.cache import add_never_cache_headers
from django_htmx.http import HttpResponseClientRefresh

from tuneyard.platform.models import Membership
from tuneyard.platform.sessions import current_membership

PAGE_SIZE = 50


def member_page(view: Callable[..., HttpResponseBase]) -> Callable[..., HttpResponseBase]:
    """The view gets the acting membership after the request."""

    @wraps(view)
    def guarded(request: HttpRequest, **arguments: Any) -> HttpResponseBase:
        if "\0" in request.path:
            raise Http404
        if not request.user.is_authenticated:
            # A fragment's redirect would put the sign-in page inside the page.
            is_fragment = "HX-Request" in request.headers
            return HttpResponseClientRefresh() if is_fragment else redirect_to_login(request.get_full_path())
        if (actor := current_membership(request)) is None:
            return render(request, "accounts/no_team.html", status=403)
        response = view(request, actor, **arguments)
        add_never_cache_headers(response)
        return response

    return guarded


def show(request: HttpRequest, actor: Membership, template: str, **context: Any) -> HttpResponse:
    return render(request, template, {"actor": actor, **context})


def page_of(request: HttpRequest, rows: QuerySet[Any]) -> "Page[Any]":
    return Paginator(rows, PAGE_SIZE).get_page(request.GET.get("page"))
