"""A sweep: what a user asks for, and what the API answers with."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidatorFunctionWrapHandler, WrapValidator, field_validator, model_validator

from tuneyard.common.schema import Message, Settings, is_storable
from tuneyard.spec.api import WorkError
from tuneyard.spec.events import RoundScored
from tuneyard.spec.fields import Name
from tuneyard.spec.job import JobSpec
from tuneyard.spec.replies import Growing

MOST_TRIALS = 32
_MOST_CHOICES = 32


class Range(Settings):
    min: float
    max: float
    log: bool = False
    """Spread the trials evenly over the orders of magnitude, as suits a learning rate."""

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.min >= self.max:
            raise ValueError("min is not below max. Swap them, or give a list with one value")
        if self.log and self.min <= 0:
            raise ValueError("A log scale cannot reach 0. Raise min, or leave log out")
        return self


def _list_or_range(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    """Left to pydantic, a mistake would be reported once for each member of the union."""
    if isinstance(value, dict | Range):
        return Range.model_validate(value)
    if not (isinstance(value, list) and 1 <= len(value) <= _MOST_CHOICES):
        raise ValueError(f"Give a list of 1 to {_MOST_CHOICES} values, or a range as {{min: 1, max: 9}}")
    for part in (part for item in value for part in (item if isinstance(item, list) else [item])):
        if isinstance(part, list | dict):
            raise ValueError("The values are nested too deeply. Give each as a number, a word or a list of words")
        if isinstance(part, str) and not is_storable(part):
            raise ValueError("A value holds a NUL or half of a surrogate pair. Remove it")
    return value


def _id_or_spec(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    return handler(value) if isinstance(value, str) else JobSpec.model_validate(value)


Values = Annotated[
    Annotated[list[Any], Field(min_length=1, max_length=_MOST_CHOICES)] | Range, WrapValidator(_list_or_range)
]


class SweepSpec(Settings):
    job: Annotated[JobSpec | Name, WrapValidator(_id_or_spec)]
    """The settings to start from, or the id of a job that has them. They are the first trial."""
    trials: int = Field(8, ge=2, le=MOST_TRIALS)
    """There are fewer if `search` has fewer combinations."""
    search: dict[str, Values] | None = Field(None, min_length=1, max_length=16)
    """By a setting's path, such as `training.learning_rate`. Default: a few settings, around the job's own values."""

    @field_validator("search", mode="before")
    @classmethod
    def _has_plain_paths(cls, search: Any) -> Any:
        if isinstance(search, dict) and not all(is_storable(str(path)) for path in search):
            raise ValueError("A setting's path holds a NUL or half of a surrogate pair. Remove it")
        return search


class SweepTrial(Message):
    number: int
    """From 1, which has the job's own settings."""
    job: str | None
    """Null once that job has been deleted."""
    status: Growing[Literal["queued", "running", "paused", "waiting", "stopped", "succeeded", "failed", "cancelled"]]
    """It is `waiting` for the others to end a round, and `stopped` if they did better."""
    settings: dict[str, Any]
    """Those that are searched, by path."""
    score: float | None
    """The last of `scores`. Two trials' scores compare only within a round."""
    scores: list[RoundScored]
    step: int
    total_steps: int | None
    error: WorkError | None


class Effect(Message):
    """What the first round shows of one setting."""

    setting: str
    share: float
    """How much of the trials' order it accounts for by itself, from 0 to 1."""
    is_clear: bool
    """Chance alone would show this much, for any of the settings, in under 5% of sweeps."""
    finding: str


class Sweep(Message):
    id: str
    name: str
    status: Growing[Literal["validating", "running", "succeeded", "failed", "cancelled"]]
    summary: str
    """Where it stands or what it found, in plain words."""
    from_job: str | None
    """The job that it was started from."""
    best_job: str | None
    """The one trial that was trained to its end, and has a result and a verdict."""
    search: dict[str, Any] | None
    """The default is filled in once the data has been checked."""
    metric: str | None
    round: int
    rounds: int
    trials: list[SweepTrial]
    effects: list[Effect]
    gpu_hours: float
    """What its trials have been charged so far."""
    error: WorkError | None
    created_at: datetime
    ended_at: datetime | None


def value_text(value: Any) -> str:
    """A searched setting's value, for a table."""
    if isinstance(value, list):
        return ", ".join(value)
    if isinstance(value, float):
        return f"{value:g}"
    return "–" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
