"""Asking for a teacher's dataset, stopping it, and having it go on."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from django.db import transaction

from tuneyard.common.errors import ConflictError, FieldError, UserError
from tuneyard.data.chat.grammar import require_enforceable
from tuneyard.data.shapes.methods.sft import has_trimmed_prompts
from tuneyard.jobs.batches import submit as batches
from tuneyard.jobs.datasets.create import begin_validation, find_dataset, lock_datasets
from tuneyard.jobs.generations import create
from tuneyard.jobs.generations.inputs import as_prompts
from tuneyard.jobs.lifecycle import states
from tuneyard.jobs.models import Answerer, Dataset, Distillation, Generation, Judge
from tuneyard.jobs.quotas import limits
from tuneyard.jobs.submit import idempotency, judges
from tuneyard.jobs.submit.drafts import why_unusable
from tuneyard.jobs.submit.reward_trials import require_runnable
from tuneyard.jobs.validation_queue.claims import request_validation
from tuneyard.platform import audit
from tuneyard.platform.auth.permissions import require_may_cancel
from tuneyard.platform.encryption import encrypt
from tuneyard.platform.models import Membership
from tuneyard.platform.outside_urls import read_base_url
from tuneyard.spec.batch import BatchSpec
from tuneyard.spec.distillation import MOST_REPLIES, DistillationSpec, Resumption


class Draft(NamedTuple):
    spec: DistillationSpec
    source: Dataset
    prompts: int
    """At most."""
    batch: tuple[Generation, Answerer] | None
    """For a teacher that runs here."""
    judges: list[Judge]

    @property
    def options(self) -> dict[str, Any]:
        """SFT's would drop a conversation's last question, which is the one for the teacher."""
        source = self.source
        has_replies = source.status == Dataset.Status.READY and not has_trimmed_prompts(source.report)
        return source.options if has_replies else as_prompts(source.options, self.spec.rewards)


def draft(actor: Membership, spec: DistillationSpec) -> Draft:
    """Refuses what can be refused without reading the rows, and saves nothing."""
    source = find_dataset(actor.team, spec.dataset, "dataset")
    if source.status == Dataset.Status.VALIDATING:
        raise FieldError("dataset", f"{source.name} is still being read. Try again in a moment.")
    if source.reading is None or not source.report.rows:
        raise FieldError("dataset", f"{source.name}: {why_unusable(source.report)}")
    prompts = min(source.report.rows, spec.max_rows or source.report.rows)
    if prompts * spec.samples > MOST_REPLIES:
        cause = f"This asks for {prompts * spec.samples:,} replies, and the most is {MOST_REPLIES:,}."
        raise FieldError("max_rows", f"{cause} Lower max_rows or samples.")
    require_runnable(spec.rewards, "rewards")
    judging = judges.draft(actor, {"rewards": spec.rewards})
    limits.require_storage_space(source.storage)
    if spec.url:
        url = read_base_url(spec.url, judges.EXAMPLE_URL).removesuffix("/chat/completions")
        return Draft(spec.model_copy(update={"url": url}), source, prompts, None, judging)
    if spec.json_schema:
        require_enforceable(json.loads(spec.json_schema), "json_schema")
    with _gpu_type_blamed():
        batch = BatchSpec(input_file_id=source.id)
        work, answerer = batches.draft(actor, source, spec.model, batch, Generation.Purpose.DISTILLATION, spec.gpu_type)
    if work.region_id != source.storage.region_id:
        region = source.storage.region_id
        cause = f"The weights of {answerer.name} are stored in {work.region_id}, and {source.name} in {region}."
        raise FieldError("model", f"{cause} Copy the dataset to the weights' region, on its page, and name the copy.")
    return Draft(spec, source, prompts, (work, answerer), judging)


def submit_distillation(actor: Membership, spec: DistillationSpec, idempotency_key: str = "") -> Dataset:
    request_sha256 = hashlib.sha256(spec.model_dump_json().encode()).hexdigest()
    made = idempotency.find_or_make(
        actor.team.datasets.all(),
        idempotency_key,
        lambda: _save(actor, draft(actor, spec), idempotency_key, request_sha256),
    )
    if not Distillation.objects.filter(dataset=made, request_sha256=request_sha256).exists():
        raise idempotency.key_reused(made, "other settings")
    return made


@transaction.atomic
def stop(actor: Membership, dataset: Dataset) -> Dataset:
    """The dataset is made from the replies that are saved."""
    making = _unwritten(actor, dataset, "stop")
    if (work := dataset.made_by) is not None:
        with states.locked(work.id) as locked:
            if not locked.has_ended:
                states.cancel(work.id)
    lock_datasets([dataset], "id")
    making.row.update(is_stopped=True)
    if Dataset.objects.filter(pk=dataset.pk, status=Dataset.Status.VALIDATING).exclude(claim="").exists():
        # Its task sees this, and first saves the replies that are on their way.
        return Dataset.objects.get(pk=dataset.pk)
    return _try_again(dataset)


@transaction.atomic
def resume(actor: Membership, dataset: Dataset, changes: Resumption) -> Dataset:
    if dataset.purpose == Dataset.Purpose.BATCH_OUTPUT and dataset.status == Dataset.Status.INVALID:
        return _try_again(dataset)
    making = _unwritten(actor, dataset, "resume")
    lock_datasets([dataset], "id")
    if dataset.status == Dataset.Status.VALIDATING:
        raise ConflictError(f"{dataset.name} is still being made.")
    if (work := dataset.made_by) and work.status != Generation.Status.SUCCEEDED and not making.is_stopped:
        raise ConflictError(
            "The teacher's batch has ended for good. Stop it to keep its replies so far, or start again."
        )
    if changes.min_score is not None:
        making.row.update(stored_spec=making.stored_spec | {"min_score": changes.min_score})
    if changes.api_key and making.spec.url:
        making.row.update(encrypted_api_key=encrypt(changes.api_key.get_secret_value()))
    if making.spec.url and changes.min_score is None:
        making.row.update(is_stopped=False)
    return _try_again(dataset)


def _unwritten(actor: Membership, dataset: Dataset, action: str) -> Distillation:
    making: Distillation | None = getattr(dataset, "distillation", None)
    if making is None or dataset.size is not None:
        raise ConflictError(f"No teacher is writing {dataset.name}, so there is nothing to {action}.")
    require_may_cancel(actor, dataset)
    audit.record(actor, f"dataset.{action}", dataset)
    return making


def _try_again(dataset: Dataset) -> Dataset:
    if Dataset.objects.filter(pk=dataset.pk, size=None).update(status=Dataset.Status.VALIDATING, failure=""):
        request_validation(Dataset, dataset.id)
    return Dataset.objects.get(pk=dataset.pk)


@transaction.atomic
def _save(actor: Membership, asked: Draft, idempotency_key: str, request_sha256: str) -> Dataset:
    spec, source = asked.spec, asked.source
    # Whatever the teacher writes, the good rows are not held up by a malformed one.
    dataset = Dataset(team=actor.team, created_by=actor.user, storage=source.storage, skip_bad_rows=True)
    dataset.options, dataset.idempotency_key = {"method": "sft", "ignore": ["metadata"]}, idempotency_key
    teacher = called = spec.model
    if asked.batch:
        dataset.made_by, answerer = asked.batch
        create.save(dataset.made_by, [answerer])
        weights = answerer.adapter or answerer.base_weights
        teacher = (
            f"{answerer.job_id} ({weights.id})" if weights else f"{answerer.model.name} ({answerer.model.revision})"
        )
        called = answerer.name
    else:
        lock_datasets([source], "dataset")
        teacher = f"{spec.model} ({spec.url})"
    dataset.name = spec.name or f"{source.name[:100]}, answered by {called}"
    Distillation.objects.create(
        dataset=begin_validation(dataset),
        source=source,
        source_name=source.name,
        source_sha256=source.sha256,
        source_options=asked.options,
        teacher=teacher,
        stored_spec=spec.model_dump(mode="json"),
        request_sha256=request_sha256,
        encrypted_api_key=encrypt(spec.api_key.get_secret_value()) if spec.api_key else "",
    )
    judges.save(asked.judges, dataset=dataset)
    audit.record(actor, "dataset.generate", dataset, teacher=teacher, source=source.id)
    return dataset


@contextmanager
def _gpu_type_blamed() -> Iterator[None]:
    """A job has it under `resources`."""
    try:
        yield
    except UserError as error:
        if message := (error.fields or {}).get("resources.gpu_type"):
            raise FieldError("gpu_type", message, code=error.code) from None
        raise
