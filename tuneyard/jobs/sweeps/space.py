"""The search space: which settings may be searched, the default, and a job's spec with a trial's values in it."""

from collections.abc import Iterator
from functools import reduce
from typing import Any, get_args

from pydantic import TypeAdapter

from tuneyard.common.errors import FieldError, UserError
from tuneyard.common.schema import Settings, parse, suggest
from tuneyard.jobs.models import Job
from tuneyard.spec.combinations import require_supported
from tuneyard.spec.job import JobSpec, Training, Tuning
from tuneyard.spec.methods import METHOD_SECTIONS, Dpo, Grpo, Kto
from tuneyard.spec.sweep import Range, Values

Search = dict[str, Values]
SEARCH: TypeAdapter[Search] = TypeAdapter(Search)

_SECTIONS: dict[str, tuple[type[Settings], str]] = {
    "training": (
        Training,
        "learning_rate batch_size epochs max_steps scheduler warmup_steps weight_decay max_grad_norm optimizer shuffle",
    ),
    "tuning": (Tuning, "rank alpha dropout target_modules"),
    "grpo": (Grpo, "group_size temperature kl_weight loss redraws"),
    "dpo": (Dpo, "beta"),
    "kto": (Kto, "beta desirable_weight undesirable_weight"),
}
SEARCHABLE = {
    f"{section}.{name}": settings.model_fields[name]
    for section, (settings, names) in _SECTIONS.items()
    for name in names.split()
}
_INCOMPARABLE = "so the trials' scores could not be compared. Start a sweep for each value."
_OTHER_ROWS, _OTHER_SCORING = f"changes the held-out rows, {_INCOMPARABLE}", f"changes the scoring, {_INCOMPARABLE}"
# By a setting's path, or its section's.
_REFUSED = {
    **dict.fromkeys(["model", "method", "start_from", "datasets"], _OTHER_ROWS),
    **dict.fromkeys([f"training.{name}" for name in ("seed", "max_tokens", "pad_tokens", "image_size")], _OTHER_ROWS),
    "training.template_options": _OTHER_ROWS,
    **dict.fromkeys(["evaluation", "grpo.rewards", "grpo.environment", "grpo.max_completion_tokens"], _OTHER_SCORING),
    "tuning.type": "needs a learning rate and an amount of memory of its own. Start a sweep for each value.",
}
_ADAPTER_SHAPE = ("tuning.rank", "tuning.alpha", "tuning.target_modules")
_RATE_FACTOR = 4


def number_type(path: str) -> type | None:
    annotation = SEARCHABLE[path].annotation
    return next((kind for kind in (int, float) if kind in (annotation, *get_args(annotation))), None)


def values_in(spec: JobSpec, paths: Search | dict[str, Any]) -> dict[str, Any]:
    return {path: reduce(getattr, path.split("."), spec) for path in paths}


def applied(spec: JobSpec, settings: dict[str, Any]) -> JobSpec:
    given = spec.model_dump(mode="json")
    for path, value in settings.items():
        section, name = path.split(".")
        given[section] = (given[section] or {}) | {name: value}
    if spec.tuning.alpha and "tuning.rank" in settings and "tuning.alpha" not in settings:
        # Or another rank would also scale the adapter's output.
        given["tuning"]["alpha"] = spec.tuning.alpha * parse(JobSpec, given).tuning.rank / spec.tuning.rank
    return parse(JobSpec, given)


def require_searchable(search: Search, spec: JobSpec, job: Job) -> None:
    """`spec` is the job's. Where it has no method yet, the rest is checked once its data has been read."""
    if problems := {f"search.{path}": text for path in search for text in _objections(path, search, spec, job)}:
        raise UserError(" ".join(f"{path}: {text}" for path, text in problems.items()), fields=problems)


def _objections(path: str, search: Search, spec: JobSpec, job: Job) -> Iterator[str]:
    """One at most."""
    section, values = path.partition(".")[0], search[path]
    if path not in SEARCHABLE:
        yield _why_not_searchable(path)
    elif section in METHOD_SECTIONS and (method := spec.method or spec.implied_method) not in (None, section):
        yield f"This has no effect on {str(method).upper()}. Remove it."
    elif path == "training.epochs" and (spec.training.max_steps or "training.max_steps" in search):
        yield "This has no effect beside training.max_steps. Search that in its place, or leave it out of the job."
    elif path in _ADAPTER_SHAPE and job.start_adapter and spec.tuning.is_adapter:
        yield "The job goes on training an adapter, whose shape is fixed. Remove this."
    elif isinstance(values, Range) and not number_type(path):
        yield "This setting is not a number, so it has no range. Give a list of values."
    else:
        tried = [values.min, values.max] if isinstance(values, Range) else values
        if objection := next(filter(None, (_to_value(path, value, spec, job) for value in tried)), None):
            yield objection


def _why_not_searchable(path: str) -> str:
    if why := next((why for known, why in _REFUSED.items() if f"{path}.".startswith(f"{known}.")), None):
        return f"This setting {why}"
    section, _, name = path.partition(".")
    if section in ("name", "resources", "tracking") or (
        section in _SECTIONS and name in _SECTIONS[section][0].model_fields
    ):
        return f"This is not a setting that a sweep can choose. Choose from: {', '.join(SEARCHABLE)}."
    return f"Unknown setting. {suggest(path, SEARCHABLE)}"


def _to_value(path: str, value: Any, spec: JobSpec, job: Job) -> str | None:
    if value is None:
        return "null is not a value to try. The job's own value is always among the trials, so remove it."
    try:
        changed = applied(spec, {path: value})
        if changed.method:
            require_supported(changed, job.all_gpus, job.gpu_type.is_cpu)
    except UserError as error:
        return f"{repr(value)[:50]} cannot be tried. {' '.join(error.fields.values()) or error.message}"
    return None


def default_search(job: Job) -> Search:
    """Around what a validated job runs with. Each trial takes the job's steps, so that their rounds are alike."""
    spec, training = job.spec, job.spec.training
    assert training.learning_rate is not None
    search: Search = {"training.learning_rate": _around(training.learning_rate, _RATE_FACTOR, 1)}
    if spec.grpo:
        search["grpo.temperature"] = _around(spec.grpo.temperature, 1.4, 10)
    if preference := spec.dpo or spec.kto:
        search[f"{spec.method}.beta"] = _around(preference.beta, 3, 1000)
    if spec.tuning.is_adapter and not job.start_adapter_id:
        rank = spec.tuning.rank
        search["tuning.rank"] = [choice for choice in (rank // 2, rank, rank * 2) if 1 <= choice <= 1024]
    return search


def _around(value: float, factor: float, most: float) -> Range:
    return Range(min=rounded(value / factor), max=min(most, rounded(value * factor)), log=True)


def rounded(value: float) -> float:
    """To a number that a person might have chosen."""
    return float(f"{value:.2g}")


def require_rows_to_choose_on(spec: JobSpec) -> None:
    if spec.evaluation.fraction == 0:
        fix = "Raise evaluation.fraction or leave it out, or name an evaluation dataset."
        raise FieldError("job.evaluation.fraction", f"A sweep chooses on held-out rows, and this job has none. {fix}")
