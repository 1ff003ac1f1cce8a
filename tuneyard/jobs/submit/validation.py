"""A job's `validating` state: read its data for its method, tokenise it, and run the preflight."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from django.db import transaction
from django.template.defaultfilters import pluralize

from tuneyard.common.model_files import read_described_shapes
from tuneyard.data.preflight.memory_fit import Hardware
from tuneyard.data.preflight.report import memory_limit, preflight
from tuneyard.data.rendering.render import Renderer
from tuneyard.data.tokens import TokenFile, token_file_key, write_token_file
from tuneyard.jobs.cleanup import trash
from tuneyard.jobs.datasets import readings, rows
from tuneyard.jobs.datasets.create import lock_datasets
from tuneyard.jobs.fleet import registry
from tuneyard.jobs.history import events
from tuneyard.jobs.lifecycle import states
from tuneyard.jobs.models import Dataset, Job, JobInput, Reading, Tokenization
from tuneyard.jobs.storage.stores import open_store
from tuneyard.jobs.submit import auto_settings, environments, image_size, judges
from tuneyard.jobs.submit.base_models import description_folder
from tuneyard.jobs.submit.drafts import Draft, freeze, require_usable
from tuneyard.jobs.submit.estimates import estimate_seconds
from tuneyard.jobs.submit.start_from import check_held_out, seen_prompts
from tuneyard.jobs.sweeps import trials
from tuneyard.jobs.validation_queue.claims import Claim, Progress, run_claimed, within
from tuneyard.jobs.validation_queue.fair_share import validating
from tuneyard.spec.dataset import by_level
from tuneyard.spec.events import Failure
from tuneyard.spec.manifest import file_sha256
from tuneyard.spec.preflight import Preflight, PreflightProblem
from tuneyard.spec.worker import CPU

# The preflight lists duplicates and equal replies itself.
_SAID_BY_THE_PREFLIGHT = re.compile(r"^(The row is a|\d+ rows are) duplicate|^(The|\d+ rows have equal) chosen and rej")


def validate_job(job_id: str) -> None:
    # Checked before claiming: a dataset sends this message again when it is done, and must not find the job held.
    unread = JobInput.objects.filter(job_id=job_id, reading=None, dataset__status=Dataset.Status.VALIDATING)
    if item := unread.select_related("dataset").first():
        unclaimed = validating(Job).filter(pk=job_id, claim="")
        unclaimed.update(waiting_reason=f"Waiting for {item.dataset.name} to be read.", in_line_since=None)
    else:
        run_claimed(Job, job_id, _validate, fail_validation)


@transaction.atomic
def fail_validation(claim: Claim, code: str, message: str) -> None:
    if work := claim.row.select_for_update().first():
        states.fail(work.id, Failure(code=code, message=message))


def _validate(claim: Claim) -> None:
    if (job := claim.row.first()) is None:
        return
    draft = Draft(job, list(job.inputs.all()), list(job.judges.all()))
    if not job.method:
        freeze(draft)
        with transaction.atomic():
            claim.row.update(method=job.method, stored_spec=job.stored_spec)
            JobInput.objects.bulk_update(draft.inputs, ["options", "reading"])

    model_folder = description_folder(job.model, job.created_by)
    unread, count = [item for item in draft.inputs if item.reading is None], len(draft.inputs)
    for index, item in enumerate(unread):
        progress = within(claim.progress, 0.2 * index / len(unread), 0.2 * (index + 1) / len(unread))
        known = readings.find_reading(item.dataset, item.options)
        item.reading = known or readings.read(item.dataset, item.options, progress)
    with readings.scratch_folder() as scratch:

        def sample_with_images(item: JobInput) -> Path | None:
            read = item.reading
            return rows.download(read, rows.SAMPLE_ROWS, Path(scratch)) if read and read.report.images else None

        def tokenize(index: int, max_tokens: int | None) -> TokenFile:
            progress = within(within(claim.progress, 0.2 * bool(unread), 1), index / count, (index + 1) / count)
            return _prepare(job, draft.inputs[index], model_folder, Path(scratch), max_tokens, progress)

        chosen = image_size.settle(draft, sample_with_images)
        files = token_files(draft, model_folder, tokenize)
        chosen |= auto_settings.choose(job, draft.inputs, files, model_folder)
        trials.settle_rows(job, draft.inputs, files)
        report = check(draft, files, model_folder)

    with transaction.atomic():
        if claim.row.select_for_update().first() is None:
            return
        report.chosen = chosen
        stored = events.storable(report.model_dump())
        _log_warnings(job, report)
        if report.errors:
            message = " ".join(problem.message for problem in report.errors[:3])
            states.fail(job.id, Failure(code="preflight_failed", message=message), preflight=stored)
        else:
            if report.strategy:
                job.stored_spec["resources"]["strategy"] = report.strategy
            if report.optimizer == "adamw_8bit":
                job.stored_spec["training"]["optimizer"] = report.optimizer
            job.stored_spec["training"]["template_options"] = report.template_options
            if chosen:
                listed = ", ".join(f"{path} {value:g}" for path, value in chosen.items())
                events.log(job.id, f"Chosen for this data: {listed}.")
            claim.row.update(stored_spec=job.stored_spec, auto_settings=[])
            states.move(job.id, Job.Status.QUEUED, preflight=stored, total_steps=report.steps)


def _log_warnings(job: Job, report: Preflight) -> None:
    """Whoever follows the job's events may never see its preflight."""
    for problem in report.problems:
        if problem.level == "warning":
            place = ", ".join(filter(None, [problem.dataset, f"line {problem.line}" if problem.line else None]))
            events.log(job.id, f"{place}: {problem.message}" if place else problem.message, "warning")


