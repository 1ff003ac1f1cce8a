"""What `tuneyard train` does about the job that last wrote to its output folder."""

import hashlib
import json
import uuid
from dataclasses import dataclass
from typing import Any

from tuneyard.cli.files.job_file import JobFile
from tuneyard.cli.output import tell
from tuneyard.cli.output_folder import OutputFolder, Record
from tuneyard.client import Client
from tuneyard.spec.api import Job
from tuneyard.spec.errors import NotFoundError, UserError

_START_OVER = "To start over, set overwrite_output_dir to true, or choose another output_dir."


@dataclass
class Course:
    record: Record
    """It names a job where that one is to be followed, and none where `spec` is to be submitted."""
    spec: dict[str, Any]
    idempotency_key: str = ""


def choose(client: Client, file: JobFile, folder: OutputFolder, spec: dict[str, Any], steps: int) -> Course:
    course = Course(Record(request_sha256=_request_sha256(file, spec)), spec, uuid.uuid4().hex)
    record, earlier = folder.record, _earlier_job(client, folder)
    if record and record.unconfirmed and record.unconfirmed[0] == course.record.request_sha256:
        course.idempotency_key = record.unconfirmed[1]
    if record is None or earlier is None:
        if file.on_earlier_weights == "continue" and folder.has_weights:
            cause = f"The weights in {folder.path} are not from a job of this server, so they cannot be continued."
            raise UserError(f"{cause} {_START_OVER}")
        if file.on_earlier_weights == "refuse":
            folder.require_no_weights(_START_OVER)
        return course

    is_same = record.request_sha256 == course.record.request_sha256
    if earlier.ended_at is None:
        if not is_same:
            cause = f"{folder.path} awaits {earlier.id}, which has other settings and is still {earlier.status}."
            raise UserError(f"{cause} End it with `tuneyard jobs cancel {earlier.id}`, or choose another output_dir.")
        tell(f"These settings are already being trained, as {earlier.id}.")
        return Course(record, spec)
    if is_same and earlier.status == "succeeded" and not record.is_here:
        tell(f"{earlier.id} has finished meanwhile.")
        return Course(record, spec)
    if file.on_earlier_weights == "overwrite":
        return course
    if is_same and earlier.status == "succeeded":
        tell(f"These settings have been trained, as {earlier.id}. {_START_OVER}")
        return Course(record, spec)
    if is_same and earlier.error and earlier.error.resumable:
        tell(f"{earlier.id} failed, and is tried again from its last checkpoint.")
        return Course(record, spec)
    if file.on_earlier_weights == "continue":
        _go_on_from(client, earlier, record, course, steps)
    else:
        folder.require_no_weights(_START_OVER)
    return course


def _request_sha256(file: JobFile, spec: dict[str, Any]) -> str:
    """Of what the file says and of its data. Not of a tracker's key, or of what follows from the changing fleet."""
    data = [spec["datasets"], spec.get("evaluation", {}).get("dataset")]
    said = [file.settings | {"tracking": None}, file.rows_per_card, file.held_out_rows, [*file.step_shares.items()]]
    return hashlib.sha256(json.dumps([said, data], sort_keys=True).encode()).hexdigest()


def _earlier_job(client: Client, folder: OutputFolder) -> Job | None:
    try:
        return client.job(folder.record.job) if folder.record and folder.record.job else None
    except NotFoundError:
        return None


def _go_on_from(client: Client, earlier: Job, record: Record, course: Course, steps: int) -> None:
    saved = [(item.id, item.step) for item in client.checkpoints(earlier)]
    saved += [(earlier.id, earlier.step)] if earlier.status == "succeeded" else []
    start, step = saved[-1] if saved else (earlier.spec.get("start_from"), 0)
    if start is None:
        return
    if (done := record.steps_before + step) >= steps:
        cause = f"The folder's weights have had {done:,} steps, and these settings ask for {steps:,}."
        raise UserError(f"{cause} Ask for more. {_START_OVER}")
    warmup = max(0, course.spec["training"].get("warmup_steps", 0) - done)
    training = course.spec["training"] | {"max_steps": steps - done, "warmup_steps": warmup}
    course.spec, course.record.steps_before = course.spec | {"start_from": start, "training": training}, done
    tell(
        f"warning: {earlier.id} has ended, so a new job goes on from its weights at step {done:,}, for the other "
        f"{steps - done:,} steps. The optimizer, the schedule and the order of the data start afresh."
    )
