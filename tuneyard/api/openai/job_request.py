"""The body that creates a fine-tuning job. Its sections that are a JobSpec's come through the SDK's `extra_body`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from tuneyard.api.openai.base import Body
from tuneyard.common.errors import FieldError
from tuneyard.common.schema import Json
from tuneyard.spec.fields import Name, one_message

MethodName = Literal["supervised", "dpo", "reinforcement"]
Count = Annotated[
    Annotated[int, Field(ge=1, lt=2**31)] | Literal["auto"], one_message("Give a whole number from 1, or 'auto'")
]
Factor = Annotated[
    Annotated[float, Field(gt=0, le=1e6)] | Literal["auto"], one_message("Give a number above 0, or 'auto'")
]
MetadataKey = Annotated[str, Field(min_length=1, max_length=64, pattern=r"^[^\x00]*$")]
MetadataValue = Annotated[str, Field(max_length=512, pattern=r"^[^\x00]*$")]
Metadata = Annotated[dict[MetadataKey, MetadataValue], Field(max_length=16)]

OWN_SECTIONS = ("resources", "tuning", "training", "evaluation", "grpo", "dpo", "tracking")

# Usual in scripts, so they are warned of and not refused. Each with the values that ask for nothing.
_WITHOUT_EFFECT: dict[str, tuple[list[Any], str]] = {
    "eval_samples": (["auto", 1], "Each validation row gets one reply, drawn greedily."),
    "reasoning_effort": (["default"], "A model reasons as it was trained to, within grpo.max_completion_tokens."),
    "response_format": (
        [None, {"type": "text"}],
        "Decoding is not constrained and the model is not shown the schema, so the prompts must ask for the format.",
    ),
}


class Hyperparameters(Body):
    n_epochs: Count = "auto"
    batch_size: Count = "auto"
    learning_rate_multiplier: Factor = "auto"


class DpoHyperparameters(Hyperparameters):
    beta: Factor = "auto"


class ReinforcementHyperparameters(Hyperparameters):
    compute_multiplier: Factor = "auto"
    eval_interval: Count = "auto"
    eval_samples: Count = "auto"
    reasoning_effort: Literal["default", "low", "medium", "high"] = "default"


class Supervised(Body):
    hyperparameters: Hyperparameters = Hyperparameters()


class Dpo(Body):
    hyperparameters: DpoHyperparameters = DpoHyperparameters()


class Reinforcement(Body):
    grader: Json | None = None
    hyperparameters: ReinforcementHyperparameters = ReinforcementHyperparameters()
    response_format: Json | None = None

    @property
    def warnings(self) -> list[str]:
        given = dict(self.hyperparameters) | {"response_format": self.response_format}
        return [
            f"{name} has no effect here. {instead}"
            for name, (neutral, instead) in _WITHOUT_EFFECT.items()
            if given[name] not in neutral
        ]


class Method(Body):
    type: MethodName
    supervised: Supervised = Supervised()
    dpo: Dpo = Dpo()
    reinforcement: Reinforcement = Reinforcement()

    @model_validator(mode="after")
    def _has_only_its_own_section(self) -> Self:
        if others := sorted(self.model_fields_set - {"type", self.type}):
            field = f"method.{others[0]}"
            raise FieldError(field, f"{field} has no effect on {self.type}. Remove it, or change method.type.")
        return self

    @property
    def hyperparameters(self) -> Hyperparameters:
        section: Supervised | Dpo | Reinforcement = getattr(self, self.type)
        return section.hyperparameters


class Wandb(Body):
    project: str
    name: str | None = None
    entity: str | None = None
    tags: list[str] | None = None


class Integration(Body):
    type: Literal["wandb"]
    wandb: Wandb


class JobRequest(Body):
    model: str = Field(min_length=1, max_length=500)
    training_file: Name
    validation_file: Name | None = None
    suffix: str = Field("", max_length=64)
    seed: int | None = None
    metadata: Metadata = {}
    method: Method = Method(type="supervised")
    hyperparameters: Hyperparameters = Hyperparameters()
    """The older place for them."""
    integrations: list[Integration] = Field([], max_length=1)

    resources: Json = {}
    tuning: Json = {}
    training: Json = {}
    evaluation: Json = {}
    grpo: Json = {}
    dpo: Json = {}
    tracking: Json = {}

    @model_validator(mode="after")
    def _own_sections_suit_the_method(self) -> Self:
        for section, method in (("grpo", "reinforcement"), ("dpo", "dpo")):
            if getattr(self, section) and self.method.type != method:
                cause = f"The {section} settings have no effect on {self.method.type}."
                raise FieldError(section, f"{cause} Remove them, or set method.type to {method}.")
        return self
