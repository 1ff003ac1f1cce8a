"""Scores replies with a job's rewards, from any thread."""

import math
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Self

from tuneyard.common.errors import FieldError, UserError
from tuneyard.rewards.base import CPU_SECONDS, Explained, Progress, RewardFunction, Row, storable
from tuneyard.rewards.code.reward import Code
from tuneyard.rewards.environments.reward import EnvironmentScore
from tuneyard.rewards.formula import calculate, why_unknown
from tuneyard.rewards.judge.judges import Judges
from tuneyard.rewards.judge.reward import Judge
from tuneyard.rewards.math.reward import Math
from tuneyard.rewards.process import ProcessLostError, ScoreError, TimedOutError, WrongReplyError, ZeroScoreError
from tuneyard.rewards.python.reward import Python, PythonGrader
from tuneyard.rewards.python.sandbox import NoSandboxError
from tuneyard.rewards.reply import Reply
from tuneyard.rewards.structured import JsonFields, ToolCalls
from tuneyard.rewards.text import rewards as text_rewards
from tuneyard.spec import rewards as spec
from tuneyard.spec.formulas import Formula

# A reward that hangs on every reply would otherwise hold a step for its time limit times the step's replies.
LOSSES_IN_A_ROW = 8

_KEPT_BESIDE_REPLIES = re.compile(r"math$|row\.(answer|prompt)($|[.\[])", re.IGNORECASE)

CHECKED_SETTINGS = {"regex": "pattern", "json_schema": "schema", "python": "source", "code": "type"}

Outcome = float | ScoreError | None
"""None where a reward does not apply, as TRL's functions may say."""


@dataclass(frozen=True)
class Scores:
    """One reply's, by reward name."""

    total: float | None
    """The weighted sum. None if a reward with a weight failed, since a part of the sum would rank the reply wrongly."""
    scores: dict[str, float | None]
    """Unweighted. None is not a wrong answer: `errors` says why, or else the reward does not apply."""
    errors: dict[str, str] = field(default_factory=dict)
    """Why a reward gave no score, or why a fault was scored as 0."""
    timed_out: frozenset[str] = frozenset()
    reasons: dict[str, str] = field(default_factory=dict)
    """Why a reward that has worked gave its score."""


class Scorer:
    """Entering it starts the rewards' processes, and fails if one cannot run. Otherwise they start when needed."""

    def __init__(
        self, rewards: list[spec.Reward], judges: Judges | None = None, *, cpu_seconds: float = CPU_SECONDS
    ) -> None:
        self.names = spec.reward_names(rewards)
        self._weights = {name: reward.weight for name, reward in zip(self.names, rewards, strict=True) if reward.weight}
        self._functions: dict[str, RewardFunction] = {}
        self._formulas: dict[str, Formula] = {}
        self.progress = Progress()
        for name, reward in zip(self.names, rewards, strict=True):
            if isinstance(reward, spec.FormulaReward):
                self._formulas[name] = Formula(reward.formula)
            else:
                self._functions[name] = _function(reward, cpu_seconds, judges)

    def __enter__(self) -> Self:
        try:
            for name, function in self._functions.items():
                try:
                    function.start()
                except ScoreError as error:
                    message = f"The reward '{name}' does not load. {storable(error)}"
                    raise UserError(message, code="invalid_reward") from None
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for function in self._functions.values():
            function.close()

    def score(self, rows: Sequence[Row], replies: Sequence[Reply]) -> list[Scores]:
        faults = [reply.episode and reply.episode.fault for reply in replies]
        pairs = [(row, reply) for row, reply, fault in zip(rows, replies, faults, strict=True) if not fault]
        columns = {name: iter(_score_all(function, pairs, self.progress)) for name, function in self._functions.items()}
        return [
            self._combine({name: ScoreError(fault) if fault else next(column) for name, column in columns.items()})
            for fault in faults
        ]

    def unreadable(self, rows: Sequence[Row]) -> list[str | None]:
        """Why the rewards cannot check replies against each row, or None where they can. No user's code runs."""
        functions = sorted(self._functions.values(), key=lambda function: function.needs())
        return [next(filter(None, (function.why_unreadable(row) for function in functions)), None) for row in rows]

    def _combine(self, outcomes: Mapping[str, Outcome]) -> Scores:
        """Works out the formulas and the total, from the outcomes of the other rewards."""
        named = dict(outcomes)
        for name, formula in self._formulas.items():
            applies = all(named.get(other, 0) is not None for other in formula.variables)
            earlier = {other: score_of(outcome) for other, outcome in named.items()}
            named[name] = calculate(formula, earlier) if applies else None
        scores = {name: score for name, outcome in named.items() if (score := score_of(outcome)) is not None}
        weights = {name: weight for name, weight in self._weights.items() if named[name] is not None}
        is_whole = scores.keys() >= weights.keys() and bool(weights or not self._weights)
        said = {name: storable(error) for name, error in named.items() if isinstance(error, ScoreError)}
        reasons = {name: said.pop(name) for name, error in named.items() if isinstance(error, WrongReplyError)}
        reasons |= {name: storable(score.reason) for name, score in scores.items() if isinstance(score, Explained)}
        return Scores(
            total=math.fsum(weight * scores[name] for name, weight in weights.items()) if is_whole else None,
            scores={name: float(scores[name]) if name in scores else None for name in self.names},
            errors=said,
            reasons=reasons,
            timed_out=frozenset(name for name, error in named.items() if isinstance(error, TimedOutError)),
        )


