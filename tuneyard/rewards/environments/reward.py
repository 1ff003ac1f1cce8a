"""The `environment` reward: what the environment gave the episode."""

from tuneyard.rewards.base import RewardFunction, Row
from tuneyard.rewards.process import ScoreError
from tuneyard.rewards.reply import Reply


class EnvironmentScore(RewardFunction):
    def needs(self) -> list[str]:
        """`reset` gets the file's own columns."""
        return ["environment", "item"]

    def score(self, row: Row, reply: Reply) -> float | None:
        if reply.episode is None:
            raise ScoreError("Only an episode has this reward. Try the environment itself.")
        return reply.episode.reward
