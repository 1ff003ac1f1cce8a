"""The verdict: the base and the tuned model on the same held-out rows."""

import time
import traceback
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from itertools import islice
from statistics import fmean

import numpy as np

from tuneyard.rewards.scorer import Scorer
from tuneyard.spec.events import Evaluated, Predictions
from tuneyard.spec.verdict import Side
from tuneyard.training.evaluation.advice import advise
from tuneyard.training.evaluation.exam import Exam
from tuneyard.training.evaluation.measures import Measured, measure
from tuneyard.training.evaluation.metrics import MeasuringError
from tuneyard.training.evaluation.samples import EvalPrompt
from tuneyard.training.evaluation.task_scores import predictions, score_task
from tuneyard.training.evaluation.verdict import Comparison
from tuneyard.training.loop.session import Session
from tuneyard.training.runtime.failures import explain

# Beyond the samples, both models answer a prompt for every so many steps, to see how often they stop by themselves.
STEPS_AN_ANSWER = 4
MOST_ANSWERS = 32
USUAL_SHARE_OF_TRAINING = 0.2
_TRAINED_ROWS = 32
# At their longest, these still fit in one report.
_PREDICTIONS_AN_EVENT = 10


def give_verdict(session: Session, step: int, training_seconds: float | None = None) -> None:
    """Emits `Evaluated`, or a warning: by now the result is saved, and no fault here should cost it."""
    began = time.monotonic()
    try:
        exam = _exam(session)
        evaluated = _evaluate(session, exam, step)
    except MeasuringError as error:
        # Not even one on the loss, which could call a model better that gets nothing right.
        session.events.warning(f"The result is saved, but could not be compared with the base model. {error.message}")
        return
    seconds = time.monotonic() - began
    if training_seconds and seconds > max(10, USUAL_SHARE_OF_TRAINING * training_seconds):
        session.events.info(_why_slow(evaluated, exam, seconds, training_seconds))
    session.events.emit(evaluated)


def _exam(session: Session) -> Exam | None:
    try:
        exam = Exam.of(session)
        is_compared = session.spec.evaluation.metrics and not session.spec.grpo
        return replace(exam, task=exam.task.compared()) if exam and is_compared else exam
    except Exception as error:
        traceback.print_exc()
        raise MeasuringError(explain(error).message) from error


def _evaluate(session: Session, exam: Exam | None, step: int) -> Evaluated:
    rows, samples = session.split.test, 0 if exam else session.spec.evaluation.samples
    answers = samples and max(samples, min(MOST_ANSWERS, session.plan.total_steps // STEPS_AN_ANSWER))
    base, tuned = (measure(session, rows, base=is_base, answers=answers, stoppable=True) for is_base in (True, False))
    base, tuned = (one.against(base, session, rows) for one in (base, tuned))
    evaluated = _compare(session, base, tuned, step)
    if exam:
        return _with_task(session, exam, evaluated, {"base": base, "tuned": tuned} if base.answers else {})
    evaluated.samples = [
        EvalPrompt.of(rows[index], session).answered(base.answers[index].reply.whole, tuned.answers[index].reply.whole)
        for index in range(min(samples, len(tuned.answers)))
    ]
    return evaluated


def _with_task(session: Session, exam: Exam, evaluated: Evaluated, known: dict[Side, Measured]) -> Evaluated:
    has_own = session.spec.grpo and not session.spec.evaluation.metrics
    with nullcontext(session.scorer) if has_own else closing(Scorer(exam.task.rewards, session.judges)) as scorer:
        replies = exam.replies(session, scorer, known)
    task = score_task(exam, replies, session.split.test.column("prompt_hash"))
    rows = predictions(exam, replies, task)
    while some := list(islice(rows, _PREDICTIONS_AN_EVENT)):
        session.events.emit(Predictions(rows=some))
    shown = list(zip(exam.questions, replies["base"], replies["tuned"], strict=True))[: session.spec.evaluation.samples]
    changes = {
        "task": task,
        "verdict": Comparison(task.baseline, task.tuned, task.interval).verdict("reward"),
        "replies": len(exam.questions),
        "samples": [question.prompt.answered(base.text, tuned.text) for question, base, tuned in shown],
    } | {f"{side}_stopped": sum(not reply.cut_off for reply in replies[side]) for side in ("base", "tuned")}
    evaluated = evaluated.model_copy(update=changes)
    cut_off = fmean(reply.cut_off for reply in replies["tuned"])
    evaluated.advice = advise(session.spec, evaluated, session.plan.total_steps, _trained_loss(session), cut_off)
    return evaluated


def _trained_loss(session: Session) -> float | None:
    if session.metric == "loss":
        train = session.split.train
        with suppress(MeasuringError):
            return measure(session, train[:: -(-len(train) // _TRAINED_ROWS)], stoppable=True).mean
    return None


def _why_slow(evaluated: Evaluated, exam: Exam | None, seconds: float, training_seconds: float) -> str:
    took = f"The verdict took {seconds:,.0f} s, beside {training_seconds:,.0f} s of training"
    if exam is None:
        work = f"both models scored {evaluated.rows:,} rows and answered {evaluated.replies:,}"
    else:
        models = "the base model, with and without a prompt," if exam.baseline else "the base model"
        work = (
            f"{models} and the tuned one each wrote {len(exam.questions):,} replies of up to {exam.max_tokens:,} tokens"
        )
    return f"{took}, because {work}. Fewer held-out rows would be quicker, and less certain."


def _compare(session: Session, base: Measured, tuned: Measured, step: int) -> Evaluated:
    rows = session.split.test
    # A row counts for both models or for neither.
    if not (scored := sorted(base.scores.keys() & tuned.scores.keys())):
        raise MeasuringError("On every evaluation row, the scorer failed for one model or the other.")
    base_totals, counts = np.array([base.scores[index] for index in scored]).T
    tuned_totals = np.array([tuned.scores[index].total for index in scored])
    comparison = Comparison.of(base_totals, tuned_totals, counts, rows.column("prompt_hash")[scored])
    if not session.held_out_metric.allows_a_verdict(rows):
        comparison = replace(comparison, interval=None)
    interval = comparison.interval
    if interval and session.metric == "accuracy":
        interval = max(interval[0], -comparison.base), min(interval[1], 1 - comparison.base)
    return Evaluated(
        metric=session.metric,
        verdict=comparison.verdict(session.metric),
        step=step,
        rows=len(scored),
        base=comparison.base,
        tuned=comparison.tuned,
        interval=interval,
        replies=len(tuned.answers),
        base_stopped=sum(answer.stopped for answer in base.answers.values()),
        tuned_stopped=sum(answer.stopped for answer in tuned.answers.values()),
    )
