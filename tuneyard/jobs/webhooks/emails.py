"""Email about a person's own jobs. Each person has a webhook for it, which belongs to no team."""

from django.conf import settings

from tuneyard.jobs.models import Job, Webhook, WebhookDelivery
from tuneyard.platform.auth.members import belongs
from tuneyard.platform.models import User
from tuneyard.spec.webhooks import FOR_PEOPLE, JOB_EVENT_TYPES, Notifications, NotificationsChange


def _mailbox(user: User) -> Webhook:
    defaults = {"name": "Email", "format": Webhook.EMAIL, "events": list(FOR_PEOPLE)}
    return Webhook.objects.get_or_create(recipient=user, defaults=defaults)[0]


def mailbox_for(job: Job) -> Webhook | None:
    user = job.created_by
    # A run's own loop starts and ends it.
    is_news = job.method != Job.INTERACTIVE or job.status == Job.Status.FAILED
    if is_news and settings.EMAIL_HOST and user.email and belongs(user, job.team_id) and not user.must_sign_in_again:
        return _mailbox(user)
    return None


def describe(user: User) -> Notifications:
    mailbox = Webhook.objects.filter(recipient=user).first()
    tried = WebhookDelivery.objects.filter(webhook__recipient=user).exclude(tries=[]).order_by("created_at").last()
    return Notifications(
        available=bool(settings.EMAIL_HOST),
        email=user.email or None,
        events=mailbox.events if mailbox else list(FOR_PEOPLE),
        last_error=tried.tries[-1]["error"] if tried else None,
    )


def change(user: User, request: NotificationsChange) -> None:
    events = [kind for kind in JOB_EVENT_TYPES if kind in request.events]
    Webhook.objects.filter(pk=_mailbox(user).pk).update(events=events)
