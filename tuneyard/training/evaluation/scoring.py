"""Scores models' replies to the same rows, and takes their means. For a job's verdict and an evaluation alike."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Generic, Self, TypeVar

import numpy as np

from tuneyard.data.evaluation.tasks import Task
from tuneyard.rewards.reply import Reply
from tuneyard.rewards.scorer import Scorer
from tuneyard.spec.verdict import PredictedReply
from tuneyard.training.evaluation.metrics import MeasuringError
from tuneyard.training.rollouts.reporting import abridged_turns

Model = TypeVar("Model")

_MOST_CHARACTERS = 20_000


def scored_replies(
    task: Task, scorer: Scorer, rows: Sequence[dict[str, Any]], replies: Sequence[Reply]
) -> list[PredictedReply]:
    read = [task.as_scored(reply) for reply in replies]
    return [
        PredictedReply(
            text=reply.whole,
            cut_off=reply.cut_off,
            label=as_scored.text or None if task.kind == "labels" else None,
            score=scores.total,
            scores=scores.scores,
            errors=scores.errors,
            reasons=scores.reasons,
            turns=list(reply.episode.turns) if reply.episode else [],
        )
        for reply, as_scored, scores in zip(replies, read, scorer.score(rows, read), strict=True)
    ]


@dataclass(frozen=True)
class Tally(Generic[Model]):
    counted: list[int]
    """The places of the rows that count. A row counts for every model or for none."""
    scores: dict[Model, np.ndarray]
    """On those rows, by the task's metric."""
    others: dict[str, dict[Model, float]]
    """The means of the further metrics, by name."""

    @classmethod
    def of(cls, task: Task, rows: Sequence[dict[str, Any]], replies: Mapping[Model, Sequence[PredictedReply]]) -> Self:
        counted = [
            place for place in range(len(rows)) if all(some[place].score is not None for some in replies.values())
        ]
        if not counted:
            cause = first_error(replies)
            raise MeasuringError(f"On every evaluation row, the scorer failed for one of the models. {cause}".strip())
        kept = {model: [found[place] for place in counted] for model, found in replies.items()}

        others = {}
        for name in next(iter(kept.values()))[0].scores.keys() - {task.metric}:
            columns = [[reply.scores[name] for reply in found] for found in kept.values()]
            if whole := [row for row in zip(*columns, strict=True) if None not in row]:
                others[name] = dict(zip(kept, map(fmean, zip(*whole, strict=True)), strict=True))
        if task.kind == "labels":
            expected = [rows[place]["answer"] for place in counted]
            others["macro_f1"] = {
                model: macro_f1(expected, [reply.label for reply in found]) for model, found in kept.items()
            }
        scores = {model: np.array([reply.score for reply in found]) for model, found in kept.items()}
        return cls(counted, scores, dict(sorted(others.items())))

    @property
    def is_right_or_wrong(self) -> bool:
        return bool(np.isin(list(self.scores.values()), [0, 1]).all())


def first_error(replies: Mapping[Model, Sequence[PredictedReply]]) -> str:
    return next((error for some in replies.values() for reply in some for error in reply.errors.values()), "")


def macro_f1(references: list[str], given: list[str | None]) -> float:
    """Over the labels that are expected or given. A reply that is no label counts against the expected one."""
    hits = Counter(label for label, other in zip(references, given, strict=True) if label == other)
    uses = Counter(references) + Counter(label for label in given if label is not None)
    return fmean(2 * hits[label] / count for label, count in uses.items())


def shortened(text: str) -> str:
    half = _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]}\n[…]\n{text[-half:]}"


def as_stored(reply: PredictedReply) -> PredictedReply:
    if not reply.turns:
        return reply.model_copy(update={"text": shortened(reply.text)})
    # They are stored twice, and a report has room for only so much.
    turns = abridged_turns(reply.turns, _MOST_CHARACTERS // 2)
    text = "\n".join(f"[{turn.tool or turn.role}] {turn.text}" for turn in turns)
    return reply.model_copy(update={"text": text, "turns": turns})
