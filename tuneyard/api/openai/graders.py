"""OpenAI's graders, translated into rewards."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from tuneyard.common.errors import UserError
from tuneyard.common.schema import Settings, parse
from tuneyard.jobs.submit.reward_trials import require_runnable
from tuneyard.spec import formulas
from tuneyard.spec import rewards as spec
from tuneyard.spec.fields import ApiKey

_MAX_PARTS = 15
_PYTHON_SECONDS = 120
_METRICS = {"fuzzy_match": "fuzzy"} | {name: name for name in spec.SIMILARITY_METRICS if name != "fuzzy"}


def _check_template(template: str) -> str:
    known = "item.FIELD, sample.output_text, sample.output_json, sample.output_tools or sample.choices"
    return spec.check_placeholders(template, spec.GRADER_PATH, known)


# Two characters shorter than a reward's, for the quotes around an empty one.
Template = Annotated[str, Field(max_length=spec.TEMPLATE_CHARACTERS - 2), AfterValidator(_check_template)]


class Grader(Settings):
    type: str
    name: str | None = Field(None, max_length=1000)

    @property
    def reward_name(self) -> str:
        return re.sub(r"[^\w .-]", "_", self.name or "").lstrip(" .-")[:60] or self.type

    def settings(self) -> dict[str, Any]:
        """Those of its reward."""
        raise NotImplementedError

    def parts(self) -> dict[str, "Grader"]:
        """By the names of their rewards."""
        return {}

    def rewards(self) -> list[spec.Reward]:
        """The last is the grade. Those before it are only charted."""
        name, parts = self.reward_name, self.parts()
        while name in parts:
            name += "_"
        charted = [part.settings() | {"name": key, "weight": 0} for key, part in parts.items()]
        return spec.read_rewards([*charted, self.settings() | {"name": name}])


class StringCheck(Grader):
    input: Template
    reference: Template
    operation: Literal["eq", "ne", "neq", "like", "ilike"]

    def settings(self) -> dict[str, Any]:
        texts = {"input": self.input, "reference": self.reference}
        if self.operation in ("like", "ilike"):
            return texts | {"type": "contains", "trim": False, "ignore_case": self.operation == "ilike"}
        if not all(texts.values()):
            # To a reward, an empty text means its default.
            texts = {key: f'"{text}"' for key, text in texts.items()}
        return texts | {"type": "exact_match", "trim": False, "negate": self.operation != "eq"}


class TextSimilarity(Grader):
    input: Template
    reference: Template
    evaluation_metric: str
    pass_threshold: float | None = None
    """Only OpenAI's evals use it."""

    @field_validator("evaluation_metric")
    @classmethod
    def _is_offered(cls, metric: str) -> str:
        if metric not in _METRICS:
            raise ValueError(f"Tuneyard has no metric {metric[:80]!a}. Choose from: {', '.join(_METRICS)}")
        return metric

    def settings(self) -> dict[str, Any]:
        metric = _METRICS[self.evaluation_metric]
        return {"type": "similarity", "input": self.input, "reference": self.reference, "metric": metric}


class Python(Grader):
    source: str = Field(min_length=1, max_length=256 * 1024)
    image_tag: str | None = None
    """There is only one sandbox."""
    pass_threshold: float | None = None

    def settings(self) -> dict[str, Any]:
        return {"type": "python", "source": self.source, "function": "grade", "seconds": _PYTHON_SECONDS}


class _Input(Settings):
    role: Literal["user", "assistant", "system", "developer"]
    content: Template
    type: Literal["message"] | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_text(cls, content: Any) -> Any:
        parts = content if isinstance(content, list) else [content]
        texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError("A judge reads only text. Remove the other parts")
        return "\n".join(texts)  # type: ignore[arg-type]


class ModelGrader(Grader):
    input: list[_Input] = Field(min_length=1, max_length=100)
    model: str
    url: str | None = None
    """This and the key are Tuneyard's own, for a model on another server."""
    api_key: ApiKey = None

    def settings(self) -> dict[str, Any]:
        texts = (f"Assistant: {one.content}" if one.role == "assistant" else one.content for one in self.input)
        return {
            "type": "judge",
            "rubric": "\n\n".join(texts),
            "model": self.model,
            "url": self.url,
            "api_key": self.api_key,
        }


class _Sampling(Settings):
    temperature: float | None = None
    max_completions_tokens: int | None = None
    reasoning_effort: str | None = None
    seed: int | None = None
    top_p: float | None = None


