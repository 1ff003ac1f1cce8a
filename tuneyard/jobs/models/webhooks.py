from datetime import datetime
from typing import Any

from django.db import models
from django.db.models import Q

from tuneyard.platform.models import Membership, Team, User, id_field


class Webhook(models.Model):
    EMAIL = "email"

    id = id_field("hook")
    team = models.ForeignKey(Team, models.CASCADE, null=True, related_name="webhooks")
    # In place of a team and a URL: the person who is sent email about their own jobs.
    recipient = models.OneToOneField(User, models.CASCADE, null=True, related_name="+")
    # A `spec.webhooks.WebhookFormat`, or EMAIL.
    format = models.CharField(max_length=16, default="standard")
    name = models.CharField(max_length=200)
    # A URL's path or password is often a secret, so only its origin is ever shown.
    encrypted_url = models.TextField()
    origin = models.TextField()
    events = models.JSONField()
    enabled = models.BooleanField(default=True)
    # Who gave its URL, or confirmed it later. The receiver may be theirs, so it is paused once they are no owner.
    confirmed_by = models.ForeignKey(Membership, models.SET_NULL, null=True, related_name="webhooks", db_index=False)
    encrypted_secret = models.TextField()
    # Replaced secrets, each encrypted, with the Unix time until which it signs too.
    old_secrets = models.JSONField(default=list)
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return self.name

    @property
    def paused(self) -> bool:
        return not Membership.managing().filter(pk=self.confirmed_by_id or 0).exists()

    def old_secrets_at(self, now: datetime) -> list[dict[str, Any]]:
        return [old for old in self.old_secrets if now.timestamp() < old["expires_at"]]


class WebhookDelivery(models.Model):
    """One message for one webhook. Its id is the `webhook-id` of every try."""

    class Status(models.TextChoices):
        PENDING = "pending"
        SUCCEEDED = "succeeded"
        FAILED = "failed"

    id = id_field("msg")
    # With a constraint, deleting a webhook could fail a job's status change. The periodic clean-up removes orphans.
    webhook = models.ForeignKey(Webhook, models.CASCADE, related_name="deliveries", db_constraint=False, db_index=False)
    body = models.TextField()
    status = models.CharField(max_length=16, choices=Status, default=Status.PENDING)
    # Set while it is pending. During a try, it is when another process may take over.
    due_at = models.DateTimeField(null=True)
    failure_count = models.PositiveSmallIntegerField(default=0)
    tries = models.JSONField(default=list)
    created_at = models.DateTimeField(db_index=True)

    class Meta:
        indexes = [
            models.Index(fields=["webhook", "-created_at"]),
            models.Index(fields=["due_at"], condition=Q(due_at__isnull=False), name="due_deliveries"),
        ]
