"""A generation's `validating` state: waiting for its dataset, reading its rows, and storing what workers will read."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from django.db import transaction

from tuneyard.common.errors import UserError
from tuneyard.common.model_files import DEQUANTISED
from tuneyard.data.evaluation.selection import StoredRows
from tuneyard.data.images.store import IMAGES_FILE, ImageWriter
from tuneyard.data.model.config import ModelConfig
from tuneyard.data.rendering.render import Renderer
from tuneyard.jobs.cleanup import trash
from tuneyard.jobs.datasets import readings, rows
from tuneyard.jobs.datasets.images import read_image
from tuneyard.jobs.lifecycle import states
from tuneyard.jobs.models import Answerer, Checkpoint, Dataset, Generation, Reading
from tuneyard.jobs.storage.stores import open_store
from tuneyard.jobs.submit.base_models import description_folder
from tuneyard.jobs.submit.drafts import why_unusable
from tuneyard.jobs.validation_queue.claims import Claim, Progress
from tuneyard.rewards.scorer import missing_beside_replies, needs_answer, needs_original
from tuneyard.spec.manifest import Manifest, StoredFile, file_sha256
from tuneyard.spec.rewards import Reward

INPUTS = "inputs"
"""The kind of the `Checkpoint` row that stands for the stored files."""
PROMPTS = "prompts.jsonl"


def renderer_of(item: Answerer) -> Renderer:
    folder = description_folder(item.model, item.generation.created_by)
    if (stored_by := ModelConfig.read(folder).quantisation) not in (None, "bitsandbytes", *DEQUANTISED):
        cause = f"{item.name} is quantised by {stored_by}, and only bitsandbytes, MXFP4 and FP8 weights can be loaded."
        raise UserError(f"{cause} Choose the unquantised model.", code="model_unusable")
    return Renderer.load(folder, image_size_of(item))


def image_size_of(item: Answerer) -> int | None:
    """As it was trained. A base model is shown images as a model that was tuned from it is."""
    tuned = [item] if item.job else item.generation.answerers.filter(model=item.model_id).exclude(job=None)
    return next((size for one in tuned if one.job and (size := one.job.spec.training.image_size)), None)


def store_images(reading: Reading, hashes: Iterable[str], folder: Path, alive: Callable[[], None]) -> list[Path]:
    """A file with only these of the reading's images, unless there are none."""
    with ImageWriter(folder / IMAGES_FILE) as writer:
        for image in dict.fromkeys(hashes):
            alive()
            writer.add(read_image([reading], image))
    return [folder / IMAGES_FILE] if len(writer) else []


def as_prompts(options: dict[str, Any], rewards: list[Reward]) -> dict[str, Any]:
    """The options that read a file as GRPO does, which keeps its other columns and needs no reply."""
    optional = {} if needs_answer(rewards) else {"answers": "optional"}
    return optional | options | ({"keep_original": True} if needs_original(rewards) else {}) | {"method": "grpo"}


def reading_for(
    dataset: Dataset,
    options: dict[str, Any],
    rewards: list[Reward],
    progress: Progress,
    *,
    skip_bad_rows: bool,
    needs_replies: bool,
) -> Reading:
    """The dataset's own, unless the rewards read other columns or it has only prompts."""
    if dataset.reading is None:
        raise UserError(f"{dataset.name}: {why_unusable(dataset.report)}", code="invalid_dataset")

    def read(options: dict[str, object]) -> Reading:
        return readings.find_reading(dataset, options) or readings.read(dataset, options, progress)

    reading = read(options)
    has_only_prompts = not (needs_replies or readings.is_usable(reading.report, skip_bad_rows))
    if has_only_prompts or any(map(missing_beside_replies, rewards)):
        reading = read(as_prompts(options, rewards))
    if not readings.is_usable(reading.report, skip_bad_rows):
        raise UserError(f"{dataset.name}: {why_unusable(reading.report)}", code="invalid_dataset")
    return reading


def stored_rows(reading: Reading, folder: Path) -> StoredRows:
    download = partial(rows.download, reading, folder=folder)
    rows.verify(reading, row_file := download(rows.ROWS))
    return StoredRows(row_file, download(rows.OFFSETS), download(rows.LINES), reading.report.method or "sft")


def queue(claim: Claim, answerers: list[Answerer], for_workers: list[Path], others: list[Path], **fields: Any) -> None:
    """Stores the files under their names, and each answerer's `max_tokens`."""
    work, paths = answerers[0].generation, [*for_workers, *others]
    files = [StoredFile(name=path.name, size=path.stat().st_size, sha256=file_sha256(path)) for path in for_workers]
    manifest = Manifest(kind="checkpoint", step=0, files=files).model_dump()
    size = sum(path.stat().st_size for path in paths)
    inputs = Checkpoint(generation=work, kind=INPUTS, step=0, stored_manifest=manifest, size=size)
    with trash.deleted_unless_kept(work.storage, inputs.prefix) as keep:
        for path in paths:
            open_store(work.storage.bucket).put_file(f"{inputs.prefix}/{path.name}", path)
        with transaction.atomic():
            if claim.row.select_for_update().first() is None:
                return
            inputs.save()
            keep()
            Answerer.objects.bulk_update(answerers, ["max_tokens"])
            states.move(work.id, Generation.Status.QUEUED, **fields)
