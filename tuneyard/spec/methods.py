"""The training methods: each one's own settings, its default learning rates, and what other code must know of it.

A method also has a row builder in `data.shapes.methods`, and a trainer in `training.methods`.
For the models that it lists, `jobs.submit.model_templates` overrides the adapters' learning rates.
"""

from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from tuneyard.common.schema import Settings
from tuneyard.spec.environment import Environment, refuse_schema
from tuneyard.spec.json_schema import SchemaText
from tuneyard.spec.rewards import Reward, default_rewards, refuse_episodes, with_episodes_scored

Method = Literal["sft", "grpo", "dpo", "kto"]
Metric = Literal["loss", "reward", "accuracy"]
GrpoLoss = Literal["dapo", "grpo", "dr_grpo", "gspo", "cispo", "sapo", "luspo", "vespo"]


class MethodSettings(Settings):
    @property
    def needs_reference(self) -> bool:
        """Whether each step also runs the model that the job started with."""
        return True


class Grpo(MethodSettings):
    group_size: int = Field(8, ge=2, le=1024)
    """Replies sampled for each prompt. The model learns from how their rewards differ."""
    max_completion_tokens: int = Field(1024, ge=1, le=131_072, title="Longest reply, in tokens")
    """A reply that reaches this length is cut off. In an episode, it counts all turns and the tools' results."""
    temperature: float = Field(1, gt=0, le=10)
    """Higher values make a group's replies more varied."""
    kl_weight: float = Field(0, ge=0, le=1000, title="KL weight")
    """A penalty for moving away from the model that the job started with. Above 0, each step takes one more pass."""
    loss: GrpoLoss = Field("dapo", title="Loss variant")
    """Token losses are averaged over the step (`dapo`), over each reply (`grpo`), or by a constant (`dr_grpo`)."""
    train_cut_off: bool = Field(True, title="Train on replies that are cut off")
    """Without this they only set their group's mean, so that a long line of thought is not punished as such."""
    redraws: int | None = Field(None, ge=0, le=16)
    """How often a step replaces its groups whose rewards are all equal. Default: up to twice, while all are so."""
    skip_solved: bool = Field(True, title="Skip solved prompts")
    """Stop drawing a prompt once its last 16 replies all had the highest reward so far."""
    silent_steps: int = Field(20, ge=0, le=100_000_000, title="Steps without signal")
    """Stop the job after this many steps in a row in which no group's rewards differed; 0 never stops it."""
    json_schema: SchemaText | None = Field(None, title="JSON schema", json_schema_extra={"multiline": True})
    """Only replies that fit this schema are written, as with a chat's `response_format`."""
    engine: Literal["vllm", "builtin"] | None = Field(None, title="Sampling engine")
    """Default: vLLM on a GPU worker that has it, where the model and the memory allow."""
    rewards: list[Reward] = Field(default_factory=default_rewards, min_length=1, max_length=16)
    """A reply's reward is the weighted sum of these. Default: `math`, or the environment's own reward."""
    environment: Environment | None = None
    """Each reply is then an episode, in which the model may call the environment's tools over several turns."""

    @model_validator(mode="before")
    @classmethod
    def _score_episodes(cls, given: Any) -> Any:
        return with_episodes_scored(given, "rewards")

    @model_validator(mode="after")
    def _suits_its_environment(self) -> Self:
        if self.environment is None:
            refuse_episodes(self.rewards, "grpo.rewards", "The job has no grpo.environment.")
        else:
            refuse_schema(self.json_schema)
        return self

    @property
    def needs_reference(self) -> bool:
        return self.kl_weight > 0

    @property
    def most_redraws(self) -> int:
        return 2 if self.redraws is None else self.redraws


class Dpo(MethodSettings):
    beta: float = Field(0.1, gt=0, le=1000)
    """A higher value keeps the model closer to the one that the job started with."""


class Kto(MethodSettings):
    beta: float = Field(0.1, gt=0, le=1000)
    """A higher value keeps the model closer to the one that the job started with."""
    desirable_weight: float | None = Field(None, gt=0, le=1000, title="Weight of a good reply")
    """Default: 1 if the other weight is set. Otherwise the rarer label is weighted up to balance, at most tenfold."""
    undesirable_weight: float | None = Field(None, gt=0, le=1000, title="Weight of a bad reply")
    """Its default follows the same rule."""


@dataclass(frozen=True)
class MethodInfo:
    summary: str
    example: str
    """A file in `data/examples`."""
    adapter_learning_rate: float
    full_learning_rate: float
    metric: Metric
    """What held-out rows are scored by."""
    settings: type[MethodSettings] | None = None
    """The JobSpec's section that has the method's name."""
    replies: tuple[str, ...] = ()
    """The keys of a row that each hold a reply to its `prompt`. Each is scored whole, and all in the same pass."""
    smallest_batch: int = 1
    has_labels: bool = False
    """Each row has a true or false `label`, and a verdict needs held-out rows of both."""


METHODS: dict[Method, MethodInfo] = {
    "sft": MethodInfo(
        summary="Learn from example replies: a style, a format, a task.",
        example="support-tickets.jsonl",
        adapter_learning_rate=2e-4,
        full_learning_rate=2e-5,
        metric="loss",
    ),
    "grpo": MethodInfo(
        summary="Practise on prompts, and learn from the replies that score.",
        example="arithmetic.jsonl",
        adapter_learning_rate=1e-5,
        full_learning_rate=1e-6,
        metric="reward",
        settings=Grpo,
    ),
    "dpo": MethodInfo(
        summary="Learn from pairs of a chosen and a rejected reply.",
        example="support-preferences.jsonl",
        adapter_learning_rate=1e-5,
        full_learning_rate=1e-6,
        metric="accuracy",
        settings=Dpo,
        replies=("chosen", "rejected"),
    ),
    "kto": MethodInfo(
        summary="Learn from replies that got a thumbs up or down.",
        example="support-feedback.jsonl",
        adapter_learning_rate=1e-5,
        full_learning_rate=1e-6,
        metric="accuracy",
        settings=Kto,
        replies=("completion",),
        smallest_batch=2,
        has_labels=True,
    ),
}
METHOD_SECTIONS = {name: method.settings for name, method in METHODS.items() if method.settings}
