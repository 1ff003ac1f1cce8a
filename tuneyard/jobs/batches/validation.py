"""A batch's `validating` state: render its requests, and keep those that are refused for its error file."""

from collections.abc import Callable, Iterator
from pathlib import Path

from tuneyard.common.errors import UserError
from tuneyard.jobs.batches.input_file import BadFileError, requests_in
from tuneyard.jobs.batches.requests import REQUESTS, Completion, Request, error_of, open_lines, write_lines
from tuneyard.jobs.chat.completions import PromptFormat
from tuneyard.jobs.datasets import readings
from tuneyard.jobs.generations import inputs
from tuneyard.jobs.history.events import storable
from tuneyard.jobs.models import Answerer, Generation
from tuneyard.jobs.storage.stores import open_store
from tuneyard.jobs.validation_queue.claims import Claim, Progress
from tuneyard.spec.batch import BatchOutcome

Requests = Callable[[Generation, Path, Progress], Iterator[Request]]
"""Takes a folder for its own files."""


def from_input_file(work: Generation, folder: Path, progress: Progress) -> Iterator[Request]:
    assert work.dataset is not None, "A file is kept while a batch needs it"
    open_store(work.dataset.storage.bucket).get_file(work.dataset.key("original"), path := folder / "original")
    with path.open("rb") as file:
        for request in requests_in(file, work.batch.endpoint):
            progress(file.tell() / (work.dataset.size or 1))
            yield request


def prompt_format(answerer: Answerer) -> PromptFormat:
    return PromptFormat(inputs.renderer_of(answerer), answerer.template_options)


def validate(claim: Claim, work: Generation, requests: Requests) -> None:
    answerer = work.answerers.get()
    with readings.scratch_folder() as scratch:
        folder = Path(scratch)
        try:
            outcome = _render(answerer, requests(work, folder, claim.progress), folder)
        except BadFileError as error:
            claim.row.update(findings=storable(BatchOutcome(errors=error.errors).model_dump()))
            raise
        inputs.queue(claim, [answerer], [folder / inputs.PROMPTS], [folder / REQUESTS], findings=outcome.model_dump())


def _render(answerer: Answerer, requests: Iterator[Request], folder: Path) -> BatchOutcome:
    """Also sets the answerer's `max_tokens`."""
    outcome, form, route = BatchOutcome(), prompt_format(answerer), answerer.generation.batch.endpoint
    count, first_refusal = 0, ""
    with open_lines(folder / inputs.PROMPTS) as prompt_file, open_lines(folder / REQUESTS) as request_file:
        for request in requests:
            outcome.total += 1
            try:
                prompts = list(Completion(route, request.body, form).prompts())
            except UserError as error:
                outcome.failed += 1
                first_refusal = first_refusal or f"{request.custom_id[:100]}: {error.message}"
                write_lines(request_file, [request._replace(error=error_of(error))])
                continue
            write_lines(request_file, [request._replace(prompts=list(range(count, count := count + len(prompts))))])
            prompt_file.writelines(f"{prompt.model_dump_json(exclude_defaults=True)}\n" for prompt in prompts)
            limits = (prompt.sample.max_tokens or 0 for prompt in prompts if prompt.sample)
            answerer.max_tokens = max(answerer.max_tokens, *limits)
    if not count:
        raise UserError(f"No request can be answered. For example, {first_refusal}", code="invalid_request")
    return outcome
