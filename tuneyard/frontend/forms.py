"""The small forms of the account and team pages."""

from datetime import datetime, timedelta
from typing import Any

from django import forms
from django.contrib.auth.forms import UserCreationForm
from django.utils import timezone

from tuneyard.platform.models import Role, Team, User
from tuneyard.spec.tracking import Mlflow


class KeyForm(forms.Form):
    name = forms.CharField(max_length=100, widget=forms.TextInput({"placeholder": "What will use it"}))
    access = forms.ChoiceField(choices=[("full", "Full"), ("read", "Read-only"), ("endpoints", "Endpoints only")])
    days = forms.TypedChoiceField(
        label="Expires",
        choices=[("", "Never"), (7, "In 7 days"), (30, "In 30 days"), (90, "In 90 days"), (365, "In a year")],
        coerce=int,
        required=False,
    )

    @property
    def expires_at(self) -> datetime | None:
        days = self.cleaned_data["days"]
        return timezone.now() + timedelta(days=days) if days else None


class SecretForm(forms.Form):
    value = forms.RegexField(r"^[!-~]+$", max_length=500, strip=True)


class ServerSecretForm(forms.Form):
    url = forms.RegexField(r"^https?://[!-~]+$", max_length=500, strip=True)
    value = forms.RegexField(r"^[ -~]+$", max_length=4096, strip=True)

    def clean(self) -> dict[str, Any]:
        given = self.cleaned_data
        return given if self.errors else {"value": f"{Mlflow(url=given['url']).url} {given['value']}"}


class EmailForm(forms.Form):
    email = forms.EmailField(label="Your address", max_length=254)


class RoleForm(forms.Form):
    role = forms.ChoiceField(label="Invite someone as", choices=Role, initial=Role.MEMBER)


class TeamForm(forms.ModelForm):
    class Meta:
        model = Team
        fields = ["name"]
        labels = {"name": "Name of a new team"}


class SignUpForm(UserCreationForm):
    class Meta:
        model = User
        fields = ["username"]
