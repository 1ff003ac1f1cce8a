"""What a site admin manages: regions and their stores, GPU types, and worker tokens."""

from typing import Any

from django import forms
from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest

from tuneyard.jobs.models import Bucket, GpuType, Region, Worker, WorkerToken
from tuneyard.jobs.storages import check_bucket
from tuneyard.platform.encryption import encrypt
from tuneyard.platform.tokens import hash_token, new_token
from tuneyard.spec.errors import TuneyardError


class NamedAdmin(admin.ModelAdmin):
    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> list[str]:
        # The name is the primary key, so editing it would make a second row.
        return ["name"] if obj else []


admin.site.register(Region, NamedAdmin, list_display=["name", "bucket"])
admin.site.register(GpuType, NamedAdmin, list_display=["name", "memory_gib"])


class BucketForm(forms.ModelForm):
    secret_key = forms.CharField(widget=forms.PasswordInput, required=False, help_text="Empty keeps the saved one.")

    class Meta:
        model = Bucket
        fields = ["kind", "name", "endpoint", "worker_endpoint", "browser_endpoint", "s3_region", "access_key_id"]

    def clean(self) -> None:
        if self.errors:
            return
        if secret_key := self.cleaned_data["secret_key"]:
            self.instance.encrypted_secret_key = encrypt(secret_key)
        values = {name: self.cleaned_data[name] for name in self.Meta.fields}
        candidate = Bucket(**values, encrypted_secret_key=self.instance.encrypted_secret_key)
        try:
            check_bucket(candidate, "tuneyard")
        except TuneyardError as error:
            raise forms.ValidationError(error.message) from error
        self.cleaned_data["s3_region"] = candidate.s3_region


@admin.register(Bucket)
class BucketAdmin(admin.ModelAdmin):
    form = BucketForm
    list_display = ["name", "kind", "endpoint"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Bucket]:
        return Bucket.objects.filter(team=None)


@admin.register(WorkerToken)
class WorkerTokenAdmin(admin.ModelAdmin):
    list_display = ["name", "created_at", "revoked"]

    def save_model(self, request: HttpRequest, obj: WorkerToken, form: Any, change: bool) -> None:
        if not change:
            token = new_token("tyw")
            obj.token_hash = hash_token(token)
            messages.warning(request, f"Copy this now; it is not shown again: TUNEYARD_WORKER_TOKEN={token}")
        obj.save()


@admin.register(Worker)
class WorkerAdmin(admin.ModelAdmin):
    list_display = ["name", "region", "online", "last_seen_at"]
    readonly_fields = ["name", "region", "token", "devices", "ram_gib", "free_ram_gib", "model_keys", "last_seen_at"]
    exclude = ["instance"]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False
