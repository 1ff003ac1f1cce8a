"""What an evaluation has found: its figures, and its rows with each model's reply."""

from collections.abc import Iterator
from typing import Any

from django.db.models import Q, QuerySet

from tuneyard.common.errors import FieldError
from tuneyard.jobs.history import events
from tuneyard.jobs.models import Generation, Prediction
from tuneyard.spec import api, evaluation_text
from tuneyard.spec.evaluation import EvaluatedRow, Findings, ShownRows
from tuneyard.spec.methods import METHODS

# Two models that are the same still differ by rounding.
_ROUNDING = 1e-4


def store_rows(work: Generation, rows: list[EvaluatedRow]) -> None:
    """A row that an earlier attempt scored is replaced, since a user's metric may score it otherwise."""
    made = []
    for row in rows:
        scores = [reply.score for reply in row.replies if reply.score is not None]
        if len(scores) < len(row.replies):
            scores = []
        change = "different" if scores and max(scores) - min(scores) >= _ROUNDING else "same"
        stored = Prediction(generation=work, number=row.number, data=events.storable(row.model_dump()))
        stored.change, stored.score = change, min(scores, default=None)
        made.append(stored)
    work.predictions.filter(number__in=[row.number for row in rows]).delete()
    Prediction.objects.bulk_create(made)


def as_stored(work: Generation, found: Findings) -> dict[str, Any]:
    """Whether the loss ranks the models is settled now, since their jobs may be deleted later."""
    preference_methods = [name for name, method in METHODS.items() if method.replies]
    if found.kind is None and work.answerers.filter(job__method__in=preference_methods).exists():
        found = found.model_copy(update={"is_ranked": False, "differences": []})
    return events.storable(found.model_dump())


def findings_of(work: Generation) -> Findings | None:
    return Findings.model_validate(work.findings) if work.status == Generation.Status.SUCCEEDED else None


def describe(work: Generation) -> api.Evaluation:
    found, answerers = findings_of(work), list(work.answerers.all())
    models = [api.EvaluatedModel(model=item.given, name=item.name, job=item.job_id) for item in answerers]
    results = [
        api.ModelResult(**dict(model), **dict(scores))
        for model, scores in zip(models, found.models if found else [], strict=False)
    ]
    limits = [item.max_tokens for item in answerers]
    own = {name: getattr(work, name) for name in ("id", "name", "status", "error", "dataset_name")}
    return api.Evaluation(
        **own,
        waiting_reason=work.waiting_reason or None,
        progress=work.validation_progress if work.status == Generation.Status.VALIDATING else work.progress,
        doing=work.doing or None,
        models=models,
        summary=evaluation_text.summary(found, results) if found else None,
        certainty=evaluation_text.certainty(found, results) if found else None,
        notes=work.notes + (list(evaluation_text.notes(found, results, limits)) if found else []),
        metric=found.metric if found else None,
        rows=found.rows if found else None,
        results=results,
        differences=found.differences if found else [],
        spec=work.stored_spec,
        created_at=work.created_at,
        started_at=work.started_at,
        ended_at=work.ended_at,
    )


def matching(work: Generation, show: ShownRows, model: int | None = None) -> QuerySet[Prediction]:
    """None until it has succeeded. With `model`, `wrong` is that one's alone."""
    if (found := findings_of(work)) is None:
        return work.predictions.none()
    if model is not None and model >= len(found.models):
        raise FieldError("model", f"Give a place in the evaluation's models, from 0 to {len(found.models) - 1}.")
    if show == "wrong" and found.kind is None:
        raise FieldError("show", "Free text has a loss, and no reply to it is right or wrong. Show all rows.")
    return work.predictions.filter(condition(show, model))


def condition(show: ShownRows, model: int | None = None) -> Q:
    wrong = Q(score__lt=1) & (Q() if model is None else Q(**{f"data__replies__{model}__score__lt": 1}))
    return {"all": Q(), "different": Q(change="different"), "wrong": wrong}[show]


def as_table(work: Generation, rows: QuerySet[Prediction]) -> Iterator[list[Any]]:
    names = work.answerers.values_list("name", flat=True)
    yield ["line", "prompt", "reference", *(f"{name}: {part}" for name in names for part in ("reply", "score"))]
    for data in rows.values_list("data", flat=True).iterator(100):
        replies = (reply[key] for reply in data["replies"] for key in ("text", "score"))
        yield [data["line"], data["prompt"], data["reference"], *replies]
