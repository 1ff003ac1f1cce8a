import json
from datetime import timedelta

import openai
import pytest
import standardwebhooks
from django.db import transaction
from django.utils import timezone

from tests.support.processes import wait_for
from tests.support.receivers import dispatch, misbehaving, receiving
from tests.support.server import Member
from tuneyard.common.addresses import AddressPolicy
from tuneyard.jobs.cleanup.periodic import clean_up
from tuneyard.jobs.lifecycle import states
from tuneyard.jobs.models import Job, Webhook, WebhookDelivery
from tuneyard.jobs.webhooks import tries
from tuneyard.jobs.webhooks.dispatcher import CLAIM, Dispatcher
from tuneyard.spec.events import Failure


@pytest.fixture(autouse=True)
def _loopback_allowed(settings):
    settings.ADDRESS_POLICY = AddressPolicy(allowed=("127.0.0.1/32",))


@pytest.fixture
def receiver():
    with receiving() as receiver:
        yield receiver


@pytest.fixture
def hook(ada, receiver):
    return ada.call("POST", "webhooks", {"url": receiver.url})


@pytest.fixture
def job(ada, machine):
    return ada.call("POST", "jobs", ada.spec(name="Tutor"))["id"]


def deliveries(member, hook):
    return member.call("GET", f"webhooks/{hook['id']}/deliveries")["results"]


def verified(request, secret):
    return standardwebhooks.Webhook(secret).verify(request.body, request.headers)


def test_each_chosen_change_of_the_teams_own_job_arrives_signed_and_in_order(ada, job, hook, receiver):
    ada.call("POST", "webhooks", {"url": f"{receiver.url}/failures", "events": ["job.failed"]})
    off = ada.call("POST", "webhooks", {"url": f"{receiver.url}/off"})
    ada.call("PATCH", f"webhooks/{off['id']}", {"enabled": False})
    Member("grace").call("POST", "webhooks", {"url": f"{receiver.url}/grace"})

    states.move(job, Job.Status.QUEUED)
    assert not states.move(job, Job.Status.QUEUED)
    states.fail(job, Failure(code="out_of_memory", message="No room.", traceback="File train.py"))
    dispatch()

    assert sorted(request.path for request in receiver.received) == ["/", "/", "/failures"]
    requests = [request for request in receiver.received if request.path == "/"]
    queued, failed = (verified(request, hook["secret"]) for request in requests)
    assert (queued["version"], queued["type"], failed["type"]) == (1, "job.queued", "job.failed")
    assert failed["data"].items() >= {"id": job, "name": "Tutor", "status": "failed", "model": "tiny"}.items()
    assert failed["data"]["error"] == {"code": "out_of_memory", "message": "No room."}
    assert failed["data"]["sequence"] == Job.objects.get().events.filter(type="status").latest("number").number
    assert [(each["status"], each["message"]) for each in deliveries(ada, hook)] == [
        ("succeeded", failed),
        ("succeeded", queued),
    ]
    event = openai.OpenAI(api_key="unused").webhooks.unwrap(
        requests[1].body, requests[1].headers, secret=hook["secret"]
    )
    assert (event.id, event.type, event.data.id) == (requests[1].headers["webhook-id"], "job.failed", job)


def test_a_change_and_its_delivery_are_stored_together_or_not_at_all(job, hook):
    with transaction.atomic():
        states.cancel(job)
        assert WebhookDelivery.objects.count() == 1
        transaction.set_rollback(True)

    assert (Job.objects.get().status, WebhookDelivery.objects.count()) == ("validating", 0)


def test_a_failure_is_retried_with_one_id_ever_later_then_given_up_and_can_be_sent_again(ada, job, hook, receiver):
    receiver.answers = [(503, {"Retry-After": "30"}), *[500] * 9]
    states.cancel(job)

    now = timezone.now()
    for wait in (30, *tries.BACK_OFF_SECONDS[1:]):
        dispatch(now)
        due_at = WebhookDelivery.objects.get().due_at
        assert wait <= (due_at - now).total_seconds() <= 1.1 * wait
        now = due_at
    dispatch(now)
    (delivery,) = deliveries(ada, hook)
    assert (delivery["status"], delivery["next_try_at"]) == ("failed", None)

    ada.call("POST", f"webhooks/{hook['id']}/deliveries/{delivery['id']}/resend")
    dispatch()

    delivery = ada.call("GET", f"webhooks/{hook['id']}/deliveries/{delivery['id']}")
    assert [each["status_code"] for each in delivery["tries"]] == [503, *[500] * 9, 204]
    assert delivery["status"] == "succeeded"
    assert {(request.headers["webhook-id"], request.body) for request in receiver.received} == {
        (delivery["id"], receiver.received[0].body)
    }


