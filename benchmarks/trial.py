"""One run of one trainer in a process of its own: what it is asked to do, and what it reports."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from tuneyard.spec.job import JobSpec


class Trial(BaseModel):
    side: Literal["ours", "stock", "stock_images", "spdl_recipe"]
    """A module of `benchmarks.sides`."""
    setting: str
    spec: JobSpec
    model: Path
    rows: Path
    tokens: Path
    images: Path | None = None
    cpu: bool
    only_start: bool = False
    """For stock TRL: exit as step 1 begins."""
    has_own_reward: bool = False
    """The spec's environment or its exact match, in place of `workloads.text_reward`."""
    held_out: tuple[Path, Path] | None = None
    """Rows and their tokens. They are scored every `evaluation.steps`, and training ends once they reach `mark`."""
    mark: float = 1


class TimedStep(BaseModel):
    seconds: float
    tokens: int
    """Without padding, and with a shared prefix counted for each sequence."""
    loss: float
    ended_at: float
    """Unix seconds."""
    saved_share: float = 0
    reply_tokens: float | None = None
    signal_share: float | None = None
    data_wait_share: float | None = None


class Outcome(BaseModel):
    steps: list[TimedStep]
    peak_bytes: int
    first_step_at: float
    """Unix seconds."""
    held_out_reward: float = 0
    warnings: list[str] = []
    """Ours says so where it has given up a fast path."""


def read_trial(folder: Path) -> Trial:
    return Trial.model_validate_json((folder / "trial.json").read_bytes())


def write_outcome(folder: Path, outcome: Outcome) -> None:
    (folder / "outcome.json").write_text(outcome.model_dump_json())
