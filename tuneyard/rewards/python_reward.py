"""The `python` reward: what the user's own function returns."""

from tuneyard.rewards.base import LOAD_SECONDS, RewardFunction, Row
from tuneyard.rewards.process import RewardProcess, ScoreError
from tuneyard.rewards.reply import Reply
from tuneyard.rewards.sandbox import launch_python
from tuneyard.spec.rewards import PythonReward

# Weighted, summed and squared for a group's deviation, a score must still fit in fp32.
LARGEST_SCORE = 1e9


class Python(RewardFunction):
    process: RewardProcess

    def __init__(self, settings: PythonReward, *, only_check: bool = False) -> None:
        setup = settings.source, only_check
        self.process = RewardProcess(launch_python, setup, cpu_seconds=settings.seconds, load_seconds=LOAD_SECONDS)

    def score(self, row: Row, reply: Reply) -> float:
        value = self.process.call(reply.whole, row)
        if not isinstance(value, float) or not abs(value) <= LARGEST_SCORE:
            raise ScoreError(f"The function returned {value!r:.80}. Return a number within ±{LARGEST_SCORE:,.0f}.")
        return value

    def recover(self) -> None:
        """A reply may have left it in a state in which every later one fails too."""
        self.process.close()
        self.process.start()