def test_a_try_whose_process_died_is_made_again_once_its_claim_has_run_out(ada, hook, receiver):
    ada.call("POST", f"webhooks/{hook['id']}/test")
    now = timezone.now()
    Dispatcher().step(now)
    wait_for(lambda: receiver.received, "the first try")

    dispatch(now + CLAIM - timedelta(seconds=1))
    assert (len(receiver.received), deliveries(ada, hook)[0]["status"]) == (1, "pending")
    dispatch(now + CLAIM)
    assert (len(receiver.received), deliveries(ada, hook)[0]["status"]) == (2, "succeeded")


def test_a_receiver_that_hangs_holds_up_only_its_own_messages(ada, hook, receiver, monkeypatch):
    monkeypatch.setattr(tries, "TRY_SECONDS", 600)
    dispatcher = Dispatcher()
    with misbehaving() as port:
        hanging = ada.call("POST", "webhooks", {"url": f"http://127.0.0.1:{port}"})
        for each in (hanging, hanging, hook, hook):
            ada.call("POST", f"webhooks/{each['id']}/test")
        now = timezone.now()

        wait_for(lambda: dispatcher.step(now) or dispatcher.busy_webhooks == {hanging["id"]}, "the other receiver")

        assert [each["status"] for each in deliveries(ada, hook)] == ["succeeded"] * 2
        assert WebhookDelivery.objects.filter(due_at=now + CLAIM).count() == 1
        ada.call("DELETE", f"webhooks/{hanging['id']}")
    dispatch(now, dispatcher)
    assert WebhookDelivery.objects.count() == 2


def test_a_test_is_tried_once_and_says_why_it_failed(ada, hook, receiver, settings):
    settings.ADDRESS_POLICY = AddressPolicy()
    ada.call("POST", f"webhooks/{hook['id']}/test")

    dispatch()

    (delivery,) = deliveries(ada, hook)
    assert (delivery["status"], delivery["message"]["type"], receiver.received) == ("failed", "webhook.test", [])
    assert "TUNEYARD_ALLOWED_ADDRESSES" in delivery["tries"][0]["error"]


def test_gone_turns_the_webhook_off_and_gives_up_what_is_pending(ada, hook, receiver):
    receiver.answers = [410]
    for _ in range(2):
        ada.call("POST", f"webhooks/{hook['id']}/test")

    dispatch()

    assert (len(receiver.received), Webhook.objects.get().enabled) == (1, False)
    assert [each["status"] for each in deliveries(ada, hook)] == ["failed"] * 2


def test_a_replaced_secret_signs_beside_the_new_one_for_a_while(ada, hook, receiver):
    _lost, new = (ada.call("POST", f"webhooks/{hook['id']}/secret")["secret"] for _ in range(2))
    for _ in range(2):
        ada.call("POST", f"webhooks/{hook['id']}/test")
        dispatch()
        Webhook.objects.update(old_secrets=[old | {"expires_at": 0} for old in Webhook.objects.get().old_secrets])

    during, after = receiver.received
    assert verified(during, hook["secret"]) == verified(during, new)
    assert verified(after, new) == json.loads(after.body)
    with pytest.raises(standardwebhooks.WebhookVerificationError):
        verified(after, hook["secret"])


def test_a_delivery_that_slipped_past_turning_off_is_not_retried(job, hook, receiver):
    receiver.answers = [500]
    states.cancel(job)
    Webhook.objects.update(enabled=False)

    dispatch()

    assert WebhookDelivery.objects.get().status == "failed"


def test_deliveries_are_swept_after_30_days_unless_they_are_being_retried(ada, hook):
    now = timezone.now()
    for due_at in (None, now, now + timedelta(days=31)):
        delivery = ada.call("POST", f"webhooks/{hook['id']}/test")
        WebhookDelivery.objects.filter(pk=delivery["id"]).update(due_at=due_at)

    for days, left in ((29, 3), (31, 1)):
        clean_up(now + timedelta(days=days))
        assert WebhookDelivery.objects.count() == left
