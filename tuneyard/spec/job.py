"""The JobSpec. Its defaults, limits and help text are written here and nowhere else."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from tuneyard.common.schema import Settings
from tuneyard.spec.environment import Environment
from tuneyard.spec.fields import Name, lower_case, one_message
from tuneyard.spec.members import MOST_MACHINES
from tuneyard.spec.methods import METHOD_SECTIONS, METHODS, Dpo, Grpo, Kto, Method, MethodInfo
from tuneyard.spec.rewards import Reward, refuse_episodes
from tuneyard.spec.template_options import TemplateOptions
from tuneyard.spec.tracking import Tracking

Strategy = Literal["ddp", "zero0", "zero1", "zero2", "fsdp2"]
Priority = Literal["low", "normal", "high"]
Precision = Literal["bf16", "fp32"]
Optimizer = Literal["adamw", "adamw_8bit"]

LONGEST_ROW = 1_048_576
MOST_HOURS = 100_000


def _chosen_by_the_server(schema: dict[str, Any]) -> None:
    """The API promises a number until the data is read, but a client that sent it would turn the choice off."""
    del schema["default"]


class HubDataset(Settings):
    hub: Name
    """A Hugging Face dataset id, such as `openai/gsm8k`, or a built-in name."""
    config: Name | None = None
    split: Name | None = None
    """Default: `train`, or a built-in dataset's own."""


# Text is the id of an uploaded dataset, or a built-in name.
DatasetRef = Annotated[
    Name | HubDataset,
    one_message("Give a dataset's id, a built-in name, or {hub: ID, config: NAME, split: NAME}"),
]


class Resources(Settings):
    gpu_type: Name | None = Field(None, title="GPU type")
    """A GPU type of the fleet, such as H100, or CPU. Default: the type with the most memory online in the region."""
    gpus: Annotated[
        Annotated[int, Field(ge=1, le=64)] | Literal["all"], one_message("Give a number from 1 to 64, or 'all'")
    ] = Field(1, title="GPUs")
    """How many GPUs of each machine to train on; `all` takes a whole machine."""
    machines: int = Field(1, ge=1, le=MOST_MACHINES)
    """How many machines train together, each with that many GPUs. They must share a fast network."""
    region: Name | None = None
    """Where the job runs. Default: the region of its storage, or else of its data."""
    storage: Name | None = None
    """The id of a storage in that region, for checkpoints and the result. Default: the first dataset's."""
    strategy: Annotated[Strategy, lower_case] | None = None
    """How several GPUs share the work: DDP, a DeepSpeed ZeRO stage, or FSDP2. Default: the quickest that fits."""
    offload: bool = Field(False, title="Offload the optimizer")
    """Keep the optimizer's state in the machine's memory. For `zero1` and `zero2`."""
    priority: Annotated[Priority, lower_case] = "normal"
    """A higher one starts first. Within one, the team that has used the fewest GPU-hours lately does."""
    preemptible: bool = False
    """Let a job of a higher priority take these GPUs. This one saves a checkpoint, and goes on from it later."""
    max_hours: float | None = Field(None, gt=0, le=MOST_HOURS, title="Time limit, in hours")
    """After running this long, the job stops training, and saves its result and verdict. Default: the team's."""


class Tuning(Settings):
    type: Annotated[Literal["lora", "qlora", "full"], lower_case] = "lora"
    """LoRA trains small adapters, QLoRA does so on a 4-bit base model, and `full` trains every weight."""
    rank: int = Field(16, ge=1, le=1024, title="LoRA rank")
    """A higher rank can learn more, and makes a larger adapter."""
    alpha: float | None = Field(None, gt=0, le=100_000, title="LoRA alpha")
    """The adapter's output is scaled by alpha / rank. Default: twice the rank."""
    dropout: float = Field(0, ge=0, lt=1, title="LoRA dropout")
    """For SFT. Above 0, shared prefixes are computed for each row, which is slower."""
    target_modules: Annotated[
        Literal["all", "auto"] | Annotated[list[Name], Field(min_length=1, max_length=64)],
        one_message("Give 'all', 'auto', or a list of layer names such as [q_proj, v_proj]"),
    ] = "all"
    """`all` (attention and MLP layers), `auto` (PEFT's usual ones), or a list: names, `attention`, `mlp`, `head`."""
    train_vision: bool = Field(False, title="Train the vision tower")
    """Also train the layers that read images. That is several times slower, since each use encodes an image again."""

    @property
    def is_adapter(self) -> bool:
        return self.type != "full"


