"""How well the models do a job's task, and what each of them replied."""

from typing import Any, Literal

from pydantic import Field, FiniteFloat

from tuneyard.common.schema import Message
from tuneyard.spec.environment import Turn
from tuneyard.spec.replies import Growing

TaskKind = Literal["labels", "json", "tools", "math", "rewards"]
Side = Literal["base", "prompted_base", "tuned"]
SIDE_NAMES: dict[Side, str] = {"base": "Base", "prompted_base": "Base with a prompt", "tuned": "Tuned"}
Verdict = Literal["better", "worse", "no_clear_change", "too_few_rows"]
Change = Literal["fixed", "broken", "same"]
Shown = Literal["all", "fixed", "broken", "wrong"]
WIN_RATE = "win_rate"
"""The share of comparisons that a judge gave to a model: the base model's against the tuned one, and the reverse."""


class SideScores(Message):
    base: FiniteFloat
    prompted_base: FiniteFloat | None = None
    """The base model with the `baseline_prompt`. None where there is no such prompt."""
    tuned: FiniteFloat

    @property
    def baseline(self) -> float:
        return self.base if self.prompted_base is None else max(self.base, self.prompted_base)


class TaskScore(SideScores):
    """Mean scores of the likeliest replies to the held-out prompts. Higher is better."""

    kind: Growing[TaskKind]
    """What the training replies are, or `rewards` where the job's rewards or `evaluation.metrics` score them."""
    metric: str
    rows: int
    is_right_or_wrong: bool = False
    """Every reply scored 0 or 1."""
    interval: tuple[FiniteFloat, FiniteFloat] | None = None
    """The paired 95% confidence interval of tuned − the stronger of the two others. None with too few rows."""
    others: dict[str, SideScores] = {}
    """Further metrics, by name. The verdict does not depend on them."""
    baseline_prompt: str | None = None
    """What the prompted base model read in front of the first user message."""
    baseline_examples: int = 0
    """How many training rows followed that, as earlier turns."""

    @property
    def stronger(self) -> Side:
        return "prompted_base" if self.prompted_base == self.baseline else "base"


class Advice(Message):
    cause: str
    """The likely cause of a weak result, and what to try."""
    settings: dict[str, dict[str, Any]] = {}
    """The next job's changes, by section of the JobSpec, with None for a default. Empty if none would help."""


class PredictedReply(Message):
    text: str
    cut_off: bool = False
    label: str | None = None
    """For labels, the one that the reply gives, if any."""
    score: FiniteFloat | None
    """By the task's metric. None where a scorer failed, and the row then counts for no model."""
    scores: dict[str, FiniteFloat | None] = {}
    """Unweighted, by metric."""
    errors: dict[str, str] = {}
    """Why a scorer failed, by metric."""
    reasons: dict[str, str] = {}
    """Why a metric gave its score, such as a judge's reason."""
    turns: list[Turn] = []
    """Of an episode. `text` then has them all, each after its role or its tool in brackets."""


class Prediction(Message):
    number: int = Field(ge=1, lt=2**31)
    line: int
    """In its dataset's file."""
    prompt: str
    images: list[str] = []
    """The hashes of the prompt's images."""
    reference: str | None
    change: Growing[Change] = "same"
    """Whether the tuned model scored above or below the stronger baseline on this row."""
    base: PredictedReply
    prompted_base: PredictedReply | None = None
    tuned: PredictedReply

    @property
    def replies(self) -> dict[Side, PredictedReply]:
        return {side: reply for side in SIDE_NAMES if (reply := getattr(self, side))}
