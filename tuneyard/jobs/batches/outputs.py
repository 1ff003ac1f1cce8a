"""A batch's responses, however it has ended, and the files that they are handed over in."""

import json
from collections.abc import Iterator
from pathlib import Path

from django.db import transaction
from django.utils import timezone

from tuneyard.common.errors import UserError
from tuneyard.common.schema import Json
from tuneyard.data.generation import Generated
from tuneyard.jobs.batches.requests import (
    REQUESTS,
    Completion,
    Response,
    error_of,
    open_lines,
    read_requests,
    write_lines,
)
from tuneyard.jobs.batches.validation import prompt_format
from tuneyard.jobs.cleanup import trash
from tuneyard.jobs.datasets import readings
from tuneyard.jobs.datasets.create import begin_validation
from tuneyard.jobs.generations.inputs import INPUTS
from tuneyard.jobs.models import Dataset, Generation
from tuneyard.jobs.storage.stores import open_store
from tuneyard.jobs.validation_queue.claims import Claim, Progress
from tuneyard.platform.tokens import new_id
from tuneyard.spec.batch import BatchOutcome
from tuneyard.spec.generation import REPLIES
from tuneyard.spec.manifest import file_sha256


def responses(work: Generation, folder: Path, progress: Progress) -> Iterator[Response]:
    """In the order of the requests."""
    store, form, route = open_store(work.storage.bucket), prompt_format(work.answerers.get()), work.batch.endpoint
    store.get_file(f"{work.checkpoints.get(kind=INPUTS).prefix}/{REQUESTS}", folder / REQUESTS)
    # A result has every reply of the chunks.
    saved = work.checkpoints.filter(kind="result")[:1] or work.checkpoints.exclude(kind=INPUTS)
    offsets, total = {}, work.outcome.total
    with (folder / "all-replies").open("w+b") as replies:
        for item in saved:
            progress(0)
            store.get_file(f"{item.prefix}/{REPLIES}", folder / REPLIES)
            with (folder / REPLIES).open("rb") as chunk:
                for line in chunk:
                    offsets[json.loads(line)["prompt"]] = replies.tell()
                    replies.write(line)

        def generated(index: int) -> Generated:
            replies.seek(offsets[index])
            return Generated.model_validate_json(replies.readline())

        for done, request in enumerate(read_requests(folder / REQUESTS)):
            progress(done / total)
            if request.prompts is None or not all(index in offsets for index in request.prompts):
                yield Response(request, error=request.error)
                continue
            drawn = list(map(generated, request.prompts))
            if refusal := next((one.refusal for one in drawn if one.refusal), None):
                yield Response(request, error=error_of(UserError(refusal)))
            else:
                yield Response(
                    request, Completion(route, request.body, form).response([one.sequences for one in drawn])
                )


def begin_output(work: Generation) -> None:
    """Under the work's lock. The dataset's own task then writes it."""
    file = begin_validation(_file(work, "output"))
    work.row.update(findings=work.outcome.model_copy(update={"output_file_id": file.id}).model_dump())


def write_output(claim: Claim, output: Dataset) -> None:
    work = output.made_by
    assert work is not None, "A batch is kept until its files are written"
    outcome, errors = (
        BatchOutcome(total=work.outcome.total, output_file_id=output.id, is_written=True),
        _file(work, "error"),
    )
    with readings.scratch_folder() as scratch, trash.deleted_unless_kept(work.storage, errors.prefix) as keep:
        paths = Path(scratch, "output"), Path(scratch, "errors")
        with open_lines(paths[0]) as answered, open_lines(paths[1]) as failed:
            for response in responses(work, Path(scratch), claim.progress):
                write_lines(answered if response.body else failed, [_line(work, response)])
                _count(outcome, response)
        for file, path in zip((output, errors) if outcome.failed else (output,), paths, strict=False):
            open_store(work.storage.bucket).put_file(file.key("original"), path)
            file.size, file.sha256, file.status = path.stat().st_size, file_sha256(path), Dataset.Status.STORED
        with transaction.atomic():
            # The work first, as everywhere.
            work.row.select_for_update().get()
            if not claim.row.update(size=output.size, sha256=output.sha256, status=output.status):
                return
            if outcome.failed:
                errors.save()
                keep()
                outcome.error_file_id = errors.id
            work.row.update(findings=outcome.model_dump())


def _file(work: Generation, what: str) -> Dataset:
    file = Dataset(team=work.team, created_by=work.created_by, storage=work.storage, made_by=work)
    file.name, file.purpose = f"{work.id}_{what}.jsonl", Dataset.Purpose.BATCH_OUTPUT
    file.expires_at = timezone.now() + lifetime if (lifetime := work.batch.output_lifetime) else None
    return file


def _count(outcome: BatchOutcome, response: Response) -> None:
    if response.body is None:
        outcome.failed += 1
        return
    outcome.completed += 1
    outcome.input_tokens += response.body["usage"]["prompt_tokens"]
    outcome.output_tokens += response.body["usage"]["completion_tokens"]


def _line(work: Generation, response: Response) -> Json:
    head = {"id": new_id("batch_req"), "custom_id": response.request.custom_id}
    if not (response.body or response.error):
        error = {"code": f"batch_{work.status}", "message": "The batch ended before this request was answered."}
        return head | {"response": None, "error": error}
    status, body = (200, response.body) if response.body else (400, {"error": response.error})
    return head | {"response": {"status_code": status, "request_id": head["id"], "body": body}, "error": None}
