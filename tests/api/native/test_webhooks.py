from django.core import serializers

from tests.support.receivers import receiving
from tuneyard.jobs.models import Webhook, WebhookDelivery
from tuneyard.jobs.webhooks.management import MAX_WEBHOOKS
from tuneyard.platform.encryption import decrypt
from tuneyard.platform.models import AuditEntry

# Nothing is sent in these tests.
URL = "https://ada:hush1@receiver.invalid:8443/hush2?key=hush3"


def test_the_secret_is_shown_once_and_the_url_never(ada):
    made = ada.call("POST", "webhooks", {"url": URL})
    path = f"webhooks/{made['id']}"
    replaced = ada.call("POST", f"{path}/secret")
    said = [ada.call("PATCH", path, {"url": URL, "events": ["job.failed", "job.queued", "job.failed"]})]
    said += [ada.call("POST", f"{path}/test"), *(ada.call("GET", each) for each in ("webhooks", path, "audit"))]
    said += [ada.browser().get(page).text for page in ("/team/webhooks", f"/team/{path}")]
    said += [serializers.serialize("json", kind.objects.all()) for kind in (Webhook, WebhookDelivery, AuditEntry)]

    assert (made["name"], made["origin"]) == ("receiver.invalid", "https://receiver.invalid:8443")
    assert (len(made["events"]), said[0]["events"]) == (7, ["job.queued", "job.failed"])
    assert decrypt(Webhook.objects.get().encrypted_url) == URL
    assert made["secret"] != replaced["secret"]
    assert not [word for word in ("hush1", "hush2", "hush3", made["secret"], replaced["secret"]) if word in str(said)]
    actions = [entry["action"] for entry in ada.call("GET", "audit?action=webhook")["results"]]
    assert actions == [f"webhook.{action}" for action in ("test", "change", "replace_secret", "create")]


def test_what_could_not_work_is_refused_at_its_field(ada):
    hosts = ["", "a b.invalid", "[", "a.invalid:99999", "a.invalid:0", "a.invalid:x", "xn--\x7f"]
    for url in ["a.invalid/hush", "ftp://a.invalid/hush", *(f"http://{host}/hush" for host in hosts)]:
        assert ada.refusal("POST", "webhooks", {"url": url})["fields"]["url"].startswith("Give a whole http"), url
    for events in ([], ["job.done"]):
        assert "events" in ada.refusal("POST", "webhooks", {"url": URL, "events": events})["message"]
    with receiving() as receiver:
        assert ada.refusal("POST", "webhooks", {"url": receiver.url})["code"] == "address_refused"
    assert not Webhook.objects.exists()


def test_a_team_has_only_so_many(ada):
    for _ in range(MAX_WEBHOOKS):
        ada.call("POST", "webhooks", {"url": URL})

    assert "Delete one first" in ada.refusal("POST", "webhooks", {"url": URL}, 409)["message"]
