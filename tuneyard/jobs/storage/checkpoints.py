"""Finding checkpoints and results, and their files."""

from collections.abc import Iterator

from django.db.models import Q, QuerySet

from tuneyard.common.errors import ConflictError
from tuneyard.jobs.models import AnyWork, Checkpoint, Endpoint, Job, Operation, Work
from tuneyard.jobs.storage.stores import open_store
from tuneyard.jobs.storage.stores.base import Store
from tuneyard.spec.load_commands import TUNED_BASE
from tuneyard.spec.manifest import StoredFile

_UNFINISHED = [status for status in Work.Status if status not in Work.ENDED]
# A job that saved anything keeps its starting weights for good: an adapter is useless without them.
IN_USE = (
    Q(jobs_based_on__isnull=False)
    | Q(jobs_continuing__isnull=False)
    | Q(exports_based_on__isnull=False)
    | Q(export_sources__export__status__in=_UNFINISHED)
    | Q(answerers_adapted__generation__status__in=_UNFINISHED)
    | Q(answerers_based_on__generation__status__in=_UNFINISHED)
    | Q(judges__job__status__in=_UNFINISHED)
    | Q(judges__generation__status__in=_UNFINISHED)
    | Q(endpoints__isnull=False)
    | Q(kind="checkpoint", endpoint_versions__isnull=False)
    | Q(hosts_based_on__isnull=False)
    | Q(runs_resting_on__isnull=False)
    | Q(results_sharing__isnull=False)
    | Q(pk__in=Operation.objects.filter(ended_at=None).values("weights_id"))
)
# A result counts only once its job has succeeded.
USABLE = Q(kind="checkpoint") | Q(kind="result", job__status=Work.Status.SUCCEEDED)


def refuse_if_served(deleting: QuerySet[Checkpoint], what: str) -> None:
    if endpoint := Endpoint.objects.filter(weights__in=deleting).first():
        raise ConflictError(f"The endpoint '{endpoint.name}' serves {what}. Switch it or delete it first.")


def result_of(work: AnyWork) -> Checkpoint | None:
    if work.status != work.Status.SUCCEEDED:
        return None
    return work.checkpoints.filter(kind="result").order_by("created_at").last()


def newest_first(job: Job) -> QuerySet[Checkpoint]:
    return job.checkpoints.filter(kind="checkpoint").select_related("attempt").order_by(*Checkpoint.NEWEST_FIRST)


def best_as_of(checkpoint: Checkpoint, stored: list[Checkpoint]) -> Checkpoint | None:
    """The checkpoint that had the best score when `checkpoint` was saved. `stored` is the job's, newest first."""
    best_step = checkpoint.manifest.best_step
    return next((item for item in stored[stored.index(checkpoint) :] if item.step == best_step), None)


def best_of(stored: list[Checkpoint]) -> Checkpoint | None:
    """Of a job's checkpoints, newest first."""
    return best_as_of(stored[0], stored) if stored else None


def tuned_base(checkpoint: Checkpoint) -> Checkpoint | None:
    """The fully tuned model under an adapter."""
    job = checkpoint.job
    return job.base_weights if job and job.base_weights_id and job.spec.tuning.is_adapter else None


def download_files(checkpoint: Checkpoint) -> list[tuple[StoredFile, Store, str]]:
    """The files needed to load it, except a published base model: each as named in the download, with store and key."""
    parts = [("", checkpoint, checkpoint.manifest.files)]
    if base := tuned_base(checkpoint):
        parts.append((f"{TUNED_BASE}/", base, base.manifest.without_optimizer))
    return [
        (file.model_copy(update={"name": folder + file.name}), store, f"{source.prefix}/{file.name}")
        for folder, source, files in parts
        for store in [open_store(source.work.storage.bucket)]
        for file in files
    ]


def signed_files(checkpoint: Checkpoint) -> Iterator[tuple[StoredFile, str]]:
    for file, store, key in download_files(checkpoint):
        yield file, store.sign_download(key, "browser", file.name.rpartition("/")[2])
