"""A training job."""

from typing import Any

from django.db.models import F, FloatField, Q, QuerySet
from django.db.models.fields.json import KT
from django.db.models.functions import Cast, Coalesce, NullIf

from tuneyard.common.errors import ConflictError
from tuneyard.data.images.store import IMAGES_FILE
from tuneyard.jobs.attempts import credentials
from tuneyard.jobs.cleanup import deletion, retention
from tuneyard.jobs.history import events, training_events
from tuneyard.jobs.kinds.base import Kind
from tuneyard.jobs.lifecycle import retries, states
from tuneyard.jobs.models import Attempt, Checkpoint, Dataset, Job, JobInput, Storage
from tuneyard.jobs.storage import checkpoints
from tuneyard.jobs.submit import judges, trackers
from tuneyard.jobs.sweeps import trials
from tuneyard.platform.auth import members
from tuneyard.platform.models import Membership
from tuneyard.spec import events as reported
from tuneyard.spec.events import Failure
from tuneyard.spec.manifest import Manifest, StoredFile
from tuneyard.spec.worker import CPU, Assignment, ResumePoint, SignedDownload
from tuneyard.spec.workfolder import TrainerTask

Status = Job.Status
_RESUME_POINTS = 5


class JobKind(Kind[Job]):
    model = Job
    attempt_kind = "train"
    report_columns = ("status", "last_event", *Job.PROGRESS)

    def rows(self) -> QuerySet[Job]:
        return Job.objects.exclude(method=Job.INTERACTIVE)

    def pause(self, work_id: str) -> None:
        states.interrupt(work_id, Status.PAUSED, "pause")

    def resume(self, work_id: str) -> None:
        with states.locked(work_id) as job:
            if job.status == Status.PAUSED:
                assert isinstance(job, Job)
                trials.refuse_resuming(job)
                retries.trust_checkpoints_again(job)
                is_saving = job.attempts.filter(ended_at=None).exists()
                reason = "Waiting for the pause's checkpoint to be stored." if is_saving else ""
                states.move(job.id, Status.QUEUED, only_from=Status.PAUSED, waiting_reason=reason)
            elif job.is_resumable:
                _require_datasets(job.id)
                retries.start_afresh(job)
            elif job.status not in (Status.QUEUED, Status.RUNNING):
                raise ConflictError(
                    "Only a job that is paused, or that failed and can go on, can be resumed, and this job's status is "
                    f"{job.status}. Submit a new one; `start_from` can name one of this job's checkpoints."
                )

    def delete_checkpoint(self, actor: Membership, checkpoint: Checkpoint) -> None:
        deletion.delete_checkpoint(actor, checkpoint)

    def delete_model(self, actor: Membership, weights: Checkpoint) -> None:
        if weights.kind == "result":
            deletion.delete_weights(actor, weights.work_id)
        else:
            deletion.delete_checkpoint(actor, weights)

    def seconds_needed(self) -> Any:
        return Coalesce(self.seconds_left(""), NullIf(Cast(KT("preflight__seconds"), FloatField()), 0.0))

    def seconds_left(self, path: str) -> Any:
        steps = Cast(NullIf(f"{path}total_steps", 0), FloatField()) - F(f"{path}step")
        return steps * NullIf(f"{path}seconds_per_step", 0.0)

    def add_task(self, assignment: Assignment, work: Job) -> None:
        job = work
        failures = job.attempts.filter(failure__isnull=False).order_by("-created_at").values_list("failure", flat=True)
        assignment.task = TrainerTask(
            job_id=job.id,
            spec=job.spec,
            **credentials.base_model(assignment, job),
            start_adapter=job.start_adapter and credentials.add_weights(assignment, job.start_adapter, "start"),
            **add_data(assignment, job),
            image_files=_add_images(assignment, job),
            **judges.for_task(assignment, job),
            round=job.as_trial and job.as_trial.current_round,
            layout=next(filter(None, (Failure.model_validate(item).next_layout for item in failures)), None),
            cpu=job.gpu_type_id == CPU,
            stall_seconds=retries.stall_seconds(job),
            seconds_left=_seconds_left_of_limit(job),
        )
        stored = retries.usable_checkpoints(job)
        furthest = sorted(stored, key=lambda checkpoint: -checkpoint.step)[:_RESUME_POINTS]
        assignment.checkpoints = [_resume_point(assignment, job, checkpoint, stored) for checkpoint in furthest]
        # Only the first rank logs to trackers.
        keys = {} if assignment.member else trackers.environment(job)
        if keys and not members.belongs(job.created_by, job.team_id):
            events.log(job.id, f"{job.created_by} has left the team, so their trackers' keys are not used.", "warning")
        else:
            assignment.secrets |= keys

    def apply_events(self, received: dict[Job, list[reported.Event]]) -> None:
        training_events.apply(received)

    def on_commit(self, work: Job, manifest: Manifest) -> None:
        # Not every step has an event. And only failures without progress count: a long job may outlive many machines.
        work.row.update(step=max(work.step, manifest.step), failure_count=0)

    def on_attempt_end(self, work: Job, attempt: Attempt) -> None:
        trials.pause_if_scored(work, attempt)

    def forget_surplus(self, work: Job) -> None:
        trials.forget_checkpoints_if_out(work)
        retention.forget_old_checkpoints(work)

    def kept_in(self, storage: Storage) -> QuerySet[Job]:
        """Runs too. A job keeps a record of each dataset that it used, even of a deleted one in another storage."""
        is_there = Q(storage=storage) | Q(inputs__dataset__storage=storage)
        return Job.objects.filter(is_there, team=storage.team_id)


