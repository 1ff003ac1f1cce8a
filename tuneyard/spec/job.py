"""The JobSpec. Its defaults, limits and help text are written here and nowhere else."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, SecretStr, ValidatorFunctionWrapHandler, WrapValidator, model_validator

from tuneyard.spec.base import Settings

TrainingMethod = Literal["sft", "grpo"]

LEARNING_RATES: dict[TrainingMethod, float] = {"sft": 2e-4, "grpo": 1e-5}


def _one_message(message: str) -> WrapValidator:
    """For unions, where pydantic would report a failure for each member."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValueError:
            raise ValueError(message) from None

    return WrapValidator(validate)


Name = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]+$")]
_lower_case = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class HubDataset(Settings):
    hub: Name
    """A Hugging Face dataset id, such as `openai/gsm8k`, or a built-in name."""
    config: Name | None = None
    split: Name | None = None
    """Default: `train`, or a built-in dataset's own."""


# Text is the id of an uploaded dataset, or a built-in name.
DatasetRef = Annotated[
    Name | HubDataset,
    _one_message("Give a dataset's id, a built-in name, or {hub: ID, config: NAME, split: NAME}"),
]


class Resources(Settings):
    gpu_type: Name | None = Field(None, title="GPU type")
    """A GPU type of the fleet, such as H100, or CPU. Default: the type with the most memory online in the region."""
    gpus: Annotated[
        Annotated[int, Field(ge=1, le=64)] | Literal["all"], _one_message("Give a number from 1 to 64, or 'all'")
    ] = Field(1, title="GPUs")
    """How many GPUs of one machine to train on; `all` takes a whole machine."""
    region: Name | None = None
    """Where the job runs. Default: the region of its storage, or else of its data."""
    storage: Name | None = None
    """The id of a storage in that region, for checkpoints and the result. Default: the first dataset's."""


class Tuning(Settings):
    type: Literal["lora"] = "lora"
    """What is trained. LoRA trains small adapters and leaves the base weights as they are."""
    rank: int = Field(16, ge=1, le=1024, title="LoRA rank")
    """A higher rank can learn more, and makes a larger adapter."""
    alpha: float | None = Field(None, gt=0, le=100_000, title="LoRA alpha")
    """The adapter's output is scaled by alpha / rank. Default: twice the rank."""
    target_modules: Annotated[
        Literal["all"] | Annotated[list[Name], Field(min_length=1, max_length=64)],
        _one_message("Give 'all', or a list of layer names such as [q_proj, v_proj]"),
    ] = "all"
    """The layers that get an adapter: `all` linear layers but the output head, or a list of names."""


class Training(Settings):
    epochs: float = Field(1, gt=0, le=10_000)
    """Passes over the data."""
    max_steps: int | None = Field(None, ge=1, le=100_000_000, title="Steps")
    """Train for exactly this many optimizer steps, in place of epochs."""
    batch_size: int = Field(8, ge=1, le=65_536)
    """Rows (for GRPO, prompts) in one optimizer step, across all GPUs. A step is split up to fit in memory."""
    learning_rate: float | None = Field(None, gt=0, le=1)
    """The peak rate of AdamW. Default: 2e-4 for SFT, 1e-5 for GRPO."""
    scheduler: Literal["linear", "cosine", "constant"] = "linear"
    """How the learning rate falls after the warm-up."""
    warmup_steps: int = Field(0, ge=0, le=100_000_000, title="Warm-up steps")
    """Steps over which the learning rate rises from zero."""
    max_tokens: int = Field(2048, ge=8, le=1_048_576, title="Longest row, in tokens")
    """SFT cuts longer rows; GRPO leaves out longer prompts. Never more than the model's context."""
    token_budget: int | None = Field(None, ge=1, le=1_048_576, title="Tokens in one pass")
    """Less takes less memory, and changes the result only by rounding. Default: chosen from the free memory."""
    save_steps: int | None = Field(None, ge=1, le=100_000_000, title="Steps between checkpoints")
    """Default: a checkpoint every 10 minutes."""
    keep_checkpoints: int = Field(2, ge=1, le=1000, title="Checkpoints kept")
    """Older checkpoints are deleted from storage."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Decides the adapter's first weights, the order of the data and GRPO's sampling."""
    shuffle: bool = True
    """Take the rows in a new random order each epoch."""


