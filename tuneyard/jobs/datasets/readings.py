"""Reading a dataset's file into rows, and storing them."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from django.conf import settings
from django.db import transaction

from tuneyard.common.errors import UserError
from tuneyard.data.files.encodings import find_excerpt
from tuneyard.data.images.store import IMAGES_FILE
from tuneyard.data.reading.validate import validate, write_sample
from tuneyard.jobs.cleanup import trash
from tuneyard.jobs.datasets import images, rows
from tuneyard.jobs.datasets.create import lock_datasets
from tuneyard.jobs.datasets.hub import fetch_hub_dataset
from tuneyard.jobs.history.events import storable
from tuneyard.jobs.models import Dataset, Reading
from tuneyard.jobs.quotas import limits
from tuneyard.jobs.storage.stores import open_store
from tuneyard.jobs.validation_queue.claims import Progress, within
from tuneyard.platform.models import Secret
from tuneyard.spec.dataset import DataReport, ReadOptions
from tuneyard.spec.job import HubDataset
from tuneyard.spec.manifest import file_sha256


def scratch_folder() -> TemporaryDirectory[str]:
    """In the home folder, since /tmp is often memory and these files can have gigabytes."""
    (settings.HOME / "tmp").mkdir(parents=True, exist_ok=True)
    return TemporaryDirectory(dir=settings.HOME / "tmp")


def is_usable(report: DataReport, skip_bad_rows: bool) -> bool:
    return report.usable or (skip_bad_rows and report.complete and report.valid > 0)


def find_reading(dataset: Dataset, options: dict[str, Any]) -> Reading | None:
    """Skips readings made by an earlier release, which may have misread the file. Jobs pinned to one keep it."""
    for reading in dataset.readings.filter(format_version=Reading.FORMAT_VERSION).order_by("created_at"):
        if options in (reading.options, reading.options | {"method": reading.report.method}):
            return reading
    return None


def read(dataset: Dataset, options: dict[str, Any], progress: Progress) -> Reading:
    reading = Reading(dataset=dataset, options=options)
    read_options = ReadOptions.model_validate(options)
    with scratch_folder() as scratch:
        original, folder = Path(scratch, "original"), Path(scratch, "reading")
        _obtain_original(dataset, original, within(progress, 0, 0.1))
        folder.mkdir()
        with (
            (folder / rows.ROWS).open("wb") as row_file,
            (folder / rows.LINES).open("wb") as line_file,
            (folder / rows.PROBLEMS).open("wb") as problem_file,
        ):
            report = validate(
                original,
                read_options,
                rows=row_file,
                lines=line_file,
                problems=problem_file,
                images=folder / IMAGES_FILE,
                policy=settings.ADDRESS_POLICY,
                progress=within(progress, 0.1, 0.9),
            )
        write_sample(original, folder / rows.FILE_START, read_options)
        if rows.may_need_an_encoding(options, report):
            (folder / rows.EXCERPT).write_bytes(find_excerpt(original, read_options, within(progress, 0.9, 1)))
        rows.write_index_and_sample(folder)
        if report.images:
            images.write_index(folder)
            stored = folder / IMAGES_FILE
            reading.images_size, reading.images_sha256 = stored.stat().st_size, file_sha256(stored)
        reading.sha256, reading.stored_report = file_sha256(folder / rows.ROWS), storable(report.model_dump())
        _store(reading, list(folder.iterdir()))
    return reading


def _store(reading: Reading, files: list[Path]) -> None:
    dataset = reading.dataset
    reading.size = sum(file.stat().st_size for file in files)
    if reading.options.get("fetch_images"):
        # Its file said nothing of their size.
        limits.require_storage_space(dataset.storage, reading.size)
    with trash.deleted_unless_kept(dataset.storage, dataset.key(reading.id)) as keep:
        for file in files:
            open_store(dataset.storage.bucket).put_file(reading.key(file.name), file)
        with transaction.atomic():
            lock_datasets([dataset], "datasets")
            reading.save()
            keep()


def _obtain_original(dataset: Dataset, target: Path, progress: Progress) -> None:
    store = open_store(dataset.storage.bucket)
    source = dataset if dataset.size is not None else dataset.copied_from
    if source is not None:
        open_store(source.storage.bucket).get_file(source.key("original"), target)
    elif dataset.hub is None:
        raise UserError("The dataset that this was to be a copy of has been deleted. Upload the file again.")
    else:
        token = dataset.created_by.secret(Secret.Kind.HUB)
        revision = fetch_hub_dataset(HubDataset.model_validate(dataset.hub), token, target, progress)
        Dataset.objects.filter(pk=dataset.pk).update(hub_revision=revision)
    sha256 = file_sha256(target)
    if source is not None and source.sha256 not in ("", sha256):
        raise UserError(f"{source.name} has changed in its storage since it was uploaded. Upload it again.")
    if source is not dataset:
        store.put_file(dataset.key("original"), target)
    Dataset.objects.filter(pk=dataset.pk).update(size=target.stat().st_size, sha256=sha256)
