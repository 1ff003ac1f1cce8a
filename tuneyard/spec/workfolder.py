"""The folder through which a supervisor, or a person, talks to the trainer."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tuneyard.common.addresses import AddressPolicy
from tuneyard.common.schema import Message
from tuneyard.spec.events import PassLayout
from tuneyard.spec.job import JobSpec
from tuneyard.spec.judges import LocalJudge

# When this variable is set, the trainer treats the end of its standard input as its supervisor's death.
SUPERVISED_VARIABLE = "TUNEYARD_SUPERVISED"
# When this variable is set, each machine of the job has a work folder of its own.
OWN_FOLDERS_VARIABLE = "TUNEYARD_OWN_FOLDERS"
# A folder that outlasts the work folder, for the runs of trackers that are offline.
OFFLINE_RUNS_VARIABLE = "TUNEYARD_OFFLINE_RUNS"


class Round(Message):
    """How far a trial of a sweep trains before it is scored."""

    number: int
    share: float
    """Of the job's steps. Below 1, the trainer saves a checkpoint there and stops."""

    @property
    def is_last(self) -> bool:
        return self.share >= 1


class TrainerTask(Message):
    version: Literal[1] = 1
    kind: Literal["train"] = "train"
    job_id: str
    spec: JobSpec
    """Resolved: see `JobSpec.resolved`."""
    model_path: Path
    """A local folder with the base model's weights and tokenizer."""
    model_revision: str | None = None
    """The hub commit of `common.model_files`; empty for an operator's folder."""
    base_weights: str | None = None
    """A fully tuned checkpoint or result whose weights replace the base model's, relative to the work folder."""
    start_adapter: str | None = None
    """An adapter to go on training, or for `full` to merge in first, relative to the work folder."""
    train_files: list[str]
    """Token files, relative to the work folder."""
    evaluation_file: str | None = None
    image_files: list[str] = []
    """The images of their rows, relative to the work folder."""
    resume_step: int | None = None
    """Continue from `WorkFolder.checkpoint(resume_step)`."""
    best_step: int | None = None
    """That checkpoint's `CheckpointSaved.best_step`, if its weights are at `WorkFolder.checkpoint(best_step)`."""
    round: Round | None = None
    judges: dict[str, LocalJudge] = {}
    """By the names that the rewards give them."""
    policy: AddressPolicy = AddressPolicy()
    """Where a judge's or an environment's URL may lead."""
    layout: PassLayout | None = None
    """Overrides the checkpoint's layout, or the one that the trainer would choose."""
    cpu: bool = False
    """Train on the CPU even where there is an accelerator."""
    stall_seconds: float | None = None
    """The least time without progress that counts as a stall. With it, each rank writes a `TrainerHeartbeat`."""
    seconds_left: float | None = None
    """Of `resources.max_hours`, when the trainer starts."""


class TrainerHeartbeat(Message):
    """A rank's sign of life, which a thread of its own writes anew every few seconds."""

    beat: int
    step: int | None = None
    """The step that it is taking. None while it loads, compiles, scores, saves or evaluates."""
    progress: int = 0
    """Changes whenever that step gets further."""
    slowest_step_seconds: float | None = None
    """The slowest of the recent steps. None during the attempt's first step."""
    stacks: str


@dataclass(frozen=True)
class WorkFolder:
    root: Path

    @property
    def task(self) -> Path:
        return self.root / "task.json"

    @property
    def events(self) -> Path:
        """One JSON `Event` a line, appended by the first of the ranks that use this folder."""
        return self.root / "events.jsonl"

    @property
    def stop_request(self) -> Path:
        """Once this file exists, the trainer finishes its step, saves a checkpoint and exits."""
        return self.root / "stop"

    @property
    def rank_failure(self) -> Path:
        """Where a later rank leaves its `Ended`, for the first rank to report."""
        return self.root / "rank-failure.json"

    @property
    def heartbeats(self) -> Path:
        return self.root / "heartbeats"

    def heartbeat(self, rank: int) -> Path:
        return self.heartbeats / f"{rank}.json"

    def stuck_stacks(self, rank: int) -> Path:
        """Where Python dumps a rank's stacks when one thread keeps all others, and so the heartbeat, from running."""
        return self.heartbeats / f"{rank}.stuck"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"checkpoint-{step}"

    @property
    def result(self) -> Path:
        """The adapter or the model, and its tokenizer, with no optimizer state."""
        return self.root / "result"
