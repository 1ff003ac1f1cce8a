from typing import Any

from django import forms
from django.contrib import admin
from django.contrib.auth.admin import UserAdmin
from django.contrib.auth.models import Group
from django.db.models import Model
from django.http import HttpRequest

from tuneyard.platform import audit
from tuneyard.platform.members import NEEDS_AN_OWNER
from tuneyard.platform.models import Membership, Role, Team, User

admin.site.site_header = admin.site.site_title = "Tuneyard admin"
admin.site.unregister(Group)


class AuditedAdmin(admin.ModelAdmin):
    """Writes each change to the audit log, with the names of the fields and never their values."""

    def log_addition(self, request: HttpRequest, obj: Model, message: Any) -> Any:
        self._record(request, "create", obj)
        return super().log_addition(request, obj, message)

    def log_change(self, request: HttpRequest, obj: Model, message: Any) -> Any:
        entry: Any = super().log_change(request, obj, message)
        self._record(request, "change", obj, what=entry.get_change_message())
        return entry

    def log_deletions(self, request: HttpRequest, queryset: Any) -> Any:
        for row in queryset:
            self._record(request, "delete", row)
        return super().log_deletions(request, queryset)

    def _record(self, request: HttpRequest, verb: str, row: Model, **details: str) -> None:
        assert isinstance(request.user, User)
        noun = str(self.opts.verbose_name).lower().replace(" ", "_")
        team = row if isinstance(row, Team) else getattr(row, "team", None)
        audit.record(request.user, f"{noun}.{verb}", row, team=team, **details)


@admin.register(User)
class AuditedUserAdmin(AuditedAdmin, UserAdmin):
    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        deleted, counts, permissions, protected = super().get_deleted_objects(objs, request)
        owners, ids = Membership.objects.filter(role=Role.OWNER), [user.pk for user in objs]
        last = owners.filter(user__in=ids).exclude(team__in=owners.exclude(user__in=ids).values("team"))
        return deleted, counts, permissions, [*protected, *(f"{owner}: {NEEDS_AN_OWNER}" for owner in last)]


class MembershipFormSet(forms.BaseInlineFormSet):
    def clean(self) -> None:
        super().clean()
        roles = [form.cleaned_data.get("role") for form in self.forms if not form.cleaned_data.get("DELETE")]
        if Role.OWNER not in roles:
            raise forms.ValidationError(NEEDS_AN_OWNER)


class MembershipInline(admin.TabularInline):
    model = Membership
    formset = MembershipFormSet
    extra = 0


@admin.register(Team)
class TeamAdmin(AuditedAdmin):
    inlines = [MembershipInline]
