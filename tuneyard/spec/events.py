"""What a trainer and its supervisor report while an attempt runs."""

import time
from typing import Annotated, Literal

from pydantic import Field, FiniteFloat

from tuneyard.common.schema import Message
from tuneyard.spec.environment import Turn
from tuneyard.spec.evaluation import EvaluatedRow, Findings
from tuneyard.spec.gguf import QuantizedScore
from tuneyard.spec.members import MOST_MACHINES
from tuneyard.spec.methods import Metric
from tuneyard.spec.replies import Growing
from tuneyard.spec.verdict import Advice, Prediction, TaskScore, Verdict

PhaseName = Literal[
    "downloading_model",
    "downloading_data",
    "loading",
    "training",
    "serving",
    "saving",
    "scoring",
    "evaluating",
    "uploading",
]


class Phase(Message):
    type: Literal["phase"] = "phase"
    phase: PhaseName


class Log(Message):
    type: Literal["log"] = "log"
    level: Literal["output", "info", "warning", "error"] = "info"
    """`output` is a line that a library printed."""
    message: str


class Plan(Message):
    """Sent once, before the attempt's first step."""

    type: Literal["plan"] = "plan"
    first_step: int = Field(ge=1, lt=2**31)
    """1, or one more than the step of the checkpoint that training continues from."""
    total_steps: int = Field(ge=0, lt=2**31)


class Step(Message):
    type: Literal["step"] = "step"
    step: int = Field(ge=0, lt=2**31)
    metrics: dict[str, FiniteFloat]
    """Always `loss`, `learning_rate`, `grad_norm`, `epoch`, `seconds`, `tokens`, `tokens_per_second`,
    `samples_per_second`, `saved_share` and `data_wait_share`.
    GRPO adds `reward`, `reward_std`, `reply_tokens`, `cut_off_share`, `signal_share` and `scorer_error_share`,
    `reward/NAME` and `scorer_error_share/NAME` for each reward, `kl` with a KL weight, and `sampler_gap` with vLLM.
    DPO adds `accuracy`, `margin`, `chosen_reward` and `rejected_reward`. KTO adds `kl`, and those of the four for
    which the step has rows. A job on several machines adds `machine_speed/N`, as a share of the quickest one's."""


class RolloutReply(Message):
    text: str
    tokens: int
    cut_off: bool
    reward: FiniteFloat | None
    """The weighted sum. None where a scorer failed."""
    scores: dict[str, FiniteFloat | None]
    """Unweighted, by reward name."""
    errors: dict[str, str] = {}
    """Why a scorer failed, by reward name."""
    reasons: dict[str, str] = {}
    """Why a reward gave its score, such as the test that failed."""
    turns: list[Turn] = []
    """Of an episode. `text` is then the model's last."""


class RolloutGroup(Message):
    prompt: str
    images: list[str] = []
    """The hashes of the prompt's images."""
    expected: str | None = None
    replies: list[RolloutReply]


class Rollouts(Message):
    """Some of a GRPO step's groups, for a person to read."""

    type: Literal["rollouts"] = "rollouts"
    step: int = Field(ge=0, lt=2**31)
    groups: list[RolloutGroup]


class Machine(Message):
    """What the attempt's machine is doing, every few seconds."""

    type: Literal["machine"] = "machine"
    machine: int = Field(1, ge=1, le=MOST_MACHINES)
    host: dict[str, FiniteFloat]
    """`cpu_percent`, `ram_gib`, `disk_read_mib_s`, `disk_write_mib_s`, `network_in_mib_s` and `network_out_mib_s`."""
    gpus: list[dict[str, FiniteFloat]] = []
    """The attempt's own: `utilization_percent`, `clock_mhz`, `memory_gib`, `power_watts` and `temperature_celsius`."""


class Progress(Message):
    """How far an export or a generation has come."""

    type: Literal["progress"] = "progress"
    share: float = Field(ge=0, le=1)
    doing: str


class Exported(Message):
    type: Literal["exported"] = "exported"
    difference: FiniteFloat
    """Mean difference in a token's log-probability, between the export loaded afresh and its checkpoints."""
    hub_url: str | None = None
    score: QuantizedScore | None = None
    notes: list[str] = []


class CheckpointSaved(Message):
    """The checkpoint's folder is complete, and the trainer will not touch it again."""

    type: Literal["checkpoint_saved"] = "checkpoint_saved"
    step: int
    best_step: int | None = None
    """With early stopping: the checkpoint that has scored best so far. It must be stored, and kept."""
    keeps_epoch: bool = False
    """No later checkpoint takes its place: it ends an epoch that `training.keep_epochs` asks for, or holds replies."""
    seconds: float = 0
    """How long saving took."""


