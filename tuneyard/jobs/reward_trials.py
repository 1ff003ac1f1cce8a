"""Rewards on the server: checking a job's, and trying one on a row and a reply."""

import json
import math
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any

from django.conf import settings
from django.db import connection
from pydantic import Field, field_validator

from tuneyard.data.validate import validate
from tuneyard.rewards.reply import Reply
from tuneyard.rewards.scorer import CHECKED_SETTINGS, Scorer, check_reward
from tuneyard.spec.base import Message, Settings
from tuneyard.spec.dataset import ReadOptions
from tuneyard.spec.errors import UnavailableError
from tuneyard.spec.rewards import LengthReward, PythonReward, Reward, read_object

MOST_CHARACTERS = 500_000
MOST_SECONDS = 10.0
_CHARACTERS_PER_TOKEN = 4


class Trial(Settings):
    reward: Reward
    """One entry of `grpo.rewards`."""
    row: dict[str, Any] = {}
    """A row as it is in your file, or just the columns that the reward reads."""
    completion: str = Field(max_length=MOST_CHARACTERS)
    """The reply to score."""
    tokens: int | None = Field(None, ge=0, le=100_000_000)
    """The reply's length, for the `length` reward. Default: a guess from its characters."""
    cut_off: bool = False
    """Whether the reply was cut off, for the `length` reward."""

    @field_validator("row", mode="before")
    @classmethod
    def _read_row(cls, value: Any) -> dict[str, Any]:
        return read_object(value, '{"question": "What is 6 × 7?", "answer": "42"}', MOST_CHARACTERS)


class TrialResult(Message):
    score: float | None
    """Unweighted. Null if the scorer failed, which is not the same as a wrong answer."""
    error: str | None
    timed_out: bool
    row: dict[str, Any]
    """As the reward saw it."""
    notes: list[str]


class Slots:
    """Each use starts a process and holds a thread, so only a few run at once and only a few more may wait."""

    def __init__(self, running: int, waiting: int = 16, wait_seconds: float = 20) -> None:
        self._running, self._admitted = threading.Semaphore(running), threading.Semaphore(running + waiting)
        self._wait_seconds = wait_seconds

    @contextmanager
    def taken(self) -> Iterator[None]:
        with _acquired(self._admitted, 0):
            # Or waiting requests would use up the pool of connections.
            if not connection.in_atomic_block:
                connection.close()
            with _acquired(self._running, self._wait_seconds):
                yield


@contextmanager
def _acquired(semaphore: threading.Semaphore, wait_seconds: float) -> Iterator[None]:
    if not semaphore.acquire(timeout=wait_seconds):
        raise UnavailableError("The server is busy with other rewards. Try again in a moment.", code="busy")
    try:
        yield
    finally:
        semaphore.release()


# Apart, so that slow trials cannot keep jobs from being submitted.
_trials, _checks = Slots(settings.REWARD_TRIALS), Slots(settings.REWARD_TRIALS)


def require_runnable(rewards: list[Reward]) -> None:
    for place, reward in enumerate(rewards):
        if reward.type in CHECKED_SETTINGS:
            with _checks.taken():
                check_reward(reward, f"grpo.rewards.{place}")


def try_reward(trial: Trial) -> TrialResult:
    reward, tokens = trial.reward, trial.tokens
    with _trials.taken():
        check_reward(reward, "reward")
        row, notes = _as_trained_on(trial.row)
        if isinstance(reward, LengthReward) and tokens is None:
            tokens = math.ceil(len(trial.completion) / _CHARACTERS_PER_TOKEN)
            notes.append(f"The reply's length is guessed as {tokens:,} tokens. A job counts the model's own tokens.")
        if isinstance(reward, PythonReward) and reward.seconds > MOST_SECONDS:
            reward = reward.model_copy(update={"seconds": MOST_SECONDS})
            notes.append(f"A trial gets {MOST_SECONDS:g} s. A job gets the reward's own time limit.")
        with closing(Scorer([reward])) as scorer:
            (result,) = scorer.score([row], [Reply(trial.completion, tokens, trial.cut_off)])
    (name,) = scorer.names
    return TrialResult(
        score=result.scores[name], error=result.errors.get(name), timed_out=bool(result.timed_out), row=row, notes=notes
    )


def _as_trained_on(row: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Through the reader of uploaded files, so that a trial scores what the job would."""
    rows = BytesIO()
    with tempfile.TemporaryDirectory(prefix="tuneyard-trial-") as folder:
        file = Path(folder, "row.jsonl")
        file.write_text(json.dumps(row) + "\n")
        report = validate(file, ReadOptions(method="grpo", answers="optional"), rows=rows)
    if report.valid == 1:
        return json.loads(rows.getvalue()), [problem.message for problem in report.problems]
    return row, ["A job could not train on this row by itself, so the reward saw it unchanged."] if row else []
