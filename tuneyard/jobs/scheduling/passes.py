"""One scheduling pass: read the queue and the fleet, plan, and write the attempts."""

from collections import defaultdict
from datetime import datetime
from functools import cache
from typing import Any

from django.db import connection
from django.db.models import Exists, OuterRef, Q

from tuneyard.jobs import attempts, events, fleet, states
from tuneyard.jobs.models import AnyWork, Attempt, Event, Export, Job, Work, Worker, kind_of
from tuneyard.jobs.scheduling.plan import Machine, QueuedExport, QueuedJob, Start, Wait, plan
from tuneyard.platform.celery import send_to_worker
from tuneyard.spec import tasks


def schedule(now: datetime) -> None:
    if not _anything_is_queued():
        return
    waiting = {work.id: work for work in sorted(_queued(), key=lambda work: work.created_at)}
    failed_on: dict[str, frozenset[str]] = defaultdict(frozenset)
    of_queued = Q(job__status=Work.Status.QUEUED) | Q(export__status=Work.Status.QUEUED)
    for attempt in Attempt.objects.filter(of_queued, outcome=Attempt.Outcome.FAILED).only("job", "export", "worker"):
        failed_on[attempt.work_id] |= {attempt.worker_id}
    for decision in plan([_entry(work, failed_on[work.id]) for work in waiting.values()], _machines(), now):
        if isinstance(decision, Start):
            _start(decision)
        elif decision.reason != waiting[decision.work_id].waiting_reason:
            with states.locked(decision.work_id) as work:
                if work.status == Work.Status.QUEUED:
                    _explain(decision)


def _anything_is_queued() -> bool:
    with connection.cursor() as cursor:
        cursor.execute(*_any_queued_sql())
        return cursor.fetchone() is not None


@cache
def _any_queued_sql() -> tuple[str, Any]:
    """Built once. Most passes find nothing, and building their queries took 3% of a core from a CPU trainer."""
    jobs, exports = (kind.objects.filter(status=Work.Status.QUEUED).values("pk") for kind in (Job, Export))
    return jobs.union(exports, all=True)[:1].query.sql_with_params()


def _queued() -> list[AnyWork]:
    live = Attempt.objects.filter(ended_at=None)
    jobs = Job.objects.filter(~Exists(live.filter(job=OuterRef("pk"))), status=Work.Status.QUEUED)
    exports = Export.objects.filter(~Exists(live.filter(export=OuterRef("pk"))), status=Work.Status.QUEUED)
    return [*jobs.select_related("model").defer("stored_spec", "preflight"), *exports.select_related("model")]


def _entry(work: AnyWork, failed_on: frozenset[str]) -> QueuedJob | QueuedExport:
    if isinstance(work, Export):
        return QueuedExport(work.id, work.region_id, work.ram_gib, work.model.ref, work.not_before, failed_on)
    return QueuedJob(work.id, work.region_id, work.gpu_type_id, work.gpus, work.model.ref, work.not_before, failed_on)


def _exporting() -> set[str]:
    return set(Attempt.objects.filter(ended_at=None, kind="export").values_list("worker_id", flat=True))


def _machines() -> list[Machine]:
    held, exporting = fleet.held_devices(), _exporting()
    fetching: dict[str, set[str]] = defaultdict(set)
    for attempt in Attempt.objects.filter(ended_at=None, kind="fetch").select_related("job__model"):
        fetching[attempt.worker_id].add(attempt.work.model.ref.key)
    machines = []
    for worker in fleet.online_workers().order_by("name"):
        for gpu_type in sorted({device["gpu_type"] for device in worker.devices}):
            devices = [device for device in worker.devices if device["gpu_type"] == gpu_type]
            machine = Machine(
                worker.id,
                worker.name,
                worker.region_id,
                gpu_type,
                device_count=len(devices),
                free=[device["index"] for device in devices if fleet.is_free(device, held[worker.id])],
                model_keys=set(worker.model_keys),
                fetching=fetching[worker.id],
                ram_gib=worker.ram_gib,
                free_ram_gib=worker.free_ram_gib,
                is_training=bool(held[worker.id]),
                is_exporting=worker.id in exporting,
            )
            machines.append(machine)
    return machines


def _start(start: Start) -> None:
    """Check the plan again under locks: the user, or a second scheduler, may have acted since it was made."""
    with states.locked(start.work_id) as work:
        worker = Worker.objects.select_for_update().get(pk=start.worker_id)
        if work.status != Work.Status.QUEUED or work.attempts.filter(ended_at=None).exists():
            return
        if fleet.held_devices()[worker.id] & set(start.devices):
            return
        if start.kind == "export" and worker.id in _exporting():
            return
        attempt = work.attempts.create(
            kind=start.kind, worker=worker, devices=start.devices, lease_expires_at=attempts.new_lease()
        )
        _explain(start)
        send_to_worker(worker.id, tasks.ACCEPT_ATTEMPT, attempt.id)


def _explain(decision: Start | Wait) -> None:
    kind_of(decision.work_id).objects.filter(pk=decision.work_id).update(waiting_reason=decision.reason)
    events.record(decision.work_id, [Event(type="waiting", data={"reason": decision.reason})])