KIND = JobKind()


def _require_datasets(job_id: str) -> None:
    """Deleting one takes the same lock, so it cannot come between this and the job's return to the queue."""
    used = JobInput.objects.filter(job=job_id).values("dataset")
    datasets = Dataset.with_deleted.select_for_update().filter(pk__in=used).order_by("pk")
    if Dataset.Status.DELETED in datasets.values_list("status", flat=True):
        raise ConflictError("A dataset of this job has been deleted, so it cannot go on. Submit a new job.")


def add_data(assignment: Assignment, job: Job) -> dict[str, Any]:
    """The fields by which a trainer's task names its token files."""
    inputs = list(job.inputs.all())
    return {
        "train_files": [_add_tokens(assignment, item) for item in inputs if not item.for_evaluation],
        "evaluation_file": next((_add_tokens(assignment, item) for item in inputs if item.for_evaluation), None),
    }


def _add_tokens(assignment: Assignment, item: JobInput) -> str:
    tokens = item.tokenization
    assert tokens is not None, "A job is queued only once its data is tokenised"
    file = StoredFile(name=f"data/{tokens.id}.arrow", size=tokens.size, sha256=tokens.sha256)
    return _add_file(assignment, item, tokens.key, file)


def _add_images(assignment: Assignment, job: Job) -> list[str]:
    names = []
    for item in job.inputs.all() if job.spec.training.image_size else ():
        if (read := item.reading) and read.report.images:
            file = StoredFile(name=f"data/{read.id}-{IMAGES_FILE}", size=read.images_size, sha256=read.images_sha256)
            names.append(_add_file(assignment, item, read.key(IMAGES_FILE), file))
    return names


def _add_file(assignment: Assignment, item: JobInput, key: str, file: StoredFile) -> str:
    if all(other.name != file.name for other in assignment.files):
        ticket = credentials.ticket_for(assignment.attempt_id, item.dataset.storage, key)
        assignment.files.append(SignedDownload(**file.model_dump(), ticket=ticket))
    return file.name


def _seconds_left_of_limit(job: Job) -> float | None:
    """Only time with devices counts, and not the wait for a lost attempt's lease to run out."""
    if (hours := job.spec.resources.max_hours) is None:
        return None
    earlier = job.attempts.filter(kind="train", leader=None, ended_at__isnull=False, started_at__isnull=False)
    spans = earlier.values_list("started_at", Coalesce("devices_released_at", "reported_at", "started_at"))
    return 3600 * hours - sum((end - start).total_seconds() for start, end in spans)


def _resume_point(assignment: Assignment, job: Job, checkpoint: Checkpoint, stored: list[Checkpoint]) -> ResumePoint:
    files = checkpoint.manifest.files
    if (member := assignment.member) is not None:
        files = checkpoint.manifest.needed_by(range(member * job.gpus, (member + 1) * job.gpus), job.all_gpus)
    point = ResumePoint(step=checkpoint.step, files=credentials.downloads(assignment.attempt_id, checkpoint, files))
    point.best_step = checkpoint.manifest.best_step
    if (best := checkpoints.best_as_of(checkpoint, stored)) and best != checkpoint:
        point.best_files = credentials.downloads(assignment.attempt_id, best, best.manifest.without_optimizer)
    return point
