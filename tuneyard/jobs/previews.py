"""Quick answers for the form and the API, from a sample of the data and with nothing saved."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import Field

from tuneyard.data.preflight import token_view
from tuneyard.data.render import Renderer
from tuneyard.data.tokens import TokenFile, write_token_file
from tuneyard.data.validate import validate
from tuneyard.jobs.base_models import description_folder, resolve_model
from tuneyard.jobs.datasets import rows
from tuneyard.jobs.datasets.readings import find_reading
from tuneyard.jobs.drafts import draft_job, require_usable
from tuneyard.jobs.models import Dataset, JobInput
from tuneyard.jobs.validation import check, model_folder_of
from tuneyard.platform.models import Membership, Secret
from tuneyard.spec.base import Settings
from tuneyard.spec.dataset import Method, ReadOptions
from tuneyard.spec.errors import ConflictError
from tuneyard.spec.fields import Name
from tuneyard.spec.job import JobSpec, Training
from tuneyard.spec.preflight import Preflight, TokenView

_ROWS_FROM_FILE_START = 200


def quick_preflight(actor: Membership, spec: JobSpec) -> Preflight:
    draft = draft_job(actor, spec)
    if not draft.data_is_read:
        raise ConflictError("The data has not been read yet. A job submitted now is checked once it has been.")
    resolved, model_folder = draft.job.spec, model_folder_of(draft.job)
    assert resolved.method is not None
    with TemporaryDirectory() as scratch:
        files = []
        for index, item in enumerate(draft.inputs):
            target = Path(scratch, f"{index}.arrow")
            row_file, line_file = _sample(item, Path(scratch))
            write_token_file(row_file, line_file, target, model_folder, resolved.method, resolved.training.max_tokens)
            files.append(TokenFile(target))
        training = [item for item in draft.inputs if not item.for_evaluation]
        total_rows = sum((item.reading or item.dataset).report.valid or item.dataset.report.rows for item in training)
        report = check(draft, files, model_folder, total_rows)
    report.sampled = True
    return report


def _sample(item: JobInput, scratch: Path) -> tuple[Path, Path]:
    if item.reading is not None:
        return rows.download(item.reading, rows.SAMPLE_ROWS, scratch), rows.download(
            item.reading, rows.SAMPLE_LINES, scratch
        )
    # No job has read the dataset for this method yet, so only the start of its file is at hand.
    start = rows.download(rows.current_reading(item.dataset), rows.FILE_START, scratch)
    row_file, line_file = start.with_suffix(".rows"), start.with_suffix(".lines")
    with row_file.open("wb") as row_output, line_file.open("wb") as line_output:
        options = ReadOptions.model_validate(item.options)
        report = validate(start, options, rows=row_output, lines=line_output, limit=_ROWS_FROM_FILE_START)
    require_usable(item, report.model_copy(update={"complete": True}))
    return row_file, line_file


class TokenQuery(Settings):
    model: Name
    row: int = Field(1, ge=1)
    """Among the usable rows, from 1."""
    line: int | None = Field(None, ge=1)
    """A line of the file, in place of `row`."""
    method: Method | None = None
    """Default: the method that the dataset was read for."""
    max_tokens: int = Field(Training().max_tokens, ge=8, le=1_048_576)


@dataclass(frozen=True)
class ViewedRow:
    row: rows.Row
    view: TokenView


def view_tokens(actor: Membership, dataset: Dataset, query: TokenQuery) -> ViewedRow:
    reading = rows.current_reading(dataset)
    if query.method not in (None, reading.report.method):
        if (other := find_reading(dataset, dataset.options | {"method": query.method})) is None:
            fix = "Choose that method in the dataset's read options first."
            raise ConflictError(f"{dataset.name} has not been read for {query.method}. {fix}")
        reading = other
    row = rows.row_at(reading, number=query.row, line=query.line)
    token = actor.user.secret(Secret.Kind.HUB)
    version = resolve_model(query.model, token)
    renderer = Renderer.load(description_folder(version, token if version.restricted else None))
    return ViewedRow(row, token_view(renderer, row.row, reading.report.method or "sft", query.max_tokens))
