"""The `python` reward: what the user's own function returns."""

from tuneyard.rewards.base import LARGEST_SCORE, LOAD_SECONDS, RewardFunction, Row
from tuneyard.rewards.process import ProcessLostError, RewardProcess, ScoreError, ZeroScoreError
from tuneyard.rewards.reply import Reply
from tuneyard.rewards.samples import sample_of
from tuneyard.rewards.sandbox import launch_python
from tuneyard.spec.dataset import ORIGINAL
from tuneyard.spec.rewards import PythonReward


class Python(RewardFunction):
    process: RewardProcess

    def __init__(self, settings: PythonReward, *, only_check: bool = False) -> None:
        setup = settings.source, settings.function, only_check
        self.process = RewardProcess(launch_python, setup, cpu_seconds=settings.seconds, load_seconds=LOAD_SECONDS)

    def score(self, row: Row, reply: Reply) -> float:
        return self._call(reply.whole, row)

    def _call(self, *arguments: object) -> float:
        value = self.process.call(*arguments)
        if not isinstance(value, float) or not abs(value) <= LARGEST_SCORE:
            raise ScoreError(f"The function returned {value!r:.80}. Return a number within ±{LARGEST_SCORE:,.0f}.")
        return value

    def recover(self) -> None:
        """A reply may have left it in a state in which every later one fails too."""
        self.process.close()
        self.process.start()


class PythonGrader(Python):
    """Written for OpenAI, where a function may leave a malformed reply to raise."""

    def needs(self) -> list[str]:
        return ["item"]

    def score(self, row: Row, reply: Reply) -> float:
        self.process.wait_until_loaded()
        try:
            return self._call(sample_of(reply), row[ORIGINAL])
        except ProcessLostError:
            raise
        except ScoreError as error:
            raise ZeroScoreError(f"{str(error).removesuffix('.')}. The reply scores 0.") from None

    def why_unreadable(self, row: Row) -> str | None:
        return None if ORIGINAL in row else "the row was read without `keep_original`, so a grader has no item."