class Evaluation(Settings):
    fraction: float = Field(0.02, ge=0, le=0.5, title="Share held out")
    """The share of rows kept out of training to compare the base and the tuned model on; 0 turns this off."""
    dataset: DatasetRef | None = Field(None, title="Evaluation data")
    """A dataset to evaluate on, in place of a held-out share."""
    samples: int = Field(3, ge=0, le=32, title="Sample replies")
    """How many evaluation prompts both models answer, to be shown side by side."""
    sample_tokens: int = Field(128, ge=1, le=32_768, title="Longest sample, in tokens")
    """For SFT. GRPO's samples are as long as its replies."""


class Reward(Settings):
    type: Literal["math"]
    """`math` gives 1 to a reply whose final answer equals the row's, and 0 to any other."""
    weight: float = Field(1, ge=-1000, le=1000)


class Grpo(Settings):
    group_size: int = Field(8, ge=2, le=1024)
    """Replies sampled for each prompt. The model learns from how their rewards differ."""
    max_completion_tokens: int = Field(1024, ge=1, le=131_072, title="Longest reply, in tokens")
    """A reply that reaches this length is cut off, usually before its answer."""
    temperature: float = Field(1, gt=0, le=10)
    """Higher values make a group's replies more varied."""
    rewards: list[Reward] = Field([Reward(type="math")], min_length=1, max_length=16)
    """A reply's reward is the weighted sum of these."""


class Wandb(Settings):
    project: Name = Field("tuneyard", title="W&B project")
    """The project that the run goes in. With `tracking.wandb` left out, nothing is sent to W&B."""
    entity: Name | None = Field(None, title="W&B entity")
    """Default: the key's default entity."""
    api_key: SecretStr | None = Field(None, exclude=True, max_length=500, title="W&B key")
    """Stored encrypted and never returned. Default: the key saved on your account page."""


class Tracking(Settings):
    wandb: Wandb | None = None
    """Log the job's metrics to Weights & Biases."""


class JobSpec(Settings):
    name: Name | None = None
    """Default: the model's and the data's names."""
    method: Annotated[TrainingMethod, _lower_case] | None = None
    """Default: the method that the data suits, where there is only one."""
    model: Name
    """A template, a Hugging Face model id, or a model folder on the workers."""
    datasets: list[DatasetRef] = Field(min_length=1, max_length=64)
    """Dataset ids, built-in names or Hugging Face datasets to train on. Their rows are mixed."""
    resources: Resources = Resources()
    tuning: Tuning = Tuning()
    training: Training = Training()
    evaluation: Evaluation = Evaluation()
    grpo: Grpo | None = None
    tracking: Tracking = Tracking()

    @model_validator(mode="after")
    def _grpo_settings_need_grpo(self) -> Self:
        if self.grpo is not None and self.method not in (None, "grpo"):
            raise ValueError(f"The grpo settings have no effect on {self.method}. Remove them, or set method to grpo")
        return self

    def resolved(self, method: TrainingMethod, defaults: dict[str, dict[str, Any]] | None = None) -> "JobSpec":
        """A copy with every default that depends on another setting filled in.

        `defaults` holds a model template's values by section. What the user set wins over them.
        """
        given = self.model_dump(exclude_unset=True, exclude_none=True)
        sections = {name: values | given.get(name, {}) for name, values in (defaults or {}).items()}
        spec = JobSpec.model_validate(given | sections | {"method": method})
        spec.training.learning_rate = spec.training.learning_rate or LEARNING_RATES[method]
        spec.tuning.alpha = spec.tuning.alpha or 2.0 * spec.tuning.rank
        if method == "grpo":
            spec.grpo = spec.grpo or Grpo()
        return spec