class Sample(Message):
    prompt: str
    images: list[str] = []
    """The hashes of the prompt's images."""
    expected: str | None = None
    base: str
    tuned: str


class Scored(Message):
    """An evaluation during training, on rows that the verdict does not use. Step 0 is the base model."""

    type: Literal["score"] = "score"
    step: int = Field(ge=0, lt=2**31)
    metric: Metric
    value: FiniteFloat
    rows: int


class RoundScored(Message):
    """A trial of a sweep at the end of a round, on rows that the verdict does not use."""

    type: Literal["round_score"] = "round_score"
    round: int = Field(ge=1, lt=2**15)
    step: int = Field(ge=0, lt=2**31)
    metric: str = Field(max_length=200)
    """The task's where the job has one, and otherwise the method's own."""
    lower_is_better: bool = False
    value: FiniteFloat
    loss: FiniteFloat | None = None
    """Beside a task's score in SFT. It decides between equal scores."""
    rows: int


class Evaluated(Message):
    """The verdict. The base model is the one that the job started with."""

    type: Literal["evaluation"] = "evaluation"
    metric: Growing[Metric]
    """The method's own, which `rows`, `base`, `tuned` and `interval` are of."""
    verdict: Growing[Verdict] = "too_few_rows"
    """It follows `task` where there is one, and otherwise `interval`."""
    task: TaskScore | None = None
    """None where nothing scores the replies, as for free text."""
    advice: Advice | None = None
    step: int = 0
    """Of the weights that were judged, which are the result's."""
    rows: int
    base: FiniteFloat
    tuned: FiniteFloat
    interval: tuple[FiniteFloat, FiniteFloat] | None = None
    """The paired 95% confidence interval of tuned − base. None with too few rows."""
    replies: int = 0
    """How many prompts each model answered."""
    base_stopped: int = 0
    """How many of those replies the model ended by itself."""
    tuned_stopped: int = 0
    samples: list[Sample] = []


class Predictions(Message):
    """Some of the rows behind the `task` of the `Evaluated` that follows."""

    type: Literal["predictions"] = "predictions"
    rows: list[Prediction]


class EvaluatedRows(Message):
    """Some of the rows behind the `Compared` that follows."""

    type: Literal["evaluated_rows"] = "evaluated_rows"
    rows: list[EvaluatedRow]


class Compared(Message):
    """What an evaluation has found."""

    type: Literal["compared"] = "compared"
    findings: Findings


class EarlyStop(Message):
    """The job will succeed without taking all of its planned steps."""

    type: Literal["early_stop"] = "early_stop"
    reason: str


class TrackerStarted(Message):
    type: Literal["tracker"] = "tracker"
    tracker: Literal["wandb", "swanlab", "mlflow"]
    url: str | None = None


class PassLayout(Message):
    """How a step is split into passes. A resumed job keeps it, since another split rounds differently."""

    token_budget: int = Field(ge=1)
    checkpoint_activations: bool = False
    checkpoint_every: int = Field(1, ge=1)
    """With checkpointing, one layer in this many is run again going back. The others keep their activations."""
    offload_activations: bool = False
    """With checkpointing, the layers' inputs wait in the machine's memory."""


class Failure(Message):
    code: str
    message: str
    """What happened, and what to do."""
    traceback: str | None = None
    retry: bool = False
    """Whether another attempt with the same settings could succeed."""
    next_layout: PassLayout | None = None
    """For the next attempt, after several ranks ran out of memory."""
    unusable_step: int | None = None
    """The step of the checkpoint that could not be loaded. The next attempt falls back to the one before."""


DISK_FULL = Failure(
    code="disk_full",
    message="The worker's disk is full. Ask its operator to free space in its home or scratch folder.",
    retry=True,
)


class Ended(Message):
    """The trainer's last event. `stopped` means that it was asked to stop, and has saved what it learned."""

    type: Literal["ended"] = "ended"
    outcome: Literal["succeeded", "stopped", "failed"]
    step: int = 0
    failure: Failure | None = None


EventBody = (
    Phase
    | Log
    | Plan
    | Step
    | Rollouts
    | Machine
    | CheckpointSaved
    | Scored
    | RoundScored
    | EarlyStop
    | Predictions
    | Evaluated
    | EvaluatedRows
    | Compared
    | TrackerStarted
    | Progress
    | Exported
    | Ended
)


class Event(Message):
    number: int
    """Counts from 1 without gaps, so that a receiver can drop what it has already seen."""
    time: FiniteFloat = Field(default_factory=time.time)
    """Unix seconds on the sender's clock."""
    body: Annotated[EventBody, Field(discriminator="type")]
