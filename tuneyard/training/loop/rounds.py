"""The end of a round, at which a trial of a sweep is scored. No baseline is run: the trials meet only each other."""

from contextlib import closing
from dataclasses import replace
from statistics import fmean

from tuneyard.common.errors import UserError
from tuneyard.rewards.scorer import Scorer
from tuneyard.spec.events import RoundScored
from tuneyard.spec.verdict_text import score_text
from tuneyard.spec.workfolder import Round
from tuneyard.training.evaluation.exam import Exam
from tuneyard.training.evaluation.measures import measure
from tuneyard.training.evaluation.metrics import MeasuringError
from tuneyard.training.loop.session import Session


def score_round(session: Session, round: Round, step: int) -> None:
    """All ranks call this together. The step's checkpoint is saved by now."""
    session.events.phase("scoring")
    try:
        scored = _score(session, round, step)
    except MeasuringError as error:
        if not round.is_last:
            raise UserError(f"The trial could not be scored. {error.message}", code="not_scored") from error
        session.events.warning(f"The trial could not be scored at its end. {error.message}")
        return
    session.events.emit(scored)
    found = f"{scored.metric.replace('_', ' ')} {score_text(scored.value, scored.metric)}"
    session.events.info(f"Round {round.number} of the sweep ends at step {step:,}: {found} on {scored.rows:,} rows.")


def _score(session: Session, round: Round, step: int) -> RoundScored:
    rows, spec = session.split.validation, session.spec
    if not rows:
        raise MeasuringError("No held-out row is left to choose on. Hold out more, or add evaluation data.")
    where = {"round": round.number, "step": step}
    # GRPO's own metric is its task already, unless the job names others.
    exam = None if spec.grpo and not spec.evaluation.metrics else Exam.of(_tested_on_validation_rows(session))
    if exam:
        scores = _task_scores(session, exam)
        loss = measure(session, rows, stoppable=True).mean if session.metric == "loss" else None
        return RoundScored(**where, metric=exam.task.metric, value=fmean(scores), loss=loss, rows=len(scores))
    measured = measure(session, rows, stoppable=True)
    if session.held_out_metric.needs_base:
        measured = measured.against(measure(session, rows, base=True, stoppable=True), session, rows)
    is_loss = session.metric == "loss"
    return RoundScored(
        **where, metric=session.metric, lower_is_better=is_loss, value=measured.mean, rows=len(measured.scores)
    )


def _tested_on_validation_rows(session: Session) -> Session:
    return replace(session, split=replace(session.split, test=session.split.validation))


def _task_scores(session: Session, exam: Exam) -> list[float]:
    prompts = [question.prompt.tokens for question in exam.questions]
    with closing(Scorer(exam.task.rewards, session.judges)) as scorer:
        replies = exam.replies_of(session, scorer, "tuned", prompts, None)
    if not (scores := [reply.score for reply in replies if reply.score is not None]):
        raise MeasuringError("The scorer failed on every evaluation row.")
    return scores
