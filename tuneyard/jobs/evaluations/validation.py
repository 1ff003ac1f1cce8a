"""An evaluation's `validating` state: choose its rows and its task, and store what its workers will read."""

from functools import partial
from pathlib import Path

from django.db import transaction

from tuneyard.common.errors import UserError
from tuneyard.common.model_files import DEQUANTISED
from tuneyard.data.evaluation.questions import AnswerKey
from tuneyard.data.evaluation.selection import Candidate, Selection, StoredRows, select
from tuneyard.data.model.config import ModelConfig
from tuneyard.data.rendering.render import Renderer
from tuneyard.data.seen_prompts import parse_seen
from tuneyard.jobs.cleanup import trash
from tuneyard.jobs.datasets import readings, rows
from tuneyard.jobs.history import events
from tuneyard.jobs.lifecycle import states
from tuneyard.jobs.models import Answerer, Checkpoint, Dataset, Generation, Reading
from tuneyard.jobs.storage.stores import open_store
from tuneyard.jobs.submit.base_models import description_folder
from tuneyard.jobs.submit.drafts import why_unusable
from tuneyard.jobs.submit.start_from import stored_prompts
from tuneyard.jobs.submit.validation import fail_validation
from tuneyard.jobs.validation_queue.claims import Claim, Progress, run_claimed, within
from tuneyard.jobs.validation_queue.fair_share import validating
from tuneyard.rewards.scorer import missing_beside_replies, needs_answer, needs_original
from tuneyard.spec.manifest import Manifest, StoredFile, file_sha256

INPUTS = "inputs"
"""The kind of the `Checkpoint` row that stands for these two files."""
PROMPTS, ANSWER_KEY = "prompts.jsonl", "answer-key.json"


def validate_evaluation(work_id: str) -> None:
    # Checked before claiming: a dataset sends this message again when it is done, and must not find the work held.
    unclaimed = validating(Generation).filter(pk=work_id, claim="")
    if waiting := unclaimed.filter(dataset__status=Dataset.Status.VALIDATING).first():
        unclaimed.update(waiting_reason=f"Waiting for {waiting.dataset_name} to be read.", in_line_since=None)
    else:
        run_claimed(Generation, work_id, _validate, fail_validation)


def _validate(claim: Claim) -> None:
    if (work := claim.row.first()) is None:
        return
    answerers = list(work.answerers.all())
    candidates = [_candidate(work, item) for item in answerers]
    reading = _reading(work, within(claim.progress, 0, 0.3))
    with readings.scratch_folder() as scratch:
        download = partial(rows.download, reading, folder=Path(scratch))
        rows.verify(reading, row_file := download(rows.ROWS))
        stored = StoredRows(row_file, download(rows.OFFSETS), download(rows.LINES), reading.report.method or "sft")
        selection = select(stored, work.spec, candidates, within(claim.progress, 0.3, 1))
        inputs = _write_inputs(work, selection, Path(scratch))
        if skipped := reading.report.rows - reading.report.valid:
            selection.notes.append(f"Bad rows are skipped: {skipped:,}. See the dataset's page.")
        for item, max_tokens in zip(answerers, selection.max_tokens, strict=True):
            item.max_tokens = max_tokens

        with trash.deleted_unless_kept(work.storage, inputs.prefix) as keep:
            for file in inputs.manifest.files:
                open_store(work.storage.bucket).put_file(f"{inputs.prefix}/{file.name}", Path(scratch, file.name))
            with transaction.atomic():
                if claim.row.select_for_update().first() is None:
                    return
                inputs.save()
                keep()
                Answerer.objects.bulk_update(answerers, ["max_tokens"])
                states.move(work.id, Generation.Status.QUEUED, notes=events.storable(selection.notes))


def _candidate(work: Generation, item: Answerer) -> Candidate:
    folder = description_folder(item.model, work.created_by)
    if (stored_by := ModelConfig.read(folder).quantisation) not in (None, "bitsandbytes", *DEQUANTISED):
        cause = f"{item.name} is quantised by {stored_by}, and only bitsandbytes, MXFP4 and FP8 weights can be loaded."
        raise UserError(f"{cause} Choose the unquantised model.", code="model_unusable")
    records = [stored_prompts(weights) for weights in item.weights]
    return Candidate(
        name=item.name,
        renderer=Renderer.load(folder),
        system_prompt=item.system_prompt or None,
        options=item.template_options,
        is_tuned=bool(records),
        seen=parse_seen(b"".join(records)),
        has_record=all(records),
    )


def _reading(work: Generation, progress: Progress) -> Reading:
    """The dataset's own, unless the metrics read other columns or need no answer. GRPO's rows serve those."""
    dataset, metrics = work.dataset, work.spec.metrics or []
    assert dataset is not None, "A dataset is kept while an evaluation needs it"
    if dataset.reading is None:
        raise UserError(f"{dataset.name}: {why_unusable(dataset.report)}", code="invalid_dataset")

    def read(options: dict[str, object]) -> Reading:
        return readings.find_reading(dataset, options) or readings.read(dataset, options, progress)

    reading = read(work.options)
    lacks_replies = bool(metrics) and not needs_answer(metrics) and not _is_usable(work, reading)
    if lacks_replies or any(map(missing_beside_replies, metrics)):
        optional = {} if needs_answer(metrics) else {"answers": "optional"}
        original = {"keep_original": True} if needs_original(metrics) else {}
        reading = read(optional | work.options | original | {"method": "grpo"})
    if not _is_usable(work, reading):
        raise UserError(f"{dataset.name}: {why_unusable(reading.report)}", code="invalid_dataset")
    return reading


def _is_usable(work: Generation, reading: Reading) -> bool:
    return readings.is_usable(reading.report, work.skip_bad_rows)


def _write_inputs(work: Generation, selection: Selection, folder: Path) -> Checkpoint:
    with (folder / PROMPTS).open("w", encoding="utf-8") as file:
        file.writelines(f"{prompt.model_dump_json()}\n" for prompt in selection.prompts)
    key = AnswerKey(task=selection.task, questions=selection.questions)
    (folder / ANSWER_KEY).write_text(key.model_dump_json(), encoding="utf-8")
    paths = folder / PROMPTS, folder / ANSWER_KEY
    files = [StoredFile(name=path.name, size=path.stat().st_size, sha256=file_sha256(path)) for path in paths]
    manifest = Manifest(kind="checkpoint", step=0, files=files).model_dump()
    size = sum(file.size for file in files)
    return Checkpoint(generation=work, kind=INPUTS, step=0, stored_manifest=manifest, size=size)
