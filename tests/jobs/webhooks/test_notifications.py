import email
import email.policy
import json
import re
import socket
from contextlib import contextmanager
from datetime import timedelta

import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult
from django.utils import timezone

from tests.support.certificates import private_certificate
from tests.support.receivers import dispatch, receiving
from tests.support.server import Member
from tuneyard.common.addresses import AddressPolicy
from tuneyard.common.errors import UserError
from tuneyard.jobs.cleanup.periodic import clean_up
from tuneyard.jobs.lifecycle import states
from tuneyard.jobs.models import Job, Worker
from tuneyard.jobs.scheduling.passes import schedule
from tuneyard.platform.auth import rate_limits
from tuneyard.platform.mail_config import read_mail_server
from tuneyard.platform.models import User
from tuneyard.spec.events import Failure

pytestmark = pytest.mark.filterwarnings("ignore:Session.login_data")

HOSTILE = "<!channel> *é* [x](https://e.example) {{DATE(1)}} &amp;"
EVALUATED = {"metric": "loss", "rows": 50, "base": 2.0, "tuned": 1.0, "interval": [-1.2, -0.8], "verdict": "better"}


class Inbox(list):
    answer = "250 OK"

    async def handle_DATA(self, server, session, envelope):
        if self.answer.startswith("250"):
            self.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
            self[-1].sent_to = envelope.rcpt_tos
        return self.answer


