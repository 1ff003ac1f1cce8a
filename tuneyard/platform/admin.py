from typing import Any

from allauth.account.admin import EmailAddress
from allauth.socialaccount.admin import SocialAccount, SocialApp, SocialToken
from django import forms
from django.contrib import admin
from django.contrib.auth.admin import UserAdmin
from django.contrib.auth.forms import AdminPasswordChangeForm, UserChangeForm
from django.contrib.auth.models import Group
from django.db import transaction
from django.db.models import Model
from django.http import HttpRequest

from tuneyard.platform import audit
from tuneyard.platform.auth.members import NEEDS_AN_OWNER
from tuneyard.platform.models import Membership, Role, Team, User

admin.site.site_header = admin.site.site_title = "Tuneyard admin"
admin.site.unregister([Group, EmailAddress, SocialAccount, SocialApp, SocialToken])

NEEDS_A_SITE_ADMIN = "This is the last site admin. Make someone else active, staff and a superuser first."
_MAKE_A_SITE_ADMIN = ("is_active", "is_staff", "is_superuser")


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


def _are_the_last_site_admins(ids: list[int]) -> bool:
    """Inside a transaction, or two admins could each step down at once, counting on the other."""
    admins = User.objects.filter(**dict.fromkeys(_MAKE_A_SITE_ADMIN, True)).order_by("pk")
    able = {
        user.pk for user in admins.select_for_update(no_key=True) if user.has_usable_password() or user.uses_provider
    }
    return bool(able) and able <= set(ids)


class UserForm(UserChangeForm):
    def clean(self) -> None:
        super().clean()
        unticked = [name for name in _MAKE_A_SITE_ADMIN if not self.cleaned_data.get(name)]
        for name in unticked if unticked and _are_the_last_site_admins([self.instance.pk]) else []:
            self.add_error(name, NEEDS_A_SITE_ADMIN)


class PasswordForm(AdminPasswordChangeForm):
    def clean(self) -> Any:
        if self.cleaned_data.get("usable_password") == "false" and _are_the_last_site_admins([self.user.pk]):
            raise forms.ValidationError({"usable_password": NEEDS_A_SITE_ADMIN})
        return super().clean()


class IdentityInline(admin.TabularInline):
    model = SocialAccount
    verbose_name, verbose_name_plural = "connection", "Single sign-on"
    fields = readonly_fields = ("date_joined",)
    max_num = 0


@admin.register(User)
class AuditedUserAdmin(AuditedAdmin, UserAdmin):
    form, change_password_form = UserForm, PasswordForm

    def get_inlines(self, request: HttpRequest, obj: Any) -> Any:
        return [IdentityInline] if obj and obj.uses_provider else []

    def save_related(self, request: HttpRequest, form: Any, *args: Any) -> None:
        super().save_related(request, form, *args)
        User.objects.filter(pk=form.instance.pk, socialaccount=None).update(uses_provider=False)

    # Django's other views that change a user have a transaction already.
    @transaction.atomic
    def response_action(self, *args: Any, **kwargs: Any) -> Any:
        return super().response_action(*args, **kwargs)

    @transaction.atomic
    def user_change_password(self, *args: Any, **kwargs: Any) -> Any:
        return super().user_change_password(*args, **kwargs)

    @transaction.atomic
    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        deleted, counts, permissions, protected = super().get_deleted_objects(objs, request)
        owners, ids = Membership.objects.filter(role=Role.OWNER), [user.pk for user in objs]
        staying = owners.filter(user__is_active=True).exclude(user__in=ids)
        last = owners.filter(user__in=ids).exclude(team__in=staying.values("team"))
        protected = [*protected, *(f"{owner}: {NEEDS_AN_OWNER}" for owner in last)]
        return deleted, counts, permissions, protected + [NEEDS_A_SITE_ADMIN] * _are_the_last_site_admins(ids)


class MembershipForm(forms.ModelForm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Its API keys, invitations and webhooks would pass to the other person.
        if self.instance.pk and "user" in self.fields:
            self.fields["user"].disabled = True
            self.fields["user"].widget.can_add_related = False


class MembershipFormSet(forms.BaseInlineFormSet):
    def clean(self) -> None:
        super().clean()
        roles = [form.cleaned_data.get("role") for form in self.forms if not form.cleaned_data.get("DELETE")]
        if Role.OWNER not in roles:
            raise forms.ValidationError(NEEDS_AN_OWNER)


class MembershipInline(admin.TabularInline):
    model = Membership
    form, formset = MembershipForm, MembershipFormSet
    extra = 0


@admin.register(Team)
class TeamAdmin(AuditedAdmin):
    inlines = [MembershipInline]
