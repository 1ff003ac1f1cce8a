"""The client's methods for email and webhooks."""

from collections.abc import Sequence

from tuneyard.client.base import BaseClient, path_of
from tuneyard.spec.replies import read_reply
from tuneyard.spec.webhooks import Notifications, Webhook, WebhookDelivery, WebhookWithSecret


class NotificationMethods(BaseClient):
    def notifications(self) -> Notifications:
        """Which emails you get about your own jobs."""
        return read_reply(Notifications, self._server.call("GET", "me/notifications"))

    def set_notifications(self, events: Sequence[str]) -> Notifications:
        """No events means no email. The address is set on the account page."""
        return read_reply(Notifications, self._server.call("PATCH", "me/notifications", json={"events": events}))

    def webhooks(self) -> list[Webhook]:
        return [read_reply(Webhook, item) for item in self._server.listing("webhooks")]

    def create_webhook(
        self, url: str, *, format: str | None = None, name: str | None = None, events: Sequence[str] | None = None
    ) -> WebhookWithSecret:
        """For a team's owners. `format` is `standard`, `slack` or `teams`, and is otherwise told from the URL."""
        asked = {"url": url, "format": format, "name": name, "events": events}
        return read_reply(WebhookWithSecret, self._server.request("POST", "webhooks", json=asked).json())

    def test_webhook(self, webhook: str | Webhook) -> WebhookDelivery:
        return read_reply(WebhookDelivery, self._server.call("POST", f"{path_of('webhooks', webhook)}/test"))

    def delete_webhook(self, webhook: str | Webhook) -> None:
        self._delete(path_of("webhooks", webhook))
