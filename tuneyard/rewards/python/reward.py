"""The `python` reward: what the user's own function returns."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from tuneyard.rewards.base import LARGEST_SCORE, LOAD_SECONDS, Progress, RewardFunction, Row
from tuneyard.rewards.process import ProcessLostError, RewardProcess, ScoreError, ZeroScoreError
from tuneyard.rewards.python.arguments import columns_of, trl_arguments, verl_arguments
from tuneyard.rewards.python.sandbox import launch_python
from tuneyard.rewards.reply import Reply
from tuneyard.rewards.samples import sample_of
from tuneyard.spec.dataset import ORIGINAL
from tuneyard.spec.rewards import PythonReward

# Only the function's own process parses the source. A wrong guess here costs a second copy of each row.
_MAY_READ_THE_FILES_COLUMNS = re.compile(r"\b(?:completions|completion_ids|prompts|solution_str|compute_score|trl)\b")


class Python(RewardFunction):
    process: RewardProcess

    def __init__(self, settings: PythonReward, *, only_check: bool = False) -> None:
        setup = settings.source, settings.function, only_check
        self.process = RewardProcess(launch_python, setup, cpu_seconds=settings.seconds, load_seconds=LOAD_SECONDS)
        self._source = settings.source
        self._columns: dict[str, None] = {}
        self._progress = Progress()

    @cached_property
    def _style(self) -> str:
        return str(self.process.call())

    def needs(self) -> list[str]:
        return ["item"] if _MAY_READ_THE_FILES_COLUMNS.search(self._source) else []

    def takes_groups(self) -> bool:
        with suppress(ScoreError):  # Scoring will give it again.
            return self._style == "trl"
        return False

    def begin_batch(self, pairs: Sequence[tuple[Row, Reply]], progress: Progress) -> None:
        self._columns = self._columns | {name: None for row, _ in pairs for name in columns_of(row)}
        self._progress = progress

    def score(self, row: Row, reply: Reply) -> float | None:
        if self._style == "trl":
            return self.score_group(row, [reply])[0]
        if self._style == "verl":
            return self._call(verl_arguments(row, reply))
        return self._call(reply.whole, {name: value for name, value in row.items() if name != ORIGINAL})

    def score_group(self, row: Row, replies: Sequence[Reply]) -> list[float | None]:
        if self._style != "trl":
            return super().score_group(row, replies)
        lists = trl_arguments(row, replies, self._columns, self._source)
        values = self.process.call(lists, self._progress._asdict(), replies=len(replies))
        if not isinstance(values, list) or len(values) != len(replies):
            raise ScoreError("The function returned no score for each completion.")
        return [None if value is None else usable_score(value) for value in values]

    def _call(self, *arguments: object) -> float:
        return usable_score(self.process.call(*arguments))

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


def usable_score(value: object) -> float:
    if not isinstance(value, float) or not abs(value) <= LARGEST_SCORE:
        raise ScoreError(f"The function returned {value!r:.80}. Return a number within ±{LARGEST_SCORE:,.0f}.")
    return value
