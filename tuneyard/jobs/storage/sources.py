"""Trained weights that a user names by id, to export them or to start a job from them."""

from dataclasses import dataclass

from django.db.models import QuerySet

from tuneyard.common.errors import FieldError
from tuneyard.common.hub import check_access
from tuneyard.jobs import kinds
from tuneyard.jobs.fleet.registry import known_workers
from tuneyard.jobs.models import Checkpoint, Job
from tuneyard.jobs.storage import checkpoints
from tuneyard.platform.models import Team, User
from tuneyard.spec.events import Evaluated


@dataclass(frozen=True)
class Source:
    job: Job
    checkpoint: Checkpoint

    def __str__(self) -> str:
        which = "the result" if self.is_result else f"step {self.step}"
        return f"{which} of '{self.job.name}'"

    @property
    def is_result(self) -> bool:
        return self.checkpoint.kind == "result"

    @property
    def is_adapter(self) -> bool:
        return self.job.spec.tuning.is_adapter

    @property
    def evaluation(self) -> Evaluated | None:
        """The job's verdict, if it is about these very weights."""
        if self.job.evaluation is None:
            return None
        verdict = Evaluated.model_validate(self.job.evaluation)
        return verdict if self.is_result or verdict.step == self.checkpoint.step else None

    @property
    def step(self) -> int:
        """With early stopping, the result has the weights of an earlier step than the job's last."""
        verdict = self.evaluation
        return verdict.step if verdict and verdict.step else self.checkpoint.step


def find_source(team: Team, id: str, field: str) -> Source:
    if job := team.jobs.filter(pk=id).first():
        if result := checkpoints.result_of(job):
            return Source(job, result)
        newest = checkpoints.newest_first(job).first()
        if job.status == Job.Status.SUCCEEDED and kinds.of(job).always_has_result:
            raise FieldError(field, f"The weights of '{job.name}' have been deleted. Choose another job.")
        fixes = [] if job.has_ended else ["wait for it to finish"]
        fixes += [f"give one of its checkpoints, such as {newest.id} (step {newest.step})"] if newest else []
        fix = " or ".join(fixes) or "choose another job"
        raise FieldError(field, f"'{job.name}' has no result, as its status is {job.status}: {fix}.")
    # A run's deleted checkpoint keeps its row, with no purpose, for as long as something rests on it.
    checkpoint = Checkpoint.objects.filter(pk=id, job__team=team).exclude(kind="temporary", purpose="").first()
    if checkpoint is None or checkpoint.job is None:
        raise FieldError(
            field,
            f"Your team has no job or checkpoint with the id '{id}'. A job keeps only its newest checkpoints; "
            "its page and GET /api/v1/jobs/ID/checkpoints list them.",
        )
    return Source(checkpoint.job, checkpoint)


def has_lost_starting_weights(job: Job) -> bool:
    """Whether the weights that it started from have been deleted. Only its spec still names them."""
    named = job.spec.start_from
    return named is not None and not (job.start and named in (job.start.id, job.start.job_id))


def require_model(source: Source | Job, user: User, field: str) -> None:
    """The very model that the source was trained on must still be there, and open to this user."""
    job, what = (source, f"'{source.name}'") if isinstance(source, Job) else (source.job, str(source))
    model, region = job.model, job.region_id
    if model.restricted:
        # A teammate's right to a gated model is not this user's.
        check_access(model.name, model.revision, model.hub_token(user))
    held = known_workers().filter(region=region).values_list("model_keys", flat=True)
    if model.source == "folder" and not any(model.ref.key in keys for keys in held):
        cause = f"No worker in {region} has the model folder {model.name} as it was for {what}."
        raise FieldError(field, f"{cause} Ask the operator to put that version back.")


def lock_checkpoints(wanted: list[Checkpoint], field: str) -> None:
    """Lock the checkpoints' jobs in the transaction that records their use, so that tidying cannot delete them."""
    list(Job.objects.select_for_update().filter(pk__in=[item.job_id for item in wanted]).order_by("pk").only("pk"))
    if Checkpoint.objects.filter(pk__in=[item.pk for item in wanted]).count() < len(wanted):
        raise FieldError(field, "The checkpoint has just been replaced by a newer one. Choose that one.")


def partners_of(job: Job) -> QuerySet[Job]:
    """The team's other jobs whose results can be merged with this job's adapter, newest first."""
    alike = Job.objects.filter(team=job.team_id, region=job.region_id, model=job.model_id)
    alike = alike.filter(status=Job.Status.SUCCEEDED, base_weights=job.base_weights_id)
    alike = alike.filter(pk__in=Checkpoint.objects.filter(kind="result").values("job"))
    alike = alike.exclude(pk=job.pk).exclude(stored_spec__tuning__type="full").order_by("-created_at")
    return alike if job.spec.tuning.is_adapter else alike.none()