def row_needs(rewards: list[spec.Reward]) -> list[str]:
    """Rewards with equal needs find the same rows unreadable."""
    readers = [reward for reward in rewards if not isinstance(reward, spec.FormulaReward)]
    return sorted({need for reward in readers for need in _function(reward, CPU_SECONDS).needs()})


def needs_answer(rewards: list[spec.Reward]) -> bool:
    needs = [need.lower() for need in row_needs(rewards)]
    return any(need in ("math", "row.answer") or need.startswith(("row.answer.", "row.answer[")) for need in needs)


def needs_original(rewards: list[spec.Reward]) -> bool:
    return any(need.partition(".")[0] == "item" for need in row_needs(rewards))


def missing_beside_replies(reward: spec.Reward) -> str | None:
    """What it reads that a row of given replies lacks. Its reply is the `answer`, and no other column is kept."""
    return next((need for need in row_needs([reward]) if not _KEPT_BESIDE_REPLIES.match(need)), None)


def check_formulas(rewards: list[spec.Reward], path: str) -> None:
    names = spec.reward_names(rewards)
    for place, reward in enumerate(rewards):
        if isinstance(reward, spec.FormulaReward) and (reason := why_unknown(Formula(reward.formula), names[:place])):
            raise FieldError(f"{path}.{place}.formula", reason)


def check_reward(reward: spec.Reward, path: str) -> None:
    """Refuses a pattern, a schema or a source that cannot work, as a field under `path`. No user's code runs."""
    if isinstance(reward, spec.FormulaReward) or (setting := CHECKED_SETTINGS.get(reward.type)) is None:
        return
    function = _function(reward, CPU_SECONDS)
    if isinstance(reward, spec.PythonReward):
        function = Python(reward, only_check=True)
    with closing(function):
        try:
            function.start()
        except NoSandboxError as error:
            raise FieldError(f"{path}.{setting}", error.message, code=error.code) from None
        except ProcessLostError as error:
            raise FieldError(f"{path}.{setting}", f"The {setting} cannot be read. {error} Simplify it.") from None
        except ScoreError as error:
            raise FieldError(f"{path}.{setting}", storable(error)) from None


def _function(reward: spec.ReplyReward, cpu_seconds: float, judges: Judges | None = None) -> RewardFunction:
    match reward:
        case spec.MathReward():
            return Math(cpu_seconds)
        case spec.ExactMatchReward() | spec.ContainsReward():
            return text_rewards.TextCheck(reward)
        case spec.SimilarityReward():
            return text_rewards.Similarity(reward, cpu_seconds)
        case spec.RegexReward():
            return text_rewards.Regex(reward, cpu_seconds)
        case spec.JsonSchemaReward():
            return text_rewards.JsonSchema(reward, cpu_seconds)
        case spec.JsonFieldsReward():
            return JsonFields()
        case spec.ToolCallsReward():
            return ToolCalls(reward)
        case spec.FormatReward():
            return text_rewards.Format(reward)
        case spec.LengthReward():
            return text_rewards.Length(reward)
        case spec.CodeReward():
            return Code(reward)
        case spec.JudgeReward():
            return Judge(reward, judges or Judges())
        case spec.EnvironmentReward():
            return EnvironmentScore()
        case spec.PythonReward():
            return PythonGrader(reward) if reward.function == "grade" else Python(reward)


def score_of(outcome: Outcome) -> float | None:
    if isinstance(outcome, ScoreError):
        return 0.0 if isinstance(outcome, ZeroScoreError) else None
    return outcome


def _score_all(function: RewardFunction, pairs: list[tuple[Row, Reply]], progress: Progress) -> list[Outcome]:
    function.begin_batch(pairs, progress)
    if len(pairs) > 1 and function.takes_groups():
        groups = [(row, [reply for _, reply in group]) for row, group in groupby(pairs, key=itemgetter(0))]
        return _score_groups(function, groups)
    # A group's replies often repeat, and scoring one can take longer than sampling it.
    distinct = {(id(row), reply): (row, [reply]) for row, reply in pairs}
    if function.at_a_time > 1:
        with ThreadPoolExecutor(function.at_a_time) as pool:
            outcomes = list(pool.map(lambda group: _score_groups(function, [group])[0], distinct.values()))
    else:
        outcomes = _score_groups(function, list(distinct.values()))
    scored = dict(zip(distinct, outcomes, strict=True))
    return [scored[id(row), reply] for row, reply in pairs]


def _score_groups(function: RewardFunction, groups: list[tuple[Row, list[Reply]]]) -> list[Outcome]:
    outcomes: list[Outcome] = []
    rows = {id(row): row for row, _ in groups}
    unreadable = {key: function.why_unreadable(row) for key, row in rows.items()}
    losses: list[ProcessLostError] = []
    for row, replies in groups:
        if reason := unreadable[id(row)]:
            outcomes += [ScoreError(reason[0].upper() + reason[1:])] * len(replies)
        elif len(losses) >= LOSSES_IN_A_ROW:
            skipped = type(losses[-1])(f"Not tried, after {len(losses)} failures in a row. {losses[-1]}")
            outcomes += [skipped] * len(replies)
        else:
            try:
                outcomes += function.score_group(row, replies) if replies[1:] else [function.score(row, replies[0])]
            except ScoreError as error:
                outcomes += [error] * len(replies)
            losses = [*losses, outcomes[-1]] if isinstance(outcomes[-1], ProcessLostError) else []
    errors = [outcome for outcome in outcomes if isinstance(outcome, ScoreError)]
    # A grader raises on malformed replies in most steps, which alone is no reason to load it again.
    if errors and (len(errors) == len(outcomes) or not all(isinstance(error, ZeroScoreError) for error in errors)):
        function.recover()
    return outcomes
