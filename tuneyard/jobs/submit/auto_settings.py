"""Settings that follow from a job's data, which is known only once that has been tokenised."""

import math
from pathlib import Path

import numpy as np

from tuneyard.data.evaluation.references import last_exchange, telling_reply
from tuneyard.data.evaluation.tasks import INSPECTED_ROWS, task_of
from tuneyard.data.rendering.render import Renderer
from tuneyard.data.step_plan import Rows, Split, StepPlan, sample_scale
from tuneyard.data.tokens import TokenFile
from tuneyard.jobs.models import Job, JobInput
from tuneyard.jobs.submit.start_from import seen_prompts
from tuneyard.spec.job import JobSpec

EPOCHS, BATCH_SIZE, EVALUATION_STEPS = "training.epochs", "training.batch_size", "evaluation.steps"

# The epochs fall from these at 100 rows to one at 30,000, evenly on a log scale.
_FEW_ROWS, _MANY_ROWS = 100, 30_000
_EPOCHS_FOR_A_TASK = 16
_EPOCHS_FOR_GRPO = 4
# With more, a model learns free text by heart, and its loss on other rows rises.
_EPOCHS_FOR_FREE_TEXT = 2
_MOST_EPOCHS = 20
_FEWEST_STEPS = 200
_SMALLEST_BATCH = 4
_EVALUATIONS = 10


def left_out(given: JobSpec) -> list[str]:
    """Of a spec as its user wrote it. A job of so many steps costs what its batch does, so that is not changed."""
    written = given.training.model_dump(exclude_unset=True, exclude_none=True)
    if "max_steps" in written:
        return []
    return [path for path in (EPOCHS, BATCH_SIZE) if path.partition(".")[2] not in written]


def choose(
    job: Job, inputs: list[JobInput], files: list[TokenFile], model_folder: Path, total_rows: int | None = None
) -> dict[str, float]:
    """Puts the job's `auto_settings` into its spec, unsaved, and returns them. `files` has one for each input.

    With `total_rows`, the training files are a sample of that many rows.
    """
    spec = job.spec
    train = [file for item, file in zip(inputs, files, strict=True) if not item.for_evaluation]
    evaluation = next((file for item, file in zip(inputs, files, strict=True) if item.for_evaluation), None)
    if not job.auto_settings or not (sample := Rows(train)):
        return {}
    rows = round(len(sample) * sample_scale(train, total_rows))
    chosen: dict[str, float] = {}
    if EPOCHS in job.auto_settings:
        # Reading the replies takes a while, and on much data the epochs are the same either way.
        matters = epochs_for(rows, spec, is_a_task=True) != epochs_for(rows, spec, is_a_task=False)
        is_a_task = matters and spec.method == "sft" and has_a_task(sample, Renderer.load(model_folder))
        spec.training.epochs = chosen[EPOCHS] = epochs_for(rows, spec, is_a_task=is_a_task)
    if BATCH_SIZE in job.auto_settings:
        spec.training.batch_size = chosen[BATCH_SIZE] = batch_size_for(rows, spec, job.all_gpus)
    if EVALUATION_STEPS in job.auto_settings:
        split = Split.of(train, evaluation, spec, seen_prompts(job))
        steps = StepPlan(len(split.train), spec).total_steps
        # One prompt to watch, and one for the verdict.
        if steps > 1 and len(np.unique(split.evaluation.column("prompt_hash"))) > 1:
            spec.evaluation.steps = chosen[EVALUATION_STEPS] = math.ceil(steps / _EVALUATIONS)
    job.stored_spec = spec.model_dump(mode="json")
    return chosen


def has_a_task(rows: Rows, renderer: Renderer) -> bool:
    """Whether a reply is right or wrong, as the verdict will find: a label, JSON, a tool call or a result."""
    replies = []
    for row in map(rows.__getitem__, rows.some(INSPECTED_ROWS)):
        exchange = last_exchange(row.sequences, renderer, prefer_calls=True)
        replies.append(telling_reply(exchange[1] if exchange else None, row))
    return task_of(replies) is not None


def epochs_for(rows: int, spec: JobSpec, *, is_a_task: bool) -> int:
    for_few = _EPOCHS_FOR_A_TASK if is_a_task else _EPOCHS_FOR_GRPO if spec.grpo else _EPOCHS_FOR_FREE_TEXT
    return max(1, min(round(for_few ** math.log(_MANY_ROWS / rows, _MANY_ROWS / _FEW_ROWS)), _MOST_EPOCHS))


def batch_size_for(rows: int, spec: JobSpec, gpus: int) -> int:
    """`spec` has the model's usual batch, which would leave a small dataset too few steps to learn in."""
    usual = spec.training.batch_size
    # GRPO's time goes into sampling, which takes about as long for a small batch as for the usual one.
    if spec.grpo:
        return usual
    smaller = max(_SMALLEST_BATCH, int(rows * spec.training.epochs / _FEWEST_STEPS))
    return min(usual, -(-smaller // gpus) * gpus)
