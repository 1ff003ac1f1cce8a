"""The audit log's page."""

from django.http import HttpRequest, HttpResponse

from tuneyard.frontend.views.base import owner_page, page_of, show
from tuneyard.platform import audit
from tuneyard.platform.models import Membership


@owner_page
def audit_log(request: HttpRequest, actor: Membership) -> HttpResponse:
    entries = audit.visible_to(actor, request.GET.get("action", ""), request.GET.get("user", ""))
    return show(request, actor, "accounts/audit.html", page=page_of(request, entries))
