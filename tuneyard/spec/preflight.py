"""What a job's data looks like to its model, worked out before a GPU is taken."""

from pydantic import JsonValue

from tuneyard.common.schema import Message
from tuneyard.spec.dataset import Problem
from tuneyard.spec.job import Optimizer, Strategy
from tuneyard.spec.replies import Growing


class PreflightProblem(Problem):
    dataset: str | None = None
    """The name of the dataset that `line` is in."""


class LengthBin(Message):
    up_to: int
    rows: int


class Preflight(Message):
    sampled: bool = False
    """True when the figures are scaled up from a sample of the rows."""
    rows: int = 0
    train_rows: int = 0
    evaluation_rows: int = 0
    left_out_rows: int = 0
    """Rows that cannot be trained on, each explained in `problems`."""
    truncated_rows: int = 0
    """Above 0 only in jobs of release 0.1.0, which cut long rows."""
    duplicate_rows: int = 0
    overlapping_rows: int = 0
    """Evaluation rows that are left out because their prompt is trained on, here or in the starting weights."""
    tokens: int = 0
    """In one pass over the training rows. For GRPO, the prompts alone."""
    trained_tokens: int = 0
    image_tokens: int = 0
    """Of `tokens`, those that stand for images."""
    longest_row: int = 0
    """In tokens, of the rows that are used."""
    max_tokens: int | None = None
    """The length limit: the job's own, or the model's context, or what fits in memory."""
    lengths: list[LengthBin] = []
    """A histogram of row lengths in tokens, with the rows that are too long."""
    steps: int = 0
    chosen: dict[str, float] = {}
    """By dotted path, the settings that were left out and have been chosen for this data."""
    strategy: Growing[Strategy] | None = None
    """How several GPUs share the work: the job's own choice, or else the quickest that fits."""
    optimizer: Growing[Optimizer] | None = None
    """The job's own choice, or else `adamw` where that fits."""
    template_options: dict[str, JsonValue] | None = None
    """The job's own, and thinking turned on where every row has reasoning."""
    memory_gib: float | None = None
    """Estimated need on each GPU. The trainer uses more where there is room."""
    seconds: float | None = None
    """Estimated from earlier jobs on the same GPU type."""
    problems: list[PreflightProblem] = []
    """Any of level `error` refuses the job."""

    @property
    def errors(self) -> list[PreflightProblem]:
        return [problem for problem in self.problems if problem.level == "error"]


class TokenSpan(Message):
    text: str
    trained: bool
    special: bool
    cut: bool
    """Past the length limit, so that the row is left out."""
    image: str | None = None
    """The hash of the image whose tokens this span stands for."""
    tokens: int = 1
    """How many, for an image."""


class TokenView(Message):
    """One row as the model sees it. Some templates need a sequence for each reply."""

    sequences: list[list[TokenSpan]] = []
    problems: list[Problem] = []