class Training(Settings):
    epochs: float = Field(1, gt=0, le=10_000, json_schema_extra=_chosen_by_the_server)
    """Passes over the data. Default: from 1 to 20, by the number of rows and the kind of reply."""
    max_steps: int | None = Field(None, ge=1, le=100_000_000, title="Steps")
    """Train for exactly this many optimizer steps, in place of epochs."""
    batch_size: int = Field(8, ge=1, le=65_536, json_schema_extra=_chosen_by_the_server)
    """Rows (for GRPO, prompts) in a step, across all GPUs, split up to fit in memory. Default: by model and data."""
    learning_rate: float | None = Field(None, gt=0, le=1)
    """The peak rate of AdamW. Default: by the method, the tuning type and the model's size."""
    scheduler: Literal["linear", "cosine", "constant"] = "linear"
    """How the learning rate falls after the warm-up."""
    warmup_steps: int = Field(0, ge=0, le=100_000_000, title="Warm-up steps")
    """Steps over which the learning rate rises from zero."""
    weight_decay: float = Field(0, ge=0, le=10)
    """AdamW's, on every trained weight but biases and norms."""
    max_grad_norm: float = Field(1, ge=0, le=1e6, title="Gradient clipping")
    """A gradient with a larger norm is scaled down to this; 0 turns that off."""
    precision: Precision | None = None
    """Of the arithmetic. Default: bf16, except on a CPU that has no instructions for it."""
    optimizer: Annotated[Optimizer, lower_case] | None = None
    """For full tuning, `adamw_8bit` takes a third of the memory, with bf16 weights. Default: `adamw` where it fits."""
    compile: bool | None = Field(None, title="Compile the layers")
    """Quicker steps, after a minute or two of compiling. Default: on a GPU, for a job long enough to gain."""
    max_tokens: int = Field(LONGEST_ROW, ge=8, le=LONGEST_ROW, title="Longest row, in tokens")
    """Longer rows are left out, and plain text is split. The default falls to what the context and memory allow."""
    image_size: int | None = Field(None, ge=64, le=16_384, title="Image size, in pixels")
    """Larger images are scaled down to a square's worth of this side. Default: what the data needs, up to 2,048."""
    template_options: TemplateOptions | None = None
    """For the chat template, such as `{"enable_thinking": false}`. The result keeps them, in chat and in exports."""
    pad_tokens: int | None = Field(None, ge=8, le=LONGEST_ROW, title="Pad rows to, in tokens")
    """For devices that need fixed shapes. It is slower, and changes the result only by rounding. Default: none."""
    token_budget: int | None = Field(None, ge=1, le=LONGEST_ROW, title="Tokens in one pass")
    """Less takes less memory, and changes the result only by rounding. Default: chosen from the free memory."""
    logging_steps: int = Field(1, ge=1, le=100_000_000, title="Steps between metrics")
    """Each entry then holds the mean of the steps since the one before."""
    save_steps: int | None = Field(None, ge=1, le=100_000_000, title="Steps between checkpoints")
    """Default: a checkpoint every 10 minutes."""
    keep_checkpoints: int = Field(2, ge=1, le=1000, title="Checkpoints kept")
    """Older checkpoints are deleted from storage, except the best one of a job that stops early."""
    keep_epochs: int = Field(0, ge=0, le=1000, title="Epochs kept")
    """Also keep a checkpoint from the end of each of the job's last this many epochs."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Decides the adapter's first weights, the order of the data and GRPO's sampling."""
    shuffle: bool = True
    """Take the rows in a new random order each epoch."""

    @property
    def own_max_tokens(self) -> int | None:
        """None for the default, which stays a number because the API promises one."""
        return None if self.max_tokens == LONGEST_ROW else self.max_tokens


