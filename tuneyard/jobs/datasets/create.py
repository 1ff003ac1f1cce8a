"""Making datasets, and changing how they are read."""

import re
from datetime import timedelta
from pathlib import Path
from typing import Any

from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from tuneyard.common.errors import ConflictError, FieldError
from tuneyard.common.schema import Settings, suggest
from tuneyard.common.sizes import size_text
from tuneyard.data.files.limits import MAX_FILE_BYTES
from tuneyard.jobs.cleanup import trash
from tuneyard.jobs.datasets import catalog
from tuneyard.jobs.history.events import storable
from tuneyard.jobs.models import Dataset, Storage
from tuneyard.jobs.quotas import limits
from tuneyard.jobs.storage.stores import open_store
from tuneyard.jobs.submit import idempotency
from tuneyard.jobs.validation_queue.claims import request_validation
from tuneyard.platform.models import Membership, Team
from tuneyard.spec import batch
from tuneyard.spec.dataset import ReadOptions
from tuneyard.spec.job import HubDataset
from tuneyard.spec.manifest import file_sha256


class ReadSettings(Settings):
    options: ReadOptions = ReadOptions()
    skip_bad_rows: bool = False
    """Go on with the good rows when some are bad. The bad ones stay listed."""

    def as_fields(self) -> dict[str, Any]:
        return {"options": self.options.model_dump(exclude_defaults=True), "skip_bad_rows": self.skip_bad_rows}


def find_dataset(team: Team, dataset_id: str, field: str) -> Dataset:
    if dataset := team.datasets.select_related("storage", "reading").filter(pk=dataset_id).first():
        require_rows(dataset, field)
        return dataset
    built_in = suggest(dataset_id, [item.name for item in catalog.BUILT_IN])
    fix = f'Upload it first, give {{"hub": "OWNER/NAME"}}, or use a built-in name. {built_in}'
    raise FieldError(field, f"Your team has no dataset with the id '{dataset_id}'. {fix}")


def require_rows(dataset: Dataset, field: str = "id") -> None:
    if dataset.purpose != Dataset.Purpose.ROWS:
        raise FieldError(field, f"{dataset.name} is a batch's file, which is not read as rows. Choose a dataset.")


def check_size(size: int, field: str, purpose: str = Dataset.Purpose.ROWS) -> None:
    most, fix = (MAX_FILE_BYTES, "a job can mix datasets")
    if purpose == Dataset.Purpose.BATCH:
        most, fix = batch.MOST_BYTES, "make a batch of each part"
    if size > most:
        message = f"The file has {size_text(size)}, and the limit is {size_text(most)}. Split it: {fix}."
        raise FieldError(field, message, code="too_large")


@transaction.atomic
def begin_validation(dataset: Dataset) -> Dataset:
    dataset.name = storable(dataset.name)[:200]
    dataset.save()
    if dataset.status == Dataset.Status.VALIDATING:
        request_validation(Dataset, dataset.id)
    return dataset


def lock_datasets(datasets: list[Dataset], field: str) -> None:
    """Lock the datasets in the transaction that records their use, so that nobody deletes them in between."""
    ids = {dataset.pk for dataset in datasets}
    if len(Dataset.objects.select_for_update().filter(pk__in=ids).order_by("pk").only("pk")) < len(ids):
        raise FieldError(field, "The dataset has just been deleted. Upload it again, or choose another.")


def create_from_file(
    actor: Membership,
    storage: Storage,
    name: str,
    file: Path,
    read: ReadSettings,
    *,
    idempotency_key: str = "",
    sha256: str = "",
    lifetime: timedelta | None = None,
    purpose: str = Dataset.Purpose.ROWS,
) -> Dataset:
    """`sha256` is the file's, where the caller has it already."""
    size = file.stat().st_size
    check_size(size, "file", purpose)
    dataset = Dataset(team=actor.team, created_by=actor.user, storage=storage, name=name, size=size, **read.as_fields())
    dataset.idempotency_key, dataset.sha256 = idempotency_key, sha256 or (idempotency_key and file_sha256(file))
    if purpose == Dataset.Purpose.BATCH:
        dataset.purpose, dataset.status = purpose, Dataset.Status.STORED

    def store() -> Dataset:
        limits.require_storage_space(storage, size)
        with trash.deleted_unless_kept(storage, dataset.prefix) as keep:
            open_store(storage.bucket).put_file(dataset.key("original"), file)
            with transaction.atomic():
                keep()
                dataset.expires_at = timezone.now() + lifetime if lifetime else None
                return begin_validation(dataset)

    stored = idempotency.find_or_make(actor.team.datasets.all(), idempotency_key, store)
    if stored.sha256 != dataset.sha256:
        raise idempotency.key_reused(stored, "another file")
    return stored


