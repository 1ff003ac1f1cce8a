"""What a trainer and its supervisor report while an attempt runs."""

import time
from typing import Annotated, Literal

from pydantic import Field, FiniteFloat

from tuneyard.spec.base import Message

PhaseName = Literal["downloading_model", "downloading_data", "loading", "training", "saving", "evaluating", "uploading"]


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
    first_step: int
    """1, or one more than the step of the checkpoint that training continues from."""
    total_steps: int


class Step(Message):
    type: Literal["step"] = "step"
    step: int
    metrics: dict[str, FiniteFloat]
    """Always `loss`, `learning_rate`, `grad_norm`, `epoch`, `seconds`, `tokens`, `tokens_per_second`,
    `samples_per_second`, `saved_share` and `data_wait_share`.
    GRPO adds `reward`, `reward_std`, `reply_tokens`, `cut_off_share`, `signal_share` and `scorer_error_share`."""


class CheckpointSaved(Message):
    """The checkpoint's folder is complete, and the trainer will not touch it again."""

    type: Literal["checkpoint_saved"] = "checkpoint_saved"
    step: int


class Sample(Message):
    prompt: str
    expected: str | None = None
    base: str
    tuned: str


class Evaluated(Message):
    type: Literal["evaluation"] = "evaluation"
    metric: Literal["loss", "reward"]
    rows: int
    base: FiniteFloat
    tuned: FiniteFloat
    samples: list[Sample] = []


class TrackerStarted(Message):
    type: Literal["tracker"] = "tracker"
    tracker: Literal["wandb"]
    url: str | None = None


class PassLayout(Message):
    """How a step is split into passes. A resumed job keeps it, since another split rounds differently."""

    token_budget: int = Field(ge=1)
    checkpoint_activations: bool = False


class Failure(Message):
    code: str
    message: str
    """What happened, and what to do."""
    traceback: str | None = None
    retry: bool = False
    """Whether another attempt with the same settings could succeed."""
    next_layout: PassLayout | None = None
    """For the next attempt, after several ranks ran out of memory."""


class Ended(Message):
    """The trainer's last event. `stopped` means that it was asked to stop, and has saved what it learned."""

    type: Literal["ended"] = "ended"
    outcome: Literal["succeeded", "stopped", "failed"]
    step: int = 0
    failure: Failure | None = None


EventBody = Phase | Log | Plan | Step | CheckpointSaved | Evaluated | TrackerStarted | Ended


class Event(Message):
    number: int
    """Counts from 1 without gaps, so that a receiver can drop what it has already seen."""
    time: FiniteFloat = Field(default_factory=time.time)
    """Unix seconds on the sender's clock."""
    body: Annotated[EventBody, Field(discriminator="type")]