class ScoreModel(ModelGrader):
    range: tuple[float, float] | None = None
    sampling_params: _Sampling | None = None
    pass_threshold: float | None = None

    def settings(self) -> dict[str, Any]:
        (low, high), sampling = self.range or (0, 1), self.sampling_params or _Sampling()
        own = {"min_score": low, "max_score": high}
        given = {"temperature": sampling.temperature, "max_tokens": sampling.max_completions_tokens}
        return super().settings() | own | {name: value for name, value in given.items() if value is not None}


class LabelModel(ModelGrader):
    labels: list[str] = Field(min_length=2, max_length=50)
    passing_labels: list[str] = Field(min_length=1)

    @field_validator("passing_labels")
    @classmethod
    def _are_labels(cls, passing: list[str], info: ValidationInfo) -> list[str]:
        if unknown := [label for label in passing if label not in info.data.get("labels", passing)]:
            raise ValueError(f"{unknown[0][:80]!a} is not among the labels. Add it there")
        return passing

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"labels": {label: int(label in self.passing_labels) for label in self.labels}}


def _as_its_type(value: Any) -> Grader:
    kind = value.get("type") if isinstance(value, dict) else None
    if not isinstance(kind, str):
        raise ValueError(f"Give a grader with its type. Choose from: {', '.join(_TYPES)}")
    if kind not in _TYPES:
        raise ValueError(f"Tuneyard has no grader of type {kind[:80]!a}. Choose from: {', '.join(_TYPES)}")
    return _TYPES[kind].model_validate(value)


def _as_a_part(value: Any) -> Grader:
    if isinstance(value, dict) and value.get("type") == "multi":
        raise ValueError("A multi grader cannot hold another. Put its graders and its formula into the outer one")
    return _as_its_type(value)


class Multi(Grader):
    graders: dict[str, Annotated[Grader, BeforeValidator(_as_a_part)]] = Field(min_length=1, max_length=_MAX_PARTS)
    calculate_output: spec.FormulaText

    @field_validator("graders", mode="before")
    @classmethod
    def _by_variable(cls, graders: Any) -> Any:
        # The SDK's types allow only one grader here, where OpenAI's guide has them by name.
        if isinstance(graders, dict) and isinstance(graders.get("type"), str):
            graders = {str(graders.get("name") or graders["type"]): graders}
        for key in graders if isinstance(graders, dict) else ():
            if len(key) > 60 or not formulas.NAME.fullmatch(key):
                fix = "Use up to 60 letters, digits and underscores, and start with a letter"
                raise ValueError(f"A formula could not name {key[:80]!a}. {fix}")
        return graders

    def parts(self) -> dict[str, Grader]:
        return self.graders

    def settings(self) -> dict[str, Any]:
        return {"type": "formula", "formula": self.calculate_output}


_TYPES: dict[str, type[Grader]] = {
    "string_check": StringCheck,
    "text_similarity": TextSimilarity,
    "python": Python,
    "score_model": ScoreModel,
    "label_model": LabelModel,
    "multi": Multi,
}


class _Given(Settings):
    grader: Annotated[Grader, BeforeValidator(_as_its_type)]


def read_grader(grader: Any, path: str) -> Grader:
    """Refuses one that could not score a reply, with errors under `path`. No user's code runs."""
    places: dict[str, str] = {}
    try:
        read = parse(_Given, {"grader": grader}).grader
        places = {str(place): f".graders.{key}" for place, key in enumerate(read.parts())}
        require_runnable(read.rewards(), "rewards")
    except UserError as error:
        fields = {path + _within_grader(field, places): text for field, text in error.fields.items()}
        message = " ".join(f"{field}: {text}" for field, text in fields.items())
        raise UserError(message or error.message, code=error.code, fields=fields) from None
    return read


def _within_grader(field: str, places: dict[str, str]) -> str:
    match field.split(".", 2):
        case ["rewards", place, setting]:
            return f"{places.get(place, '')}.{'calculate_output' if setting == 'formula' else setting}"
    return field.removeprefix("grader")


def grader_rewards(grader: Any, path: str) -> list[spec.Reward]:
    return read_grader(grader, path).rewards()


def without_keys(grader: Any) -> Any:
    """As it may be stored and given back."""
    if not isinstance(grader, dict):
        return grader
    return {name: without_keys(value) for name, value in grader.items() if name != "api_key"}
