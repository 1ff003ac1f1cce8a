"""Trying the job form's rewards and its environment on a row of its data, with a typed reply or typed calls."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from django.http import HttpRequest, HttpResponse, QueryDict
from django.views.decorators.http import require_POST

from tuneyard.common.errors import FieldError, TuneyardError, UserError
from tuneyard.common.schema import parse
from tuneyard.data.images.store import images_of
from tuneyard.data.reading.validate import preview
from tuneyard.frontend.job_settings import scoring_from
from tuneyard.frontend.views.base import member_page, show
from tuneyard.jobs.datasets import rows
from tuneyard.jobs.datasets.create import find_dataset
from tuneyard.jobs.datasets.readings import find_reading
from tuneyard.jobs.models import Dataset
from tuneyard.jobs.submit.environments import MOST_CALLS, Call, EpisodeTrial, try_episode
from tuneyard.jobs.submit.reward_trials import Trial, try_reward
from tuneyard.platform.models import Membership
from tuneyard.rewards.python.arguments import text_in
from tuneyard.rewards.scorer import needs_original
from tuneyard.spec.dataset import ORIGINAL, ReadOptions
from tuneyard.spec.job import JobSpec
from tuneyard.spec.methods import Grpo
from tuneyard.spec.rewards import reward_names

_ROWS_FROM_FILE_START = 200


def _row(actor: Membership, posted: QueryDict, *, with_original: bool = False) -> dict[str, Any]:
    if not (ids := posted.getlist("datasets")):
        raise UserError("Add data above, and its rows appear here.")
    dataset = find_dataset(actor.team, ids[0], "datasets")
    options = dataset.options | {"method": "grpo"}
    for_graders = {"answers": "optional"} | options | {"keep_original": True}
    reading = find_reading(dataset, for_graders) or (None if with_original else find_reading(dataset, options))
    try:
        number = int(posted.get("trial_row") or 1)
    except ValueError:
        raise FieldError("trial_row", "Give the row's number, such as 1.") from None
    return rows.row_at(reading, number=number).row if reading else _from_file_start(dataset, for_graders, number)


def _from_file_start(dataset: Dataset, options: dict[str, Any], number: int) -> dict[str, Any]:
    """Rows that were read for another method have lost the columns that rewards look at."""
    with TemporaryDirectory() as scratch:
        file = rows.download(rows.current_reading(dataset), rows.FILE_START, Path(scratch))
        start = preview(file, ReadOptions.model_validate(options), _ROWS_FROM_FILE_START)
    if not start.rows:
        errors = (problem.message for problem in start.report.problems if problem.level == "error")
        raise UserError(next(errors, f"{dataset.name} has no rows that suit GRPO."))
    if not 1 <= number <= len(start.rows):
        raise UserError(f"There is no row {number} to try. Choose one of the first {len(start.rows)}.")
    return start.rows[number - 1]


@require_POST
@member_page
def row(request: HttpRequest, actor: Membership) -> HttpResponse:
    try:
        found = _row(actor, request.POST)
    except TuneyardError as error:
        return show(request, actor, "job_form/trial_row.html", error=error)
    owner = f"datasets/{find_dataset(actor.team, request.POST.getlist('datasets')[0], 'datasets').id}"
    columns = [(name, _readable(name, value)) for name, value in found.items() if name != ORIGINAL]
    return show(request, actor, "job_form/trial_row.html", columns=columns, images=images_of(found), owner=owner)


def _readable(column: str, value: Any) -> str:
    if column == "prompt" and isinstance(value, list):
        return "\n".join(f"{message['role']}: {text_in(message.get('content') or '')}" for message in value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@require_POST
@member_page
def scores(request: HttpRequest, actor: Membership) -> HttpResponse:
    try:
        results = _try_each(actor, request.POST)
    except TuneyardError as error:
        return show(request, actor, "parts/errors.html", error=error)
    return show(request, actor, "job_form/trial_scores.html", results=results)


@require_POST
@member_page
def episode(request: HttpRequest, actor: Membership) -> HttpResponse:
    posted = request.POST
    try:
        if (environment := _scoring(posted).environment) is None:
            raise FieldError("grpo.environment.source", "Paste a class here, or give a server's address.")
        row = _row(actor, posted, with_original=True)
        trial = EpisodeTrial(environment=environment, row=row, calls=_calls(posted.get("trial_calls", "")))
        result = try_episode(trial, "grpo.environment")
    except TuneyardError as error:
        return show(request, actor, "parts/errors.html", error=error)
    names = [tool["function"]["name"] for tool in result.tools]
    return show(
        request,
        actor,
        "job_form/trial_episode.html",
        result=result,
        tools=names,
        prompt=_readable("prompt", row["prompt"]),
    )


def _calls(text: str) -> list[Call]:
    """One on each line: a tool's name, and then its arguments as JSON."""
    lines = [line.strip().partition(" ") for line in text.splitlines() if line.strip()]
    if len(lines) > MOST_CALLS:
        raise FieldError("trial_calls", f"Try at most {MOST_CALLS} calls.")
    try:
        return [parse(Call, {"name": name, "arguments": arguments or {}}) for name, _, arguments in lines]
    except UserError as error:
        raise FieldError("trial_calls", f'{error.message} Write a call as: add {{"amount": 3}}') from None


def _scoring(posted: QueryDict) -> Grpo:
    # Inside a JobSpec, so that an error names its field as it would at submission.
    spec = parse(JobSpec, {"model": "any", "datasets": ["any"], "grpo": scoring_from(posted)})
    assert spec.grpo is not None
    return spec.grpo


def _try_each(actor: Membership, posted: QueryDict) -> list[dict[str, Any]]:
    grpo = _scoring(posted)
    found = _row(actor, posted, with_original=needs_original(grpo.rewards))
    trial = {"row": found, "completion": posted.get("trial_reply", "").replace("\r\n", "\n")}
    results: list[dict[str, Any]] = []
    for place, (name, reward) in enumerate(zip(reward_names(grpo.rewards), grpo.rewards, strict=True)):
        earlier = {item["name"]: item["result"].score for item in results}
        try:
            result = try_reward(actor, parse(Trial, trial | {"reward": reward, "scores": earlier}))
        except UserError as error:
            path = f"grpo.rewards.{place}"
            error.fields = {
                path + field.removeprefix("reward") if field.startswith("reward") else field: message
                for field, message in (error.fields or {"reward": error.message}).items()
            }
            raise
        results.append({"name": name, "weight": reward.weight, "result": result})
    return results
