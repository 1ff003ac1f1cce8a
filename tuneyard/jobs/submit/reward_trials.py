"""Rewards on the server: checking a job's, and trying one on a row and a reply."""

import json
import math
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from typing import Any

from django.conf import settings
from pydantic import Field, field_validator

from tuneyard.common.errors import TuneyardError, UnavailableError
from tuneyard.common.schema import Message, Settings
from tuneyard.data.chat.tool_calls import COMMON_FORMAT
from tuneyard.data.images.store import images_of
from tuneyard.data.reading.validate import validate
from tuneyard.jobs.models import Judge
from tuneyard.jobs.submit import judges
from tuneyard.platform.models import Membership
from tuneyard.platform.web.streaming import release_connection
from tuneyard.rewards.formula import calculate
from tuneyard.rewards.reply import Reply
from tuneyard.rewards.scorer import (
    CHECKED_SETTINGS,
    Scorer,
    Scores,
    check_formulas,
    check_reward,
    needs_original,
    score_of,
)
from tuneyard.spec.dataset import ORIGINAL, ReadOptions
from tuneyard.spec.formulas import Formula
from tuneyard.spec.rewards import FormulaReward, LengthReward, PythonReward, Reward, SandboxedReward, read_object

MAX_CHARACTERS = 500_000
MAX_SECONDS = 10
_JUDGE_SECONDS = 45
_CHARACTERS_PER_TOKEN = 4


class Trial(Settings):
    reward: Reward
    """One entry of `grpo.rewards`."""
    row: dict[str, Any] = {}
    """A row as it is in your file, or just the columns that the reward reads."""
    completion: str = Field(max_length=MAX_CHARACTERS)
    """The reply to score."""
    tokens: int | None = Field(None, ge=0, le=100_000_000)
    """The reply's length, for the `length` reward and `completion_ids`. Default: a guess from its characters."""
    cut_off: bool = False
    """Whether the reply was cut off, for the `length` reward."""
    scores: dict[str, float | None] = Field({}, max_length=16)
    """Of the rewards before it, by name, for the `formula` reward."""

    @field_validator("row", mode="before")
    @classmethod
    def _read_row(cls, value: Any) -> dict[str, Any]:
        return read_object(value, '{"question": "What is 6 × 7?", "answer": "42"}', MAX_CHARACTERS)


class TrialResult(Message):
    score: float | None
    """Unweighted. Null if the scorer failed or the reward does not apply, which is not the same as a wrong answer."""
    error: str | None
    timed_out: bool
    row: dict[str, Any]
    """As the reward saw it."""
    notes: list[str]


class Slots:
    """A limit on concurrent uses. Each starts a process and holds a thread, so few may run and few may wait."""

    def __init__(self, running: int, waiting: int = 16, wait_seconds: float = 20) -> None:
        self._running, self._admitted = threading.Semaphore(running), threading.Semaphore(running + waiting)
        self._wait_seconds = wait_seconds

    @contextmanager
    def taken(self) -> Iterator[None]:
        with _acquired(self._admitted, 0):
            release_connection()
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


# Separate limits, so that slow trials cannot keep jobs from being submitted, nor slow judges hold up other trials.
trials, checks, _judged = (Slots(settings.REWARD_TRIALS) for _ in range(3))


def require_runnable(rewards: list[Reward], path: str = "grpo.rewards") -> None:
    check_formulas(rewards, path)
    for place, reward in enumerate(rewards):
        if reward.type in CHECKED_SETTINGS:
            with checks.taken():
                check_reward(reward, f"{path}.{place}")


def try_reward(actor: Membership, trial: Trial) -> TrialResult:
    reward, tokens = trial.reward, trial.tokens
    if isinstance(reward, FormulaReward):
        outcome = calculate(Formula(reward.formula), trial.scores)
        error = str(outcome) if isinstance(outcome, Exception) else None
        return TrialResult(score=score_of(outcome), error=error, timed_out=False, row=trial.row, notes=[])
    with trials.taken():
        check_reward(reward, "reward")
        row, notes = as_trained_on(trial.row, needs_original([reward]))
    reads_ids = isinstance(reward, PythonReward) and "completion_ids" in reward.source
    if (reads_ids or isinstance(reward, LengthReward)) and tokens is None:
        tokens = math.ceil(len(trial.completion) / _CHARACTERS_PER_TOKEN)
        notes.append(f"The reply's length is guessed as {tokens:,} tokens. A job counts the model's own tokens.")
    if isinstance(reward, SandboxedReward) and reward.seconds > MAX_SECONDS:
        notes.append(f"A trial gets {MAX_SECONDS:g} s. A job gets the reward's own time limit.")
    reply = typed_reply(trial.completion, row, tokens, trial.cut_off)
    if reads_ids:
        reply = replace(reply, token_ids=tuple(range(min(tokens or 0, MAX_CHARACTERS))))
        notes.append("With no model, `completion_ids` is 0, 1, 2 and so on. A job gives the reply's own tokens.")
    result = score_once(actor, [reward], row, reply, judges.draft(actor, {"reward": reward}))
    ((name, score),) = result.scores.items()
    notes += result.reasons.values()
    if score is None and not result.errors:
        notes.append("The function returned None, so the reward does not apply to this reply.")
    return TrialResult(
        score=score, error=result.errors.get(name), timed_out=bool(result.timed_out), row=row, notes=notes
    )


def typed_reply(text: str, row: dict[str, Any], tokens: int | None = None, cut_off: bool = False) -> Reply:
    """With no model to say how tools are called, the common way counts."""
    reply = Reply(text, tokens, cut_off)
    return COMMON_FORMAT.with_calls(reply, None) if row.get("tools") else reply


def score_once(
    actor: Membership, rewards: list[Reward], row: dict[str, Any], reply: Reply, named: list[Judge]
) -> Scores:
    limited = [
        reward.model_copy(update={"seconds": min(reward.seconds, MAX_SECONDS)})
        if isinstance(reward, SandboxedReward)
        else reward
        for reward in rewards
    ]
    slots = _judged if named else trials
    with slots.taken(), closing(Scorer(limited, judges.on_the_server(actor, named, _JUDGE_SECONDS))) as scorer:
        try:
            return scorer.score([row], [reply])[0]
        except TuneyardError as error:
            if not named:
                raise
            # A judge that cannot be reached would stop a job. Here that is the answer.
            return Scores(None, dict.fromkeys(scorer.names), dict.fromkeys(scorer.names, error.message))


def as_trained_on(row: dict[str, Any], keep_original: bool) -> tuple[dict[str, Any], list[str]]:
    """Through the reader of uploaded files, so that a trial scores what the job would."""
    if ORIGINAL in row or images_of(row):
        return row, []
    rows = BytesIO()
    with tempfile.TemporaryDirectory(prefix="tuneyard-trial-") as folder:
        file = Path(folder, "row.jsonl")
        file.write_text(json.dumps(row) + "\n")
        report = validate(file, ReadOptions(method="grpo", answers="optional", keep_original=keep_original), rows=rows)
    if report.valid == 1:
        return json.loads(rows.getvalue()), [problem.message for problem in report.problems]
    notes = ["A job could not train on this row by itself, so the reward saw it unchanged."] if row else []
    return row | {ORIGINAL: row} if keep_original else row, notes
