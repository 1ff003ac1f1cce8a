"""Scores replies with a job's rewards, from any thread."""

from typing import Any, Self

from tuneyard.rewards.math_reward import CPU_SECONDS, MathReward
from tuneyard.spec.rewards import Reward


class Scorer:
    """Entering it starts the rewards' processes early. Otherwise they start when first needed."""

    def __init__(self, rewards: list[Reward], *, cpu_seconds: float = CPU_SECONDS) -> None:
        by_type = {"math": MathReward(cpu_seconds)}
        self._rewards = [by_type[reward.type] for reward in rewards]

    def __enter__(self) -> Self:
        for reward in self._rewards:
            reward.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for reward in self._rewards:
            reward.close()

    def score(self, rows: list[dict[str, Any]], replies: list[str]) -> list[list[float | None]]:
        """For each reply and its row, each reward's unweighted score.

        None is not a wrong answer: the reward failed, ran out of time, or cannot read the row's answer.
        """
        return [
            [reward.score(row, reply) for reward in self._rewards] for row, reply in zip(rows, replies, strict=True)
        ]

    def unreadable(self, rows: list[dict[str, Any]]) -> list[bool]:
        """Whether each row lacks an answer that the rewards can check replies against."""
        return [not all(reward.can_read(row) for reward in self._rewards) for row in rows]
