"""Writing deliveries down. `dispatcher` sends them."""

from datetime import datetime, timedelta

from django.conf import settings
from django.db.models import Q
from django.utils import timezone

from tuneyard.jobs.models import Job, Webhook, WebhookDelivery
from tuneyard.spec import webhooks as spec

VERSION = 1
KEPT = timedelta(days=30)
_MAX_DELETED = 5000


def announce(job_id: str, *, even_of_a_trial: bool = False) -> None:
    """In the transaction that changed the job's status, so that either both are stored or neither is."""
    if not (webhooks := list(Webhook.objects.filter(team__jobs=job_id, enabled=True))):
        return
    jobs = Job.objects.filter(Q() if even_of_a_trial else Job.LISTED, pk=job_id)
    if (job := jobs.select_related("model").defer("stored_spec", "preflight", "evaluation").first()) is None:
        return
    kind, data = f"job.{job.status}", _describe(job)
    WebhookDelivery.objects.bulk_create(new_delivery(each, kind, data) for each in webhooks if kind in each.events)


def _describe(job: Job) -> spec.WebhookJob:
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
    )


def new_delivery(webhook: Webhook, kind: str, data: spec.WebhookJob | None) -> WebhookDelivery:
    now = timezone.now()
    delivery = WebhookDelivery(webhook=webhook, created_at=now, due_at=now)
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
