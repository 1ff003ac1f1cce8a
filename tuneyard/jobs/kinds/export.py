"""An export: it needs RAM on a worker, and no GPU."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from django.db.models.fields.json import KT

from tuneyard.common.errors import UserError
from tuneyard.data.seen_prompts import SEEN_PROMPTS
from tuneyard.jobs.attempts import credentials
from tuneyard.jobs.exports.submit import hub_push_token
from tuneyard.jobs.history import events
from tuneyard.jobs.kinds.base import Kind
from tuneyard.jobs.kinds.job import add_data
from tuneyard.jobs.lifecycle import retries
from tuneyard.jobs.models import Export, Job, JobInput
from tuneyard.jobs.scheduling.entries import QueuedExport
from tuneyard.jobs.storage.sources import Source, has_lost_starting_weights
from tuneyard.platform.auth import members
from tuneyard.spec import events as reported
from tuneyard.spec.export import DataFacts, ExportInput, ExportTask
from tuneyard.spec.worker import Assignment, ModelRef
from tuneyard.spec.workfolder import TrainerTask

_PHASES = {
    "downloading_model": "Downloading the base model",
    "downloading_data": "Fetching the weights",
    "loading": "Starting",
    "uploading": "Uploading to storage",
}


class ExportKind(Kind[Export]):
    model = Export
    attempt_kind = "export"

    def queue_columns(self) -> Sequence[Any]:
        return ["ram_gib", KT("stored_spec__format")]

    def queue_entry(
        self, id: str, region: str, model: ModelRef, not_before: datetime | None, columns: Sequence[Any]
    ) -> QueuedExport:
        return QueuedExport(id, region, columns[0], model, not_before, needs_llama_cpp=columns[1] == "gguf")

    def add_task(self, assignment: Assignment, work: Export) -> None:
        inputs = []
        for place, item in enumerate(work.sources.all()):
            assert item.checkpoint is not None, "A pending export's checkpoints are kept"
            inputs.append(
                ExportInput(
                    folder=credentials.add_weights(assignment, item.checkpoint, f"sources/{place}"),
                    job_id=item.job_id,
                    step=item.step,
                    spec=item.job.spec,
                    data=[_data_facts(data) for data in item.job.inputs.all()],
                    evaluation=Source(item.job, item.checkpoint).evaluation,
                    longest_row=(item.job.preflight or {}).get("longest_row", 0),
                )
            )
        model = credentials.base_model(assignment, work)
        assignment.task = ExportTask(spec=work.spec, inputs=inputs, stall_seconds=retries.stall_seconds(work), **model)
        if work.spec.format == "gguf" and len(inputs) == 1:
            assignment.task.job = _add_job(assignment, work.sources.get().job)
        if work.spec.hub:
            if not members.belongs(work.created_by, work.team_id):
                raise UserError(f"{work.created_by} has left the team, so their token is not used. Export it again.")
            assignment.secrets = {"HF_TOKEN": hub_push_token(work.created_by)}

    def apply_events(self, received: dict[Export, list[reported.Event]]) -> None:
        for export, sent in received.items():
            for event in sent:
                match body := event.body:
                    case reported.Phase():
                        export.phase, export.doing = body.phase, _PHASES.get(body.phase, export.doing)
                    case reported.Progress():
                        export.progress, export.doing = body.share, events.storable(body.doing)
                    case reported.Exported():
                        export.difference, export.hub_url = body.difference, events.safe_link(body.hub_url)
                        export.score = body.score and events.storable(body.score.model_dump())
                        export.notes = events.storable(body.notes)
            export.save(update_fields=["phase", "progress", "doing", "difference", "score", "notes", "hub_url"])
            kept = [event for event in sent if isinstance(event.body, reported.Phase | reported.Log)]
            events.record(export.id, [events.from_report(event) for event in kept])

    def jobs_to_tidy(self, work: Export) -> set[str]:
        return set(work.sources.values_list("job_id", flat=True))


KIND = ExportKind()


def _add_job(assignment: Assignment, job: Job) -> TrainerTask | None:
    """What finds the job's held-out rows again. None once some of that is deleted, and for a run, which has none."""
    tokenizations = list(job.inputs.values_list("tokenization", flat=True))
    if not tokenizations or None in tokenizations or has_lost_starting_weights(job):
        return None
    # Rows that the starting weights were trained on are never held out.
    starts = {
        name: credentials.add_weights(assignment, weights, f"seen/{name}", only=SEEN_PROMPTS)
        for name in ("start_adapter", "base_weights")
        if (weights := getattr(job, name))
    }
    return TrainerTask(job_id=job.id, spec=job.spec, model_path=Path(), **starts | add_data(assignment, job))


def _data_facts(item: JobInput) -> DataFacts:
    assert item.reading is not None, "A job is queued only once its data is read"
    rows, sha256 = item.reading.report.valid, item.reading.sha256
    return DataFacts(name=item.dataset.name, rows=rows, sha256=sha256, for_evaluation=item.for_evaluation)
