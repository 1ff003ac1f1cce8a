"""A job as OpenAI writes it, whichever way it was submitted."""

import math
import time
from operator import attrgetter

from django.db.models import QuerySet

from tuneyard.api.openai import result_files
from tuneyard.api.openai.base import seconds
from tuneyard.api.openai.job_translation import METHODS, SETTINGS, usual_values
from tuneyard.common.schema import Json
from tuneyard.data.step_plan import StepPlan
from tuneyard.jobs.chat.names import tuned_name
from tuneyard.jobs.datasets.readings import find_reading, is_usable
from tuneyard.jobs.kinds.job import KIND as JOBS
from tuneyard.jobs.models import Job, JobInput
from tuneyard.jobs.submit.drafts import with_defaults
from tuneyard.platform.models import Team
from tuneyard.spec.job import JobSpec

_METHOD_NAMES = {method: name for name, method in METHODS.items()}
_COMMON = ("n_epochs", "batch_size", "learning_rate_multiplier")
_OWN = {"dpo": ("beta",), "grpo": ("compute_multiplier", "eval_interval")}


def fine_tuning_jobs(team: Team) -> QuerySet[Job]:
    """A run of the training API has no file and no hyperparameters, so it is not one."""
    return JOBS.rows().filter(Job.LISTED, team=team).select_related("model", "team").prefetch_related("metadata")


def job_object(job: Job) -> Json:
    spec, sent = job.spec, job.openai_request or {}
    hyperparameters = _hyperparameters(job, spec)
    has_succeeded, wandb = job.status == Job.Status.SUCCEEDED, spec.tracking.wandb
    return {
        "id": job.id,
        "object": "fine_tuning.job",
        "organization_id": job.team_id,
        "model": sent.get("model") or job.model.name,
        "status": "validating_files" if job.status == Job.Status.VALIDATING else job.status,
        "created_at": seconds(job.created_at),
        "finished_at": job.ended_at and seconds(job.ended_at),
        "estimated_finish": None if job.seconds_left is None else int(time.time() + job.seconds_left),
        "training_file": spec.datasets[0],
        "validation_file": spec.evaluation.dataset,
        "user_provided_suffix": sent.get("suffix"),
        "seed": spec.training.seed,
        "hyperparameters": {name: hyperparameters[name] for name in _COMMON},
        "method": _method(spec, hyperparameters, sent.get("grader")),
        "integrations": [{"type": "wandb", "wandb": wandb.model_dump()}] if wandb else [],
        "metadata": {pair.key: pair.value for pair in job.metadata.all()} or None,
        "fine_tuned_model": tuned_name(job) if has_succeeded else None,
        "trained_tokens": _trained_tokens(job) if has_succeeded else None,
        "result_files": [result_files.id_of(job)] if has_succeeded else [],
        "error": _error(job),
    }


def _method(spec: JobSpec, hyperparameters: Json, grader: Json | None) -> Json | None:
    # OpenAI lacks some of our methods.
    if (method := spec.method or spec.implied_method) not in _METHOD_NAMES:
        return None
    name = _METHOD_NAMES[method]
    if method != "grpo":
        return {"type": name, name: {"hyperparameters": hyperparameters}}
    section = {"hyperparameters": hyperparameters | {"eval_samples": 1, "reasoning_effort": "default"}}
    # OpenAI's section must have a grader, and our own rewards are none.
    return {"type": name, name: section | {"grader": grader} if grader else None}


def _hyperparameters(job: Job, given: JobSpec) -> Json:
    if (method := given.method or given.implied_method) is None:
        return dict.fromkeys(_COMMON, "auto")
    spec = given if job.method else with_defaults(job, method)
    usual = usual_values(spec.model, method, is_adapter=spec.tuning.is_adapter)
    values = {name: attrgetter(SETTINGS[name])(spec) for name in (*_COMMON, *_OWN.get(method, ()))}
    values |= {name: float(f"{values[name] / value:.6g}") for name, value in usual.items()}
    values["n_epochs"] = _epochs(job, spec)
    return {name: "auto" if SETTINGS[name] in job.auto_settings else value for name, value in values.items()}


def _epochs(job: Job, spec: JobSpec) -> int | str:
    """OpenAI has only whole ones, so one that is begun counts."""
    if not spec.training.max_steps:
        return math.ceil(spec.training.epochs)
    rows = (job.preflight or {}).get("train_rows")
    return math.ceil(StepPlan(rows, spec).epoch(spec.training.max_steps)) if rows else "auto"


def _trained_tokens(job: Job) -> int:
    return round((job.preflight or {}).get("tokens", 0) * job.latest_metrics.get("epoch", 0))


def _error(job: Job) -> Json | None:
    if job.status != Job.Status.FAILED or not job.error:
        return None
    code, param = job.error["code"], None
    if code == "invalid_dataset" and (faulty := next(filter(_is_faulty, job.inputs.all()), None)):
        param = "validation_file" if faulty.for_evaluation else "training_file"
    return {"code": f"invalid_{param}" if param else code, "message": job.error["message"], "param": param}


def _is_faulty(item: JobInput) -> bool:
    reading = item.reading or find_reading(item.dataset, item.options) or item.dataset.reading
    return reading is None or not is_usable(reading.report, item.skip_bad_rows)
