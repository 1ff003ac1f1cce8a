"""Quick answers for the form and the API, from a sample of the data and with nothing saved."""

import json
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from pydantic import Field

from tuneyard.common.errors import ConflictError
from tuneyard.common.schema import Settings
from tuneyard.data.preflight.images import image_size_for
from tuneyard.data.reading.validate import validate
from tuneyard.data.rendering.render import Renderer
from tuneyard.data.rendering.token_view import token_view
from tuneyard.data.tokens import TokenFile, write_token_file
from tuneyard.jobs.datasets import rows
from tuneyard.jobs.datasets.readings import find_reading
from tuneyard.jobs.models import Dataset, JobInput, Reading
from tuneyard.jobs.submit import auto_settings, environments, image_size
from tuneyard.jobs.submit.base_models import description_folder, resolve_model
from tuneyard.jobs.submit.drafts import draft_job, require_usable
from tuneyard.jobs.submit.validation import check, token_files
from tuneyard.platform.models import Membership
from tuneyard.rewards.scorer import row_needs
from tuneyard.spec.dataset import ReadOptions
from tuneyard.spec.fields import Name
from tuneyard.spec.job import LONGEST_ROW, JobSpec
from tuneyard.spec.methods import Method
from tuneyard.spec.preflight import Preflight, TokenView
from tuneyard.spec.rewards import Reward
from tuneyard.spec.template_options import TemplateOptions

_ROWS_FROM_FILE_START = 200


def quick_preflight(actor: Membership, spec: JobSpec) -> Preflight:
    draft = draft_job(actor, spec, for_preview=True)
    if not draft.data_is_read:
        raise ConflictError("The data has not been read yet. A job submitted now is checked once it has been.")
    with TemporaryDirectory() as scratch:
        chosen = image_size.settle(draft, lambda item: _sample_with_images(item, Path(scratch)))
    resolved, model_folder = draft.job.spec, description_folder(draft.job.model, actor.user)

    def tokenize(index: int, max_tokens: int | None) -> TokenFile:
        return _tokenized(_Sample.of(draft.inputs[index], resolved, model_folder, max_tokens))

    files = token_files(draft, model_folder, tokenize)
    training = [item for item in draft.inputs if not item.for_evaluation]
    total_rows = sum((item.reading or item.dataset).report.valid or item.dataset.report.rows for item in training)
    chosen |= auto_settings.choose(draft.job, draft.inputs, files, model_folder, total_rows)
    report = check(draft, files, model_folder, total_rows)
    report.sampled, report.chosen = True, chosen
    return report


@dataclass(frozen=True)
class _Sample:
    """A cache key for a token file. Most edits to the form leave it the same."""

    reading: Reading
    options: str
    skip_bad_rows: bool
    model_folder: Path
    method: Method
    max_tokens: int | None
    template_options: str
    tools: str
    image_size: int | None
    row_needs: tuple[str, ...]
    rewards: list[Reward] = field(compare=False)
    item: JobInput = field(compare=False)

    @classmethod
    def of(cls, item: JobInput, spec: JobSpec, model_folder: Path, max_tokens: int | None) -> Self:
        assert spec.method is not None
        rewards = spec.grpo.rewards if spec.grpo else []
        return cls(
            reading=item.reading or rows.current_reading(item.dataset),
            options=json.dumps(item.options, sort_keys=True),
            skip_bad_rows=item.skip_bad_rows,
            model_folder=model_folder,
            method=spec.method,
            max_tokens=max_tokens,
            template_options=json.dumps(spec.training.template_options, sort_keys=True),
            tools=json.dumps(environments.tools_of(spec.environment)),
            image_size=spec.training.image_size,
            row_needs=tuple(row_needs(rewards)),
            rewards=rewards,
            item=item,
        )


@lru_cache(maxsize=16)
def _tokenized(sample: _Sample) -> TokenFile:
    """The file is mapped into memory, so it outlives its folder."""
    with TemporaryDirectory() as scratch:
        target = Path(scratch, "sample.arrow")
        row_file, line_file = _sample_rows(sample.item, sample.reading, Path(scratch))
        model, options, tools = sample.model_folder, json.loads(sample.template_options), json.loads(sample.tools)
        rendering = sample.rewards, options, tools, sample.image_size
        write_token_file(row_file, line_file, target, model, sample.method, sample.max_tokens, None, *rendering)
        return TokenFile(target)


def _sample_with_images(item: JobInput, scratch: Path) -> Path | None:
    reading = item.reading or rows.current_reading(item.dataset)
    return rows.download(reading, rows.SAMPLE_ROWS, scratch) if reading.report.images else None


def _sample_rows(item: JobInput, reading: Reading, scratch: Path) -> tuple[Path, Path]:
    if item.reading is not None:
        return rows.download(reading, rows.SAMPLE_ROWS, scratch), rows.download(reading, rows.SAMPLE_LINES, scratch)
    # No job has read the dataset for this method yet, so only the start of its file is at hand.
    start = rows.download(reading, rows.FILE_START, scratch)
    row_file, line_file = start.with_suffix(".rows"), start.with_suffix(".lines")
    with row_file.open("wb") as row_output, line_file.open("wb") as line_output:
        options = ReadOptions.model_validate(item.options)
        report = validate(start, options, rows=row_output, lines=line_output, limit=_ROWS_FROM_FILE_START)
    require_usable(item, report.model_copy(update={"complete": True}))
    return row_file, line_file


class TokenQuery(Settings):
    model: Name
    row: int = Field(1, ge=1, lt=2**63)
    """Among the usable rows, from 1."""
    line: int | None = Field(None, ge=1, lt=2**63)
    """A line of the file, in place of `row`."""
    method: Method | None = None
    """Default: the method that the dataset was read for."""
    max_tokens: int | None = Field(None, ge=8, le=LONGEST_ROW)
    """Default: the model's context."""
    template_options: TemplateOptions | None = None
    """As a job's, written as JSON."""
    image_size: int | None = Field(None, ge=64, le=16_384)
    """As a job's, and with the same default."""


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
    version = resolve_model(query.model, actor.user, for_preview=True)
    size = query.image_size
    if reading.report.images and not size:
        with TemporaryDirectory() as scratch:
            size = image_size_for([rows.download(reading, rows.SAMPLE_ROWS, Path(scratch))])
    renderer = Renderer.load(description_folder(version, actor.user), size)
    method = reading.report.method or "sft"
    return ViewedRow(row, token_view(renderer, row.row, method, query.max_tokens, query.template_options))
