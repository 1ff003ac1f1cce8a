"""An export task from start to end: build, check, describe, push."""

import hashlib
import os

from tuneyard.common.errors import UserError
from tuneyard.spec.events import Exported, Progress
from tuneyard.spec.export import ExportTask
from tuneyard.spec.workfolder import WorkFolder
from tuneyard.training.checkpoints.outputs import whole_folder
from tuneyard.training.exports.build import build
from tuneyard.training.exports.card import write_card
from tuneyard.training.exports.hub import Repository
from tuneyard.training.exports.request import Request, Source, within
from tuneyard.training.runtime.eventlog import EventLog
from tuneyard.training.runtime.process import StopSwitch
from tuneyard.training.runtime.quiet import quieten_libraries


def export(task: ExportTask, folder: WorkFolder, events: EventLog, stop: StopSwitch) -> None:
    """The result's folder appears only when all has gone well."""
    quieten_libraries()

    def progress(share: float, doing: str) -> None:
        stop.raise_if_requested()
        events.emit(Progress(share=round(share, 4), doing=doing))

    request = _request(task, folder)
    repository = Repository(task.spec.hub, os.environ.get("HF_TOKEN"), _mark(task)) if task.spec.hub else None
    if repository:
        repository.require_access()
    built_share = 0.5 if repository else 1
    with whole_folder(folder.result) as staging:
        built = build(request, staging, within(progress, 0, built_share))
        for warning in filter(None, [built.warning, *built.notes]):
            events.warning(warning)
        write_card(staging, request, built, list(task.inputs), task.spec.hub.repo if task.spec.hub else None)
        url = repository.push(staging, within(progress, built_share, 1)) if repository else None
    events.emit(Progress(share=1, doing="Done"))
    events.emit(Exported(difference=built.comparison.difference, hub_url=url, score=built.score, notes=built.notes))


def _mark(task: ExportTask) -> str:
    """Identifies the export. It is the same for each attempt, on any worker."""
    what = task.model_dump_json(include={"spec": True, "inputs": {"__all__": {"job_id", "step"}}})
    return hashlib.sha256(what.encode()).hexdigest()[:16]


def _request(task: ExportTask, folder: WorkFolder) -> Request:
    models = sorted({given.spec.model for given in task.inputs})
    if len(models) > 1:
        raise UserError(
            f"The sources were trained on different models ({', '.join(models)}). Choose adapters of one model.",
            code="export_impossible",
        )
    options = [given.spec.training.template_options or {} for given in task.inputs]
    if any(other != options[0] for other in options):
        raise UserError(
            "The sources were trained with different training.template_options, and an export has one chat template. "
            "Choose sources with the same options.",
            code="export_impossible",
        )
    names = [given.spec.name or given.job_id for given in task.inputs]
    return Request(
        sources=[
            Source(source.id, folder.root / given.folder, source.weight)
            for source, given in zip(task.spec.sources, task.inputs, strict=True)
        ],
        model_path=task.model_path,
        model_name=models[0],
        model_revision=task.model_revision,
        base_weights=folder.root / task.base_weights if task.base_weights else None,
        format=task.spec.format,
        quantization=task.spec.quantization,
        precision=task.spec.precision,
        shard_gib=task.spec.shard_gib,
        template_options=options[0],
        title=task.spec.hub.repo.partition("/")[2] if task.spec.hub else " + ".join(names),
        context_tokens=max(given.longest_row + given.spec.sampled_tokens for given in task.inputs),
        job=(task.job, folder) if task.job else None,
    )
