"""One scheduling pass: read the queue and the fleet, plan, and write the attempts."""

from collections import defaultdict
from datetime import datetime

from django.db.models import Exists, OuterRef

from tuneyard.jobs import attempts, events, fleet, states
from tuneyard.jobs.models import Attempt, Event, Job, Worker
from tuneyard.jobs.scheduling.plan import Machine, QueuedJob, Start, Wait, plan
from tuneyard.platform.celery import send_to_worker
from tuneyard.spec import tasks


def schedule(now: datetime) -> None:
    live_attempt = Attempt.objects.filter(job=OuterRef("pk"), ended_at=None)
    queued = Job.objects.filter(~Exists(live_attempt), status=Job.Status.QUEUED).select_related("model")
    jobs = {job.id: job for job in queued.defer("stored_spec", "preflight").order_by("created_at")}
    if not jobs:
        return
    failed_on: dict[str, frozenset[str]] = defaultdict(frozenset)
    failed = Attempt.objects.filter(job__status=Job.Status.QUEUED, outcome=Attempt.Outcome.FAILED)
    for job_id, worker_id in failed.values_list("job_id", "worker_id"):
        failed_on[job_id] |= {worker_id}
    queue = [
        QueuedJob(job.id, job.region_id, job.gpu_type_id, job.gpus, job.model.ref, job.not_before, failed_on[job.id])
        for job in jobs.values()
    ]
    for decision in plan(queue, _machines(), now):
        if isinstance(decision, Start):
            _start(decision)
        elif decision.reason != jobs[decision.job_id].waiting_reason:
            with states.locked(decision.job_id) as job:
                if job.status == Job.Status.QUEUED:
                    _explain(decision)


def _machines() -> list[Machine]:
    held = fleet.held_devices()
    fetching: dict[str, set[str]] = defaultdict(set)
    for attempt in Attempt.objects.filter(ended_at=None, kind="fetch").select_related("job__model"):
        fetching[attempt.worker_id].add(attempt.job.model.ref.key)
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
            )
            machines.append(machine)
    return machines


def _start(start: Start) -> None:
    """Check the plan again under locks: the user, or a second scheduler, may have acted since it was made."""
    with states.locked(start.job_id) as job:
        worker = Worker.objects.select_for_update().get(pk=start.worker_id)
        if job.status != Job.Status.QUEUED or job.attempts.filter(ended_at=None).exists():
            return
        if fleet.held_devices()[worker.id] & set(start.devices):
            return
        attempt = Attempt.objects.create(
            job=job, kind=start.kind, worker=worker, devices=start.devices, lease_expires_at=attempts.new_lease()
        )
        _explain(start)
        send_to_worker(worker.id, tasks.ACCEPT_ATTEMPT, attempt.id)


def _explain(decision: Start | Wait) -> None:
    Job.objects.filter(pk=decision.job_id).update(waiting_reason=decision.reason)
    events.record(decision.job_id, [Event(type="waiting", data={"reason": decision.reason})])