def token_files(draft: Draft, model_folder: Path, tokenize: Callable[[int, int | None], TokenFile]) -> list[TokenFile]:
    """One for each input. `tokenize` takes an input's index and a length limit."""
    spec, inputs = draft.job.spec, draft.inputs
    files = [tokenize(index, spec.training.own_max_tokens) for index in range(len(inputs))]
    train = [file for item, file in zip(inputs, files, strict=True) if not item.for_evaluation]
    # The memory's limit is not applied from the start, or no two jobs would share their token files.
    if limit := memory_limit(spec, model_folder, train, files[len(train) :], hardware_of(draft, model_folder)):
        return [tokenize(index, limit) for index in range(len(inputs))]
    return files


def _prepare(
    job: Job, item: JobInput, model_folder: Path, scratch: Path, max_tokens: int | None, progress: Progress
) -> TokenFile:
    assert item.reading is not None
    require_usable(item, item.reading.report)
    target = scratch / f"{item.pk}-{max_tokens}.arrow"
    item.tokenization = _tokenize(job, item.reading, model_folder, target, max_tokens, progress)
    with transaction.atomic():
        lock_datasets([item.dataset], "datasets")
        item.save()
    return TokenFile(target)


def _tokenize(
    job: Job, reading: Reading, model_folder: Path, target: Path, max_tokens: int | None, progress: Progress
) -> Tokenization:
    """Leaves the token file at `target`, whether it was made now or by an earlier job."""
    spec, store = job.spec, open_store(reading.dataset.storage.bucket)
    assert spec.method is not None
    options, rewards = spec.training.template_options, spec.grpo.rewards if spec.grpo else None
    tools, size = environments.tools_of(spec.environment), spec.training.image_size
    cache_key = token_file_key(reading.sha256, model_folder, spec.method, max_tokens, rewards, options, tools, size)
    if cached := reading.tokenizations.filter(cache_key=cache_key).order_by("created_at").last():
        if store.size(cached.key) == cached.size:
            store.get_file(cached.key, target)
        if target.exists() and file_sha256(target) == cached.sha256:
            return cached
    row_file, line_file = (rows.download(reading, name, target.parent) for name in (rows.ROWS, rows.LINES))
    rows.verify(reading, row_file)
    write_token_file(
        row_file, line_file, target, model_folder, spec.method, max_tokens, progress, rewards, options, tools, size
    )
    row_file.unlink()
    made = Tokenization(reading=reading, cache_key=cache_key, size=target.stat().st_size, sha256=file_sha256(target))
    with trash.deleted_unless_kept(reading.dataset.storage, made.prefix) as keep:
        store.put_file(made.key, target)
        with transaction.atomic():
            lock_datasets([reading.dataset], "datasets")
            made.save()
            keep()
    return made


def check(draft: Draft, files: list[TokenFile], model_folder: Path, total_rows: int | None = None) -> Preflight:
    """`files` has one token file for each of the draft's inputs."""
    job = draft.job
    named = [(item, (item.dataset.name, file)) for item, file in zip(draft.inputs, files, strict=True)]
    train = [pair for item, pair in named if not item.for_evaluation]
    evaluation = next((pair for item, pair in named if item.for_evaluation), None)
    report = preflight(
        job.spec,
        model_folder,
        train,
        evaluation,
        hardware_of(draft, model_folder),
        total_rows=total_rows,
        seen=seen_prompts(job),
    )
    for item in {item.dataset.id: item for item in draft.inputs}.values():
        report.problems += _from_reading(item)
    if (environment := job.spec.environment) and (first := next((pair for pair in train if len(pair[1])), None)):
        row = first[1][0]
        if why := environments.why_unplayable(environment, row.row or {}, Renderer.load(model_folder)):
            report.problems.append(PreflightProblem(level="error", dataset=first[0], line=row.line, message=why))
    report.problems = sorted([*check_held_out(job, draft.inputs, report), *report.problems], key=by_level)
    report.seconds = estimate_seconds(job, report)
    return report


def _from_reading(item: JobInput) -> Iterator[PreflightProblem]:
    name, read = item.dataset.name, (item.reading or item.dataset).report
    for problem in read.problems:
        if problem.level == "warning" and not _SAID_BY_THE_PREFLIGHT.search(problem.message):
            yield PreflightProblem(dataset=name, **problem.model_dump())
    if item.reading and (skipped := read.rows - read.valid):
        message = f"{skipped:,} bad row{pluralize(skipped, ' is,s are')} skipped. See the dataset's page."
        yield PreflightProblem(level="warning", dataset=name, message=message)


def hardware_of(draft: Draft, model_folder: Path) -> Hardware:
    job = draft.job
    offers = {offer.gpu_type: offer for offer in registry.availability(job.region_id)}
    chosen = offers.pop(job.gpu_type_id)
    workers = registry.known_workers().filter(region=job.region_id)
    machines = [worker for worker in workers if job.gpu_type_id in registry.by_type(worker.devices)]
    return Hardware(
        shapes=read_described_shapes(model_folder),
        gpu_type=job.gpu_type_id,
        memory_gib=chosen.memory_gib,
        cpu=job.gpu_type.is_cpu,
        gpus=job.gpus,
        most_machines=chosen.most_machines,
        starts_from_adapter=job.start_adapter is not None,
        most_gpus=chosen.largest_machine,
        ram_gib=max((machine.ram_gib for machine in machines), default=0),
        other_types={name: offer.memory_gib for name, offer in offers.items() if name != CPU},
        judges_gib=judges.gib_on_a_device(draft.judges, cpu=job.gpu_type.is_cpu),
    )
