from tuneyard.jobs.models import Webhook, WebhookDelivery
from tuneyard.platform.encryption import decrypt

# Nothing is sent in these tests.
FORM = {"url": "https://receiver.invalid/hook", "name": "Alerts", "events": ["job.failed"]}


def test_an_owner_adds_tests_changes_and_deletes_a_webhook(ada):
    browser = ada.browser()

    refused = browser.post("/team/webhooks", FORM | {"events": []}).text
    assert "Choose at least one event" in refused
    assert FORM["url"] in refused
    added = browser.post("/team/webhooks", FORM).text
    webhook = Webhook.objects.get()
    page = f"/team/webhooks/{webhook.id}"
    assert decrypt(webhook.encrypted_secret) in added
    assert browser.post(f"{page}/secret").context["secret"] == decrypt(Webhook.objects.get().encrypted_secret)

    log = browser.post(f"{page}/test", follow=True).text
    assert all(text in log for text in ("webhook.test", "Pending", "every 2s"))
    log = browser.post(page, {"name": "Paused", "url": "", "events": ["job.paused"]}, follow=True).text
    changed = Webhook.objects.get()
    assert (changed.name, changed.events, changed.enabled) == ("Paused", ["job.paused"], False)
    assert (changed.encrypted_url, "every 2s" in log) == (webhook.encrypted_url, False)
    browser.post(f"{page}/deliveries/{WebhookDelivery.objects.get(status='failed').id}/resend")
    assert WebhookDelivery.objects.get().status == "pending"

    assert "“Paused” is deleted" in browser.post(f"{page}/delete", follow=True).text
    assert (Webhook.objects.count(), WebhookDelivery.objects.count()) == (0, 0)
