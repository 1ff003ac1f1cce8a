"""Scores one model on held-out rows, by its method's metric."""

import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from tuneyard.data.tokens import TokenRow
from tuneyard.rewards.reply import Reply
from tuneyard.spec.verdict import PredictedReply
from tuneyard.training.checkpoints.weights import evaluating
from tuneyard.training.evaluation.metrics import MeasuringError, Score
from tuneyard.training.evaluation.samples import EvalPrompt
from tuneyard.training.loop.session import Session
from tuneyard.training.loop.sizing import in_fitting_passes
from tuneyard.training.rollouts.sampling import likeliest
from tuneyard.training.rollouts.scoring import score_replies
from tuneyard.training.runtime.failures import explain
from tuneyard.training.runtime.process import StopRequestedError
from tuneyard.training.sampling.vllm_sampler import greedy_replies

# An evaluation dataset can be of any size, so it is read a part at a time.
ROWS_AT_A_TIME = 256


Result = TypeVar("Result")


class Answer(NamedTuple):
    reply: Reply
    scored: PredictedReply | None = None
    """By GRPO's rewards."""

    @property
    def stopped(self) -> bool:
        return not self.reply.cut_off


@dataclass
class Measured:
    """One model's scores and answers, by the rows' indices. A row on which a scorer failed has no score."""

    scores: dict[int, Score] = field(default_factory=dict)
    answers: dict[int, Answer] = field(default_factory=dict)

    @property
    def mean(self) -> float:
        return sum(score.total for score in self.scores.values()) / sum(score.size for score in self.scores.values())

    def against(self, base: "Measured", session: Session, rows: Sequence[TokenRow]) -> "Measured":
        return replace(self, scores=session.held_out_metric.against(base.scores, self.scores, rows))


@dataclass
class _Share(Generic[Result]):
    """What one rank found."""

    result: Result | None = None
    stopped: bool = False
    problem: str | None = None


def shared_out(session: Session, count: int, work: Callable[[range], Result]) -> list[Result]:
    """All ranks call this together. Each does `work` on its share of the indices, and gets every rank's result."""
    share: _Share[Result] = _Share()
    try:
        share.result = work(range(session.hardware.rank, count, session.hardware.ranks))
    except StopRequestedError:
        share.stopped = True
    except Exception as error:
        # The other ranks are waiting for this one's slice of a layer.
        if session.engine.shards_weights:
            raise
        traceback.print_exc()
        share.problem = explain(error).message
    shares = session.hardware.gather(share)
    if any(share.stopped for share in shares):
        raise StopRequestedError
    if problem := next((share.problem for share in shares if share.problem), None):
        raise MeasuringError(problem)
    return [share.result for share in shares if share.result is not None]


@contextmanager
def opened(session: Session, *, base: bool) -> Iterator[Any]:
    """The base or the tuned model. All ranks enter together."""
    chosen = session.reference.model() if base else evaluating(session.model)
    with chosen as model, session.engine.out_of_step(model, sampling=True), torch.no_grad():
        yield model


def measure(
    session: Session, rows: Sequence[TokenRow], *, base: bool = False, answers: int = 0, stoppable: bool = False
) -> Measured:
    """All ranks call this together, and each gets every row's score. The first `answers` rows are also answered."""
    pause = session.stop.raise_if_requested if stoppable else lambda: None

    def work(indices: range) -> Measured:
        with opened(session, base=base) as model:
            measurer = _Measurer(session, model, Measured(), pause)
            for start in range(0, len(indices), ROWS_AT_A_TIME):
                measurer.add({index: rows[index] for index in indices[start : start + ROWS_AT_A_TIME]}, answers)
        return measurer.measured

    measured = Measured()
    for share in shared_out(session, len(rows), work):
        measured.scores |= share.scores
        measured.answers |= share.answers
    if not measured.scores:
        raise MeasuringError("The scorer failed on every evaluation row.")
    if not all(math.isfinite(score.total) for score in measured.scores.values()):
        raise MeasuringError("A row's score is not a finite number. Lower training.learning_rate.")
    return measured


@dataclass(frozen=True)
class _Measurer:
    session: Session
    model: Any
    measured: Measured
    pause: Callable[[], None]

    def add(self, rows: dict[int, TokenRow], answers: int) -> None:
        if self.session.spec.method_info.metric == "reward":
            return self._add_rewards(rows)
        self._add_likelihoods(rows)
        asked = {index: row for index, row in rows.items() if index < answers}
        for index, reply in zip(asked, self._replies(asked, self.session.spec.evaluation.sample_tokens), strict=True):
            read = self.session.read_reply(EvalPrompt.of(asked[index], self.session).tokens, reply)
            self.measured.answers[index] = Answer(read)
        return None

    def _add_likelihoods(self, rows: dict[int, TokenRow]) -> None:
        sequences = [sequence for row in rows.values() for sequence in row.sequences]
        parts = in_fitting_passes(
            self.session.log_probs,
            self.session.engine,
            lambda way: way.each(self.model, sequences, between_passes=self.pause),
        )
        # Read off the device once for all of the rows.
        found = zip(torch.stack([part.sum() for part in parts]).tolist(), map(len, parts), strict=True)
        for index, row in rows.items():
            sums, sizes = zip(*islice(found, len(row.sequences)), strict=True)
            self.measured.scores[index] = self.session.held_out_metric.score(sums, sizes)

    def _add_rewards(self, rows: dict[int, TokenRow]) -> None:
        replies = likeliest(self.session, self.model, list(rows.values()), self.pause)
        scored = score_replies(self.session, list(rows.values()), replies)
        for index, read, reply in zip(rows, replies, scored, strict=True):
            predicted = PredictedReply(score=reply.reward, **dict(reply))
            self.measured.answers[index] = Answer(read, predicted)
            if reply.reward is not None:
                self.measured.scores[index] = Score(reply.reward)

    def _replies(self, rows: dict[int, TokenRow], max_tokens: int) -> list[list[int]]:
        prompts = [EvalPrompt.of(row, self.session).tokens for row in rows.values()]
        return greedy_replies(self.session.sampler, self.session.vllm, self.model, prompts, max_tokens, self.pause)