class Evaluation(Settings):
    fraction: float | None = Field(None, ge=0, le=0.5, title="Share held out")
    """Of the rows, to compare the base and the tuned model on; 0 turns this off. Default: by the job's size."""
    dataset: DatasetRef | None = Field(None, title="Evaluation data")
    """A dataset to evaluate on, in place of a held-out share."""
    metrics: list[Reward] | None = Field(None, max_length=16)
    """Rewards whose weighted sum the verdict follows; `[]` keeps the loss. Default: chosen from the data."""
    baseline_prompt: str | None = Field(None, min_length=1, max_length=20_000, title="Prompt for the base model")
    """The tuned model must also beat the base model with this in front. Default: made from the training rows."""
    steps: int | None = Field(None, ge=1, le=100_000_000, title="Steps between evaluations")
    """Also evaluate during training, on half of the evaluation rows. The verdict then has the other half."""
    patience: int | None = Field(None, ge=1, le=1000, title="Early stopping patience")
    """Stop after this many evaluations in a row without a new best score. The result is the best checkpoint."""
    validation_rows: int | None = Field(None, ge=1, le=1000)
    """Hold out this many more rows for those evaluations, and leave the verdict its own. A sweep chooses on them."""
    samples: int = Field(3, ge=0, le=32, title="Sample replies")
    """How many evaluation prompts both models answer, to be shown side by side."""
    sample_tokens: int = Field(128, ge=1, le=32_768, title="Longest sample, in tokens")
    """For free text. A task that is scored, and GRPO, allow as many as their replies need."""


class JobSpec(Settings):
    name: Name | None = None
    """Default: the model's and the data's names."""
    method: Annotated[Method, lower_case] | None = None
    """Default: the method that the data suits, where there is only one."""
    model: Name
    """A template, a Hugging Face model id, or a model folder on the workers."""
    start_from: Name | None = None
    """The id of a checkpoint, or of a job for its result, to go on from. `model` must be that job's model."""
    datasets: list[DatasetRef] = Field(min_length=1, max_length=64)
    """Dataset ids, built-in names or Hugging Face datasets to train on. Their rows are mixed."""
    resources: Resources = Resources()
    tuning: Tuning = Tuning()
    training: Training = Training()
    evaluation: Evaluation = Evaluation()
    grpo: Grpo | None = None
    dpo: Dpo | None = None
    kto: Kto | None = None
    tracking: Tracking = Tracking()

    @model_validator(mode="after")
    def _settings_suit_the_method(self) -> Self:
        if len(given := [name for name in METHOD_SECTIONS if getattr(self, name)]) > 1:
            raise ValueError(f"A job has one method. Remove the {' settings or the '.join(given)} settings")
        if (section := self.implied_method) and self.method not in (None, section):
            fix = f"Remove them, or set method to {section}"
            raise ValueError(f"The {section} settings have no effect on {self.method}. {fix}")
        if self.environment is None:
            refuse_episodes(self.evaluation.metrics, "evaluation.metrics", "The job has no grpo.environment.")
        return self

    @property
    def environment(self) -> Environment | None:
        return self.grpo.environment if self.grpo else None

    @property
    def implied_method(self) -> Method | None:
        return next((name for name in METHOD_SECTIONS if getattr(self, name)), None)

    @property
    def method_info(self) -> MethodInfo:
        """SFT's while the method is open."""
        return METHODS.get(self.method or "sft", METHODS["sft"])

    @property
    def needs_reference(self) -> bool:
        return any(section.needs_reference for name in METHOD_SECTIONS if (section := getattr(self, name)))

    @property
    def scoring_rewards(self) -> list[Reward]:
        """All that score its replies, in training or for the verdict."""
        return [*(self.grpo.rewards if self.grpo else []), *(self.evaluation.metrics or [])]

    @property
    def sequences_together(self) -> int:
        """How many of a row's sequences one pass must hold."""
        return len(self.method_info.replies) or 1

    @property
    def sampled_tokens(self) -> int:
        """The most that training adds to a row by sampling a reply."""
        return self.grpo.max_completion_tokens if self.grpo else 0

    def resolved(self, method: Method, defaults: dict[str, dict[str, Any]] | None = None) -> "JobSpec":
        """A copy with every default that depends on another setting filled in.

        `defaults` holds a model template's values by section. What the user set wins over them.
        """
        given = self.model_dump(exclude_unset=True, exclude_none=True)
        sections = {name: values | given.get(name, {}) for name, values in (defaults or {}).items()}
        spec = JobSpec.model_validate(given | sections | {"method": method})
        info = METHODS[method]
        rate = info.adapter_learning_rate if spec.tuning.is_adapter else info.full_learning_rate
        spec.training.learning_rate = spec.training.learning_rate or rate
        if spec.tuning.is_adapter:
            spec.tuning.alpha = spec.tuning.alpha or 2.0 * spec.tuning.rank
        if info.settings:
            setattr(spec, method, getattr(spec, method) or info.settings())
        return spec
