"""A team's webhooks and their deliveries, for its owners, and each person's own emails."""

from django.http import HttpResponse
from django.shortcuts import get_object_or_404
from rest_framework.request import Request

from tuneyard.api.base import reply
from tuneyard.api.native.base import OwnerView, TeamView, whole_list
from tuneyard.api.native.openapi import paged_route, route
from tuneyard.api.native.schemas import Page
from tuneyard.jobs import models
from tuneyard.jobs.webhooks import emails, management
from tuneyard.jobs.webhooks.outbox import describe_delivery
from tuneyard.spec.webhooks import (
    NewWebhook,
    Notifications,
    NotificationsChange,
    Webhook,
    WebhookChange,
    WebhookDelivery,
    WebhookWithSecret,
)


def _present(webhook: models.Webhook) -> Webhook:
    return Webhook.model_validate(vars(webhook) | {"paused": webhook.paused})


def _with_secret(webhook: models.Webhook, secret: str) -> WebhookWithSecret:
    return WebhookWithSecret.model_validate(dict(_present(webhook)) | {"secret": secret})


class OwnNotifications(TeamView):
    @route("get_notifications", Notifications)
    def get(self, request: Request) -> HttpResponse:
        """Which emails you get about your own jobs."""
        return reply(emails.describe(self.actor.user))

    @route("update_notifications", Notifications, request=NotificationsChange)
    def patch(self, request: Request) -> HttpResponse:
        """Choose the events that you get an email for."""
        emails.change(self.actor.user, self.body(NotificationsChange))
        return reply(emails.describe(self.actor.user))


class WebhookView(OwnerView):
    @property
    def webhook(self) -> models.Webhook:
        return get_object_or_404(self.actor.team.webhooks, pk=self.kwargs["id"])

    @property
    def delivery(self) -> models.WebhookDelivery:
        return get_object_or_404(self.webhook.deliveries, pk=self.kwargs["delivery_id"])


class Webhooks(WebhookView):
    @route("list_webhooks", Page[Webhook])
    def get(self, request: Request) -> HttpResponse:
        """The team's webhooks, newest first. Only owners may use these routes."""
        return whole_list(map(_present, self.actor.team.webhooks.order_by("-created_at")))

    @route("create_webhook", {201: WebhookWithSecret}, request=NewWebhook)
    def post(self, request: Request) -> HttpResponse:
        """Have a URL told when a job's status changes. The reply holds the secret, this once."""
        return reply(_with_secret(*management.create(self.actor, self.body(NewWebhook))), 201)


class WebhookDetail(WebhookView):
    @route("get_webhook", Webhook)
    def get(self, request: Request, id: str) -> HttpResponse:
        """The webhook, without its secret or its whole URL."""
        return reply(_present(self.webhook))

    @route("update_webhook", Webhook, request=WebhookChange)
    def patch(self, request: Request, id: str) -> HttpResponse:
        """Change it, or turn it on or off. Pending deliveries go to the new URL."""
        webhook = self.webhook
        management.change(self.actor, webhook, self.body(WebhookChange))
        return reply(_present(webhook))

    @route("delete_webhook", {204: None})
    def delete(self, request: Request, id: str) -> HttpResponse:
        """Delete it, with its deliveries."""
        management.delete(self.actor, self.webhook)
        return reply()


class Confirm(WebhookView):
    @route("confirm_webhook", Webhook, request=None)
    def post(self, request: Request, id: str) -> HttpResponse:
        """Let a paused webhook go on, and send what has waited. Safe to repeat."""
        webhook = self.webhook
        management.confirm(self.actor, webhook)
        return reply(_present(webhook))


class Secret(WebhookView):
    @route("replace_webhook_secret", WebhookWithSecret, request=None)
    def post(self, request: Request, id: str) -> HttpResponse:
        """Make a new secret. For 24 hours, messages are signed with the old one too."""
        webhook = self.webhook
        return reply(_with_secret(webhook, management.replace_secret(self.actor, webhook)))


class SendTest(WebhookView):
    @route("test_webhook", {202: WebhookDelivery}, request=None)
    def post(self, request: Request, id: str) -> HttpResponse:
        """Queue a `webhook.test` message, which is tried once. Read the delivery for the outcome."""
        return reply(describe_delivery(management.send_test(self.actor, self.webhook)), 202)


class Deliveries(WebhookView):
    @paged_route("list_webhook_deliveries", WebhookDelivery)
    def get(self, request: Request, id: str) -> HttpResponse:
        """The deliveries of the last 30 days, newest first."""
        return self.page(self.webhook.deliveries.all(), describe_delivery)


class DeliveryDetail(WebhookView):
    @route("get_webhook_delivery", WebhookDelivery)
    def get(self, request: Request, id: str, delivery_id: str) -> HttpResponse:
        """Its message and its tries."""
        return reply(describe_delivery(self.delivery))


class Resend(WebhookView):
    @route("resend_webhook_delivery", {202: WebhookDelivery}, request=None)
    def post(self, request: Request, id: str, delivery_id: str) -> HttpResponse:
        """Send the same message again now, with the same `webhook-id` and a new round of retries."""
        delivery = self.delivery
        management.resend(self.actor, delivery)
        return reply(describe_delivery(delivery), 202)
