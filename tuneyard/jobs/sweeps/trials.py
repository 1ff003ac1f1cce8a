"""What is different about a job that is a trial. Shared code calls these for any job."""

import math
from itertools import count

from django.db.models import Q

from tuneyard.common.errors import ConflictError, UserError
from tuneyard.data.step_plan import Rows, held_out_rows
from tuneyard.data.tokens import TokenFile
from tuneyard.jobs.lifecycle import states
from tuneyard.jobs.lifecycle.end_reasons import EndReason
from tuneyard.jobs.models import Attempt, Job, JobInput, Trial
from tuneyard.jobs.storage import checkpoints
from tuneyard.spec.job import JobSpec

# Each trial answers these rows after each of its rounds: about twelve times in a sweep of eight.
_USUAL_VALIDATION_ROWS, _MOST_VALIDATION_ROWS = 50, 500
_VALIDATION_SHARE_OF_TRAINING = 0.04
TOO_FEW_ROWS = (
    "A sweep chooses on held-out rows, and this data is too small to spare any. "
    "Add rows, set evaluation.fraction, or name an evaluation dataset."
)


def settle_rows(job: Job, inputs: list[JobInput], files: list[TokenFile]) -> None:
    """While a job is validated. The first trial's spec gets, unsaved, the held-out rows that the others copy."""
    if (trial := job.as_trial) is None:
        return
    if trial.number == 1:
        train = Rows([file for item, file in zip(inputs, files, strict=True) if not item.for_evaluation])
        job.stored_spec["evaluation"] |= _held_out(job.spec, train)
        return
    first = JobInput.objects.filter(job__trial__sweep=trial.sweep_id, job__trial__number=1)
    if list(first.values_list("tokenization__cache_key", flat=True)) != [
        item.tokenization and item.tokenization.cache_key for item in inputs
    ]:
        cause = "These settings leave room in memory for other rows than the first trial's, so the scores would differ."
        raise UserError(f"{cause} Set training.max_tokens to a length that fits them all.", code="other_rows")


def _held_out(spec: JobSpec, train: Rows) -> dict[str, float]:
    """As numbers, since the default follows settings that may be searched. The verdict keeps the job's own rows."""
    evaluation, training, settings = spec.evaluation, spec.training, dict[str, float]()
    trained = training.max_steps * training.batch_size if training.max_steps else training.epochs * len(train)
    wanted = min(max(_USUAL_VALIDATION_ROWS, int(_VALIDATION_SHARE_OF_TRAINING * trained)), _MOST_VALIDATION_ROWS)
    if not evaluation.dataset and train:
        if not (judged := held_out_rows(len(train), spec, train)):
            raise UserError(TOO_FEW_ROWS, code="too_few_rows")
        settings["fraction"] = evaluation.fraction or _as_share(judged, len(train))
        # The verdict's number allows for a rare label.
        wanted = min(judged if spec.method_info.has_labels else min(judged, wanted), max(1, len(train) // 5))
    if not (evaluation.steps or evaluation.validation_rows):
        settings["validation_rows"] = wanted
    return settings


def _as_share(rows: int, total: int) -> float:
    """The shortest decimal that holds out exactly these rows."""
    scales = (10**digits for digits in count(1))
    return next(up / scale for scale in scales if (up := math.ceil(rows * scale / total)) * total // scale == rows)


def pause_if_scored(job: Job, attempt: Attempt) -> None:
    """Under the job's lock, when an attempt has ended. A trainer that stops has stored its last checkpoint."""
    trial = job.as_trial
    if trial is None or attempt.outcome != Attempt.Outcome.STOPPED or job.has_ended:
        return
    if trial.score_in(trial.round) and not trial.current_round.is_last:
        attempt.end_reason = EndReason.ROUND_ENDED
        attempt.save(update_fields=["end_reason"])
        states.move(job.id, Job.Status.PAUSED)
        job.row.update(waiting_reason="It goes on from here if it is among the best of its sweep's round.")


def refuse_resuming(job: Job) -> None:
    if (trial := job.as_trial) and trial.is_waiting:
        raise ConflictError(
            f"This trial goes on only if it is among the best of {trial.sweep_id}. To train it in full, clone it."
        )


def refuse_deleting(job: Job) -> None:
    if (trial := job.as_trial) and not trial.sweep.has_ended:
        raise ConflictError(f"The job is a trial of {trial.sweep_id}, which has not ended. Cancel that sweep first.")


def forget_checkpoints_if_out(job: Job) -> None:
    if job.status in (Job.Status.FAILED, Job.Status.CANCELLED) and job.as_trial:
        in_use = job.checkpoints.filter(checkpoints.IN_USE | Q(kind="result")).values("pk")
        job.checkpoints.exclude(pk__in=in_use).delete()


def status_of(trial: Trial) -> str:
    """A `spec.sweep.SweepTrial.status`, but one that others have passed is `waiting` until its sweep ends."""
    if trial.final_status or trial.job is None:
        return trial.final_status
    if trial.is_waiting:
        return "waiting"
    return "queued" if trial.job.status == Job.Status.VALIDATING else trial.job.status
