"""What every type of reward can do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from tuneyard.rewards.process import RewardProcess
from tuneyard.rewards.reply import Reply

Row = dict[str, Any]

CPU_SECONDS = 5.0
LOAD_SECONDS = 30.0
# Weighted, summed and squared for a group's deviation, a score must still fit in fp32.
LARGEST_SCORE = 1e9


class Progress(NamedTuple):
    """Named as in TRL's `trainer_state`."""

    global_step: int = 0
    max_steps: int = 1


class Explained(float):
    """A score with its reason."""

    reason: str

    def __new__(cls, score: float, reason: str) -> Self:
        explained = super().__new__(cls, score)
        explained.reason = reason
        return explained


class RewardFunction(ABC):
    """Creating one starts no process: `start` does."""

    process: RewardProcess | None = None
    at_a_time = 1
    """How many replies it may score side by side."""

    @abstractmethod
    def score(self, row: Row, reply: Reply) -> float | None:
        """Scores a reply to a readable row. None if the reward does not apply, and `ScoreError` if it cannot tell."""

    def score_group(self, row: Row, replies: Sequence[Reply]) -> list[float | None]:
        return [self.score(row, reply) for reply in replies]

    def takes_groups(self) -> bool:
        """Whether it must see a row's replies together, repeats and all."""
        return False

    def begin_batch(self, pairs: Sequence[tuple[Row, Reply]], progress: Progress) -> None:  # noqa: B027
        pass

    def needs(self) -> list[str]:
        """What `why_unreadable` looks for in a row."""
        return []

    def why_unreadable(self, row: Row) -> str | None:
        return None

    def start(self) -> None:
        """Raises if it could score no reply at all."""
        if self.process:
            self.process.wait_until_loaded()

    def recover(self) -> None:  # noqa: B027
        """Called after a batch in which it failed."""

    def close(self) -> None:
        if self.process:
            self.process.close()


def storable(said: object) -> str:
    """It may quote a reply or a user's exception, and neither JSON nor PostgreSQL takes every character."""
    return str(said).replace("\0", "\\0").encode(errors="backslashreplace").decode()