@contextmanager
def mail_server(settings, scheme, **options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    controller = Controller(inbox := Inbox(), "127.0.0.1", port, server_hostname="localhost", **options)
    settings.DEFAULT_FROM_EMAIL = "Tuneyard <tuneyard@example.com>"
    server = read_mail_server(f"{scheme}://127.0.0.1:{port}", settings.DEFAULT_FROM_EMAIL)
    settings.EMAIL_HOST, settings.EMAIL_PORT, settings.EMAIL_USE_TLS, settings.EMAIL_USE_SSL = server
    controller.start()
    try:
        yield inbox
    finally:
        controller.stop()


@pytest.fixture
def inbox(settings, ada):
    User.objects.update(email="ada@example.com")
    rate_limits.counters.cache_clear()
    with mail_server(settings, "smtp+plain") as inbox:
        yield inbox


@pytest.fixture
def job(ada, machine):
    return ada.call("POST", "jobs", ada.spec(name="Tutor"))["id"]


def test_only_the_submitter_gets_an_email_and_only_at_the_end_with_the_verdict(inbox, ada, machine, settings):
    Member("grace")
    User.objects.filter(username="grace").update(email="grace@example.com")
    job = ada.validated_job(name="Tutor")
    Job.objects.update(evaluation=EVALUATED)
    machine.complete(job, 5)
    dispatch()

    [sent] = inbox
    assert (sent.sent_to, sent["Subject"]) == (["ada@example.com"], "Job succeeded: Tutor")
    assert "Better than the base model. On 50 held-out rows, the loss went from 2 to 1" in sent.get_content()
    assert f"{settings.PUBLIC_URL}/jobs/{job}" in sent.get_content()
    assert ada.call("GET", "webhooks")["results"] == []


@pytest.mark.parametrize(
    "name", ["a\r\nBcc: x@example.com\u2028\u202eb", "=?utf-8?q?a=0D=0ABcc:_x@example.com?= " * 4, "é" * 200, HOSTILE]
)
def test_a_name_stays_text_in_the_subject(inbox, job, name):
    Job.objects.update(name=name)
    states.fail(job, Failure(code="x", message="No room.\n.\n" * 500), resumable=True)
    dispatch()

    [sent] = inbox
    assert sent["Subject"].strip() == "Job failed: " + " ".join(name.replace("\u202e", " ").split())
    assert (sent["Bcc"], sent.sent_to) == (None, ["ada@example.com"])
    assert "resume it" in sent.get_content()


def test_an_email_waits_for_a_server_that_is_down_and_the_account_says_why(inbox, ada, job):
    inbox.answer = "451 Try later"
    states.cancel(job)
    dispatch()
    assert "Try later" in ada.call("GET", "me/notifications")["last_error"]
    assert "The last email was not sent" in ada.browser().get("/account").text

    inbox.answer = "250 OK"
    dispatch(timezone.now() + timedelta(seconds=10))

    assert [sent["Subject"] for sent in inbox] == ["Job cancelled: Tutor"]
    assert ada.call("GET", "me/notifications")["last_error"] is None


def test_people_choose_their_events_and_a_leaver_gets_none(inbox, ada, job):
    assert ada.call("PATCH", "me/notifications", {"events": ["job.queued"]})["events"] == ["job.queued"]
    states.move(job, Job.Status.QUEUED)
    states.move(job, Job.Status.PAUSED)
    ada.browser().post("/account/notifications", {"events": ["job.failed", "nonsense"]})
    assert ada.call("GET", "me/notifications")["events"] == ["job.failed"]
    ada.membership.delete()
    states.fail(job, Failure(code="x", message="No room."))
    dispatch()

    assert [sent["Subject"] for sent in inbox] == ["Job queued: Tutor"]


def test_a_blocked_job_is_told_once_and_one_that_waits_its_turn_never(inbox, ada, machine):
    machine.take(ada.validated_job(resources={"gpus": 2}))
    ada.validated_job(name="Behind")
    schedule(timezone.now())
    clean_up(timezone.now() + timedelta(minutes=11))
    Worker.objects.update(last_seen_at=timezone.now() - timedelta(hours=1))
    schedule(timezone.now())
    clean_up(timezone.now())
    dispatch()
    assert inbox == []

    for minutes in (11, 12):
        clean_up(timezone.now() + timedelta(minutes=minutes))
        dispatch()

    [sent] = inbox
    assert (sent["Subject"], "No H100 worker is online" in sent.get_content()) == ("Job cannot start: Behind", True)


def test_an_address_counts_only_once_its_link_is_opened_by_the_one_who_asked(inbox, ada):
    grace = Member("grace")
    grace.browser().post("/account/email", {"email": "grace@example.com"})
    link = re.search(r"/account/email/confirm\S+", inbox[0].get_content())[0]

    assert "for another account" in ada.browser().get(link, follow=True).text
    assert grace.call("GET", "me/notifications")["email"] is None
    grace.browser().get(link)

    assert dict(User.objects.values_list("username", "email")) == {
        "ada": "ada@example.com",
        "grace": "grace@example.com",
    }
    pages = [grace.browser().post("/account/email", {"email": "other@example.com"}) for _ in range(5)]
    assert (len(inbox), "five links in an hour" in pages[-1].text) == (5, True)


def test_a_password_goes_only_over_trusted_tls(settings, ada, tmp_path, monkeypatch):
    authority, tls = private_certificate(tmp_path)

    def refusal():
        page = ada.browser().post("/account/email", {"email": "ada@example.com"})
        return page.context["email_form"].errors["email"][0] if page.status_code == 200 else None

    def check(server, session, envelope, mechanism, given):
        passwords.append(given.password)
        return AuthResult(success=True)

    rate_limits.counters.cache_clear()
    settings.EMAIL_HOST_USER, settings.EMAIL_HOST_PASSWORD, passwords = "tuneyard", "p@ss/word", []
    with mail_server(settings, "smtp", authenticator=check, auth_require_tls=False):
        assert "STARTTLS" in refusal()
    with mail_server(settings, "smtp", authenticator=check, tls_context=tls) as inbox:
        assert ("certificate is not trusted" in refusal(), passwords) == (True, [])
        monkeypatch.setenv("SSL_CERT_FILE", str(authority))
        assert (refusal(), passwords, len(inbox)) == (None, [b"p@ss/word"], 1)


@pytest.mark.parametrize("url", ["mail.example.com", "smtp://me:hush@mail.example.com", "smtp://mail.example.com:x"])
def test_a_wrong_mail_server_is_named_without_its_password(url):
    with pytest.raises(UserError, match="TUNEYARD_SMTP_URL") as refusal:
        read_mail_server(url, "tuneyard@example.com")

    assert "hush" not in refusal.value.message


def test_slack_and_teams_get_a_name_as_text(ada, job, settings):
    settings.ADDRESS_POLICY = AddressPolicy(allowed=("127.0.0.1/32",))
    Job.objects.update(name=HOSTILE)
    with receiving() as receiver:
        for format in ("slack", "teams"):
            ada.call("POST", "webhooks", {"url": f"{receiver.url}/{format}", "format": format})
        states.move(job, Job.Status.QUEUED)
        states.fail(job, Failure(code="x", message="&" * 5000))
        dispatch()

    slack, teams = (json.loads(each.body) for each in sorted(receiver.received, key=lambda each: each.path))
    *texts, link = slack["blocks"]
    title = "Job failed: &lt;!channel&gt; *é* [x](https://e.example) {{DATE(1)}} &amp;amp;"
    assert (slack["text"], slack["mrkdwn"], texts[0]["text"]["text"]) == (title, False, title)
    assert all(block["text"]["type"] == "plain_text" and len(block["text"]["text"]) <= 3000 for block in texts)
    assert link["elements"][0]["text"] == f"<{settings.PUBLIC_URL}/jobs/{job}|Open in Tuneyard>"
    card = teams["attachments"][0]["content"]
    runs = [run for block in card["body"] for run in block["inlines"]]
    assert ({run["type"] for run in runs}, "{{" in runs[0]["text"]) == ({"TextRun"}, False)
    assert runs[0]["text"].replace("\u200b", "") == f"Job failed: {HOSTILE}"


@pytest.mark.parametrize(
    ("host", "format", "count"),
    [("hooks.slack.com", "slack", 4), ("a.webhook.office.com", "teams", 4), ("hooks.slack.com.invalid", "standard", 7)],
)
def test_the_format_is_told_from_the_url(ada, host, format, count):
    """Nothing is sent."""
    added = ada.call("POST", "webhooks", {"url": f"https://{host}/a"})

    assert (added["format"], len(added["events"])) == (format, count)
