"""An evaluation: what a user asks for, and what it finds."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, FiniteFloat, field_validator, model_validator

from tuneyard.common.schema import Message, Settings
from tuneyard.spec.environment import Environment, refuse_schema
from tuneyard.spec.fields import Name, lower_case
from tuneyard.spec.job import DatasetRef, Priority
from tuneyard.spec.json_schema import SchemaText
from tuneyard.spec.replies import Growing
from tuneyard.spec.rewards import Reward, refuse_episodes, with_episodes_scored
from tuneyard.spec.template_options import TemplateOptions
from tuneyard.spec.verdict import PredictedReply, TaskKind, Verdict

MOST_MODELS = 8
LONGEST_PROMPT = 20_000
LOSSES = ("loss", "loss_per_character")
"""The scores of free text. Lower is better."""
ShownRows = Literal["all", "different", "wrong"]


class PromptedModel(Settings):
    model: Name
    """A base model as a job names it, a job's id for its result, or a checkpoint's id."""
    system_prompt: str | None = Field(None, min_length=1, max_length=LONGEST_PROMPT)
    """For this model alone, in place of the evaluation's."""


def _named_alone(value: Any) -> Any:
    return {"model": value} if isinstance(value, str) else value


class EvaluationResources(Settings):
    gpu_type: Name | None = Field(None, title="GPU type")
    """An evaluation takes one device. Default: the type with the most memory online in the data's region."""
    priority: Annotated[Priority, lower_case] = "normal"
    """In the same queue as jobs."""


class EvaluationSpec(Settings):
    name: Name | None = None
    """Default: the models' and the data's names."""
    models: list[Annotated[PromptedModel, BeforeValidator(_named_alone, Name | PromptedModel)]] = Field(
        min_length=1, max_length=MOST_MODELS
    )
    """Base models, jobs and checkpoints. Each is a name or an id, or `{model, system_prompt}`."""
    dataset: DatasetRef
    """A dataset's id, a built-in name or a Hugging Face dataset."""
    metrics: list[Reward] | None = Field(None, max_length=16)
    """Rewards whose weighted sum ranks the models; `[]` gives the loss. Default: chosen from the data."""
    environment: Environment | None = None
    """As a job's `grpo.environment`. Each model then plays an episode for each row."""
    system_prompt: str | None = Field(
        None, min_length=1, max_length=LONGEST_PROMPT, json_schema_extra={"multiline": True}
    )
    """Every model reads this in place of each row's own system message."""
    template_options: TemplateOptions | None = None
    """For the chat template, such as `{"enable_thinking": false}`. Default: those that each model was trained with."""
    max_rows: int = Field(5000, ge=1, le=20_000, title="Most rows")
    """From a larger dataset, this many are drawn at random, the same ones each time."""
    max_tokens: int | None = Field(None, ge=1, le=131_072, title="Longest reply, in tokens")
    """Default: twice the longest expected reply, with room to reason."""
    include_trained: bool = Field(False, title="Include rows that were trained on")
    """Also score the prompts that one of the models was trained on, which flatters it."""
    json_schema: SchemaText | None = Field(None, title="JSON schema", json_schema_extra={"multiline": True})
    """Only replies that fit this schema are written, as with a chat's `response_format`."""
    engine: Literal["vllm", "builtin"] | None = Field(None, title="Sampling engine")
    """Default: vLLM on a GPU worker that has it, where the model and the memory allow."""
    resources: EvaluationResources = EvaluationResources()

    @model_validator(mode="before")
    @classmethod
    def _score_episodes(cls, given: Any) -> Any:
        return with_episodes_scored(given, "metrics")

    @model_validator(mode="after")
    def _suits_its_environment(self) -> Self:
        if self.environment is None:
            refuse_episodes(self.metrics, "metrics", "The evaluation has no environment.")
        else:
            refuse_schema(self.json_schema)
        return self

    @field_validator("metrics")
    @classmethod
    def _can_rank(cls, metrics: list[Reward] | None) -> list[Reward] | None:
        if metrics and not any(metric.weight for metric in metrics):
            raise ValueError("Every metric has weight 0, so nothing ranks the models. Give one a weight")
        if taken := next((metric.name for metric in metrics or [] if metric.name in LOSSES), None):
            raise ValueError(f"'{taken}' names a built-in score, of which lower is better. Choose another name")
        return metrics


class ModelScores(Message):
    scores: dict[str, FiniteFloat]
    """The mean of each metric, by its name."""
    cut_off: int = 0
    """How many replies reached the limit in tokens."""


class Difference(Message):
    """Between two models, on the same rows."""

    first: int
    """A place in `models`, from 0."""
    second: int
    change: FiniteFloat
    """The second's score less the first's."""
    interval: tuple[FiniteFloat, FiniteFloat] | None
    """Paired. All of an evaluation's intervals hold together with 95% confidence. None with too few rows."""
    verdict: Growing[Verdict]
    """On the second, against the first."""


class Findings(Message):
    kind: Growing[TaskKind] | None
    """None for free text, which has only a loss."""
    metric: str
    rows: int
    unscored: int = 0
    """Further rows, which count for no model because a metric gave no score for one of their replies."""
    error: str = ""
    """Why, for one of those."""
    is_right_or_wrong: bool = False
    is_ranked: bool = True
    """False, with no `differences`, where the score does not say which model is better."""
    models: list[ModelScores]
    differences: list[Difference]


class EvaluatedRow(Message):
    number: int = Field(ge=1, lt=2**31)
    line: int
    """In its dataset's file."""
    prompt: str
    images: list[str] = []
    """The hashes of the prompt's images."""
    reference: str | None
    replies: list[PredictedReply]
    """In the order of `models`."""