def hub_dataset(
    actor: Membership, storage: Storage, source: HubDataset, read: ReadSettings | None, field: str
) -> Dataset:
    """The team's copy of a hub dataset in the storage's region. It is unsaved when it has yet to be fetched.

    A job's spec has no `read` to give, so it takes a copy that the team has set to skip bad rows, if there is one.
    """
    source = catalog.complete(source)
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source.hub):
        known = suggest(source.hub, [item.name for item in catalog.BUILT_IN])
        raise FieldError(field, f"'{source.hub}' is not a built-in name or an id such as OWNER/NAME. {known}")
    built_in = catalog.find_built_in(source.hub)
    fields = (read or ReadSettings()).as_fields()
    if built_in and not fields["options"].keys() & {"columns", "templates"}:
        fields["options"] |= built_in.options
        # Users cannot fix a built-in dataset, and some have bad rows: https://github.com/tatsu-
        # lab/stanford_alpaca/issues/265
        fields["skip_bad_rows"] = True
    in_region = actor.team.datasets.filter(storage__region=storage.region, failure="")
    copies = in_region.filter(hub=source.model_dump(), options=fields["options"])
    if newest := copies.exclude(hub_revision="").order_by("created_at").last():
        # After a refresh, never go back to a copy of an older revision.
        copies = copies.filter(Q(hub_revision=newest.hub_revision) | Q(size=None))
    skips = {fields["skip_bad_rows"]} if read else {fields["skip_bad_rows"], True}
    if known_copy := copies.filter(skip_bad_rows__in=skips).order_by("skip_bad_rows", "created_at").last():
        return known_copy
    limits.require_storage_space(storage)
    name = f"{built_in.name if built_in else source.hub} ({', '.join(filter(None, [source.config, source.split]))})"
    return Dataset(
        team=actor.team, created_by=actor.user, storage=storage, name=name, hub=source.model_dump(), **fields
    )


@transaction.atomic
def copy_to(actor: Membership, dataset: Dataset, storage: Storage, read: ReadSettings) -> Dataset:
    require_rows(dataset)
    if dataset.size is None:
        raise ConflictError(f"{dataset.name} has not been fetched yet. Copy it once it is ready.")
    lock_datasets([dataset], "id")
    # The client may be repeating a request whose answer was lost.
    if same := dataset.copies.filter(storage=storage, failure="", **read.as_fields()).first():
        return same
    limits.require_storage_space(storage, dataset.size)
    copy = Dataset(team=actor.team, created_by=actor.user, storage=storage, copied_from=dataset, **read.as_fields())
    copy.name, copy.hub, copy.hub_revision = dataset.name, dataset.hub, dataset.hub_revision
    return begin_validation(copy)


@transaction.atomic
def refresh(actor: Membership, dataset: Dataset) -> Dataset:
    """A new dataset with what the hub has now. The old one stays, for the jobs that name it by its id."""
    if dataset.hub is None:
        raise ConflictError(f"{dataset.name} did not come from the hub. Upload the new file instead.")
    lock_datasets([dataset], "id")
    same = {name: getattr(dataset, name) for name in ("storage", "name", "hub", "options", "skip_bad_rows")}
    # A second click, or a request whose answer was lost.
    if under_way := actor.team.datasets.filter(**same, size=None, copied_from=None, failure="").first():
        return under_way
    limits.require_storage_space(dataset.storage)
    return begin_validation(Dataset(team=actor.team, created_by=actor.user, **same))


@transaction.atomic
def read_again(dataset: Dataset, read: ReadSettings) -> Dataset:
    """Jobs that were already submitted keep the rows that they were given."""
    require_rows(dataset)
    if dataset.size is None and hasattr(dataset, "distillation"):
        raise ConflictError(f"The teacher has not written {dataset.name} yet. Wait for it, or stop or resume it.")
    Dataset.objects.filter(pk=dataset.pk).update(status=Dataset.Status.VALIDATING, failure="", **read.as_fields())
    request_validation(Dataset, dataset.id)
    dataset.refresh_from_db()
    return dataset
