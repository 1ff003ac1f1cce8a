"""Writing deliveries down. `dispatcher` sends them."""

from datetime import datetime, timedelta
from typing import Any

from django.conf import settings
from django.db.models import OuterRef, Q, QuerySet, Subquery
from django.utils import timezone

from tuneyard.jobs.models import Event, Job, Webhook, WebhookDelivery
from tuneyard.jobs.webhooks import emails
from tuneyard.platform.tokens import hash_token
from tuneyard.spec import webhooks as spec
from tuneyard.spec.events import Evaluated
from tuneyard.spec.verdict_text import headline, summary

VERSION = 1
KEPT = timedelta(days=30)
BLOCKED_FOR = timedelta(minutes=10)
_MAX_DELETED = 5000


def announce(job_id: str, *, even_of_a_trial: bool = False) -> None:
    """In the transaction that changed the job's status, so that either both are stored or neither is."""
    webhooks = list(Webhook.objects.filter(team__jobs=job_id, enabled=True))
    if (webhooks or settings.EMAIL_HOST) and (job := _jobs(Q() if even_of_a_trial else Job.LISTED, pk=job_id).first()):
        WebhookDelivery.objects.bulk_create(_deliveries(job, f"job.{job.status}", webhooks))


def announce_blocked(now: datetime) -> None:
    """Once for each wait that no free device would end. The delay lets a worker start again unremarked."""
    waits = Event.objects.filter(job=OuterRef("pk"), step=None, type__in=["status", "waiting"]).order_by("-number")
    latest = Job.objects.filter(status=Job.Status.QUEUED).values(wait=Subquery(waits.values("pk")[:1]))
    blocked = Event.objects.filter(pk__in=latest, data__blocked=True, time__lte=now - BLOCKED_FOR)
    told_of_sweeps = set()
    # A repeat has the same id as the first, and so is not stored. Its first is kept for longer than this.
    for wait in blocked.filter(time__gt=now - timedelta(days=1)).order_by("pk"):
        if (job := _jobs(pk=wait.job_id, status=Job.Status.QUEUED).first()) is None:
            continue
        if (trial := job.as_trial) and trial.sweep_id in told_of_sweeps:
            continue
        told_of_sweeps.add(trial and trial.sweep_id)
        webhooks = list(job.team.webhooks.filter(enabled=True))
        WebhookDelivery.objects.bulk_create(_deliveries(job, "job.blocked", webhooks, wait.pk), ignore_conflicts=True)


def _jobs(*conditions: Q, **columns: Any) -> QuerySet[Job]:
    jobs = Job.objects.filter(*conditions, **columns)
    return jobs.select_related("model", "created_by").defer("stored_spec", "preflight")


def _deliveries(job: Job, kind: str, webhooks: list[Webhook], cause: int | None = None) -> list[WebhookDelivery]:
    listening = [each for each in (*webhooks, emails.mailbox_for(job)) if each and kind in each.events]
    return [new_delivery(each, kind, _describe(job), cause) for each in listening]


def _describe(job: Job) -> spec.WebhookJob:
    has_succeeded = job.status == Job.Status.SUCCEEDED
    evaluated = Evaluated.model_validate(job.evaluation) if has_succeeded and job.evaluation else None
    return spec.WebhookJob(
        id=job.id,
        name=job.name,
        status=job.status,
        sequence=job.last_event,
        team_id=job.team_id,
        method=job.method or None,
        model=job.model.name,
        step=job.step,
        total_steps=job.total_steps,
        error=job.error,
        url=f"{settings.PUBLIC_URL}/jobs/{job.id}",
        created_by=job.created_by.username,
        verdict=f"{headline(evaluated)}. {summary(evaluated)}" if evaluated else None,
        early_stop_reason=job.early_stop_reason if job.stopped_early else None,
        waiting_reason=job.waiting_reason or None,
        resumable=job.is_resumable,
    )


def new_delivery(
    webhook: Webhook, kind: str, data: spec.WebhookJob | None, cause: int | None = None
) -> WebhookDelivery:
    now = timezone.now()
    delivery = WebhookDelivery(webhook=webhook, created_at=now, due_at=now)
    if cause is not None:
        delivery.id = f"msg_{hash_token(f'{webhook.id} {data and data.id} {cause}')[:24]}"
    message = spec.WebhookMessage(version=VERSION, id=delivery.id, type=kind, timestamp=now, data=data)
    delivery.body = message.model_dump_json()
    return delivery


def describe_delivery(delivery: WebhookDelivery) -> spec.WebhookDelivery:
    message = spec.WebhookMessage.model_validate_json(delivery.body)
    return spec.WebhookDelivery.model_validate(vars(delivery) | {"message": message, "next_try_at": delivery.due_at})


def delete_old(now: datetime) -> None:
    # Keep an old delivery that is still being retried. One whose webhook was deleted stays due, so it goes too.
    is_over = Q(due_at=None) | Q(due_at__lt=now - timedelta(days=1))
    old = WebhookDelivery.objects.filter(is_over, created_at__lt=now - KEPT)
    WebhookDelivery.objects.filter(pk__in=old.values("pk")[:_MAX_DELETED]).delete()
