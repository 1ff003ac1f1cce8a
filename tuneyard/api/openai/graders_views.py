"""/v1/fine_tuning/alpha/graders: checking a grader, and trying it on one sample."""

import time
from typing import Any

from django.http import HttpResponse, JsonResponse
from pydantic import Field, field_validator
from rest_framework.request import Request

from tuneyard.api.openai.base import OpenAIView
from tuneyard.api.openai.graders import (
    Grader,
    ModelGrader,
    Python,
    StringCheck,
    TextSimilarity,
    read_grader,
    without_keys,
)
from tuneyard.common.schema import Json, Settings
from tuneyard.jobs.models import Judge
from tuneyard.jobs.submit import judges
from tuneyard.jobs.submit.reward_trials import MAX_CHARACTERS, score_once, typed_reply
from tuneyard.rewards.reply import Reply
from tuneyard.rewards.samples import sample_of
from tuneyard.rewards.scorer import Scores
from tuneyard.rewards.templates import fill
from tuneyard.spec.dataset import ORIGINAL
from tuneyard.spec.rewards import placeholder_paths, read_object


class Validation(Settings):
    grader: dict[str, Any]


class Run(Validation):
    model_sample: str = Field(max_length=MAX_CHARACTERS)
    item: dict[str, Any] = {}

    @field_validator("item", mode="before")
    @classmethod
    def _read_item(cls, value: Any) -> dict[str, Any]:
        return {} if value is None else read_object(value, '{"reference_answer": "42"}', MAX_CHARACTERS)


class GraderView(OpenAIView):
    changes_nothing = True

    def read(self, given: Json) -> Grader:
        parts = given.get("graders")
        if any(_has_a_cost(one) for one in (given, parts, *(parts.values() if isinstance(parts, dict) else ()))):
            self.caller.require_change()
        return read_grader(given, "grader")

    def judges_of(self, grader: Grader) -> list[Judge]:
        paths = [*(f"grader.graders.{name}" for name in grader.parts()), "grader"]
        return judges.draft(self.actor, dict(zip(paths, grader.rewards(), strict=True)))


def _has_a_cost(given: Any) -> bool:
    return isinstance(given, dict) and given.get("type") in ("python", "score_model", "label_model")


class ValidateGrader(GraderView):
    def post(self, request: Request) -> HttpResponse:
        given = self.body(Validation).grader
        grader = self.read(given)
        self.judges_of(grader)
        return JsonResponse({"grader": without_keys(given) | {"name": grader.name or grader.type}})


class RunGrader(GraderView):
    def post(self, request: Request) -> HttpResponse:
        run = self.body(Run)
        grader, row = self.read(run.grader), {ORIGINAL: run.item}
        reply, started = typed_reply(run.model_sample, run.item), time.monotonic()
        result = score_once(self.actor, grader.rewards(), row, reply, self.judges_of(grader))
        *parts, grade = result.scores
        metadata = {
            "name": grader.name or grader.type,
            "type": grader.type,
            "execution_time": time.monotonic() - started,
            "scores": {},
            "token_usage": None,
            "sampled_model_name": None,
            "errors": _errors(grader.parts() | {grade: grader}, result, row, reply),
        }
        return JsonResponse(
            {
                "reward": result.scores[grade] or 0.0,
                "sub_rewards": {name: result.scores[name] or 0.0 for name in parts},
                "model_grader_token_usage_per_model": {},
                "metadata": metadata,
            }
        )


def _errors(graders: dict[str, Grader], result: Scores, row: Json, reply: Reply) -> Json:
    """`graders` is by the names of their rewards."""
    missing = {name: _missing_variables(grader, row, reply) for name, grader in graders.items()}
    variables = [path for paths in missing.values() for path in paths]
    in_python = [error for name, error in result.errors.items() if isinstance(graders[name], Python)]
    wants_json = any(path.startswith("sample.output_json") for path in variables)
    by_judges = [error for name, error in result.errors.items() if isinstance(graders[name], ModelGrader)]
    unread = [error for error in by_judges if error.startswith("The judge gave")]
    unreached = [error for error in by_judges if error not in unread and not variables]
    is_explained = bool(variables or in_python or by_judges or result.timed_out)
    return {
        "invalid_variable_error": bool(variables),
        "sample_parse_error": wants_json and "output_json" not in sample_of(reply),
        "unresponsive_reward_error": bool(result.timed_out),
        "python_grader_runtime_error": bool(in_python),
        "python_grader_runtime_error_details": " ".join(in_python) or None,
        "other_error": bool(result.errors) and not is_explained,
        "formula_parse_error": False,
        "truncated_observation_error": False,
        "python_grader_server_error": False,
        "python_grader_server_error_type": None,
        "model_grader_parse_error": bool(unread),
        "model_grader_refusal_error": False,
        "model_grader_server_error": bool(unreached),
        "model_grader_server_error_details": " ".join(by_judges) or None,
    }


def _missing_variables(grader: Grader, row: Json, reply: Reply) -> list[str]:
    templates = [one.content for one in grader.input] if isinstance(grader, ModelGrader) else []
    templates += [grader.input, grader.reference] if isinstance(grader, StringCheck | TextSimilarity) else []
    paths = [path for template in templates for path in placeholder_paths(template)]
    return [path for path in paths if fill("{{" + path + "}}", row, reply) is None]
