"""What follows a step: its metrics, an evaluation, a checkpoint, the end. Every rank decides these alike."""

import math
import time
from collections.abc import Callable

from tuneyard.spec.events import CheckpointSaved, EarlyStop, Step
from tuneyard.training.loop.early_stopping import EarlyStopping, hold_best, hold_best_slices
from tuneyard.training.loop.session import Session
from tuneyard.training.runtime.machines import Speeds
from tuneyard.training.runtime.process import has_own_folder

CHECKPOINT_SECONDS = 600
_MOST_WAITING_CHECKPOINTS = 2
# Where the job stands, which a mean would blur.
_LATEST = ("epoch", "learning_rate")


class AfterStep:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._early_stopping = EarlyStopping()
        self._saved_at = time.monotonic()
        self._speeds = Speeds(session.hardware, session.events)

    def end_early(self, reason: str) -> None:
        self._session.state.early_stop_reason = reason
        self._session.events.emit(EarlyStop(reason=reason))
        self._session.events.info(reason)

    def after_step(self, session: Session, step: int, metrics: dict[str, float]) -> tuple[bool, bool]:
        """Whether to save a checkpoint, and whether to stop."""
        training, state = session.spec.training, session.state
        if state.early_stop_reason is None and step < session.plan.total_steps and _is_out_of_time(session):
            self.end_early(f"The job reached its limit of {session.spec.resources.max_hours:g} hours at step {step:,}.")
        metrics = metrics | self._speeds.metrics()
        is_last = step == session.plan.total_steps or state.early_stop_reason is not None
        every = session.spec.evaluation.steps
        keeps_epoch = self._keeps_epoch(step)
        # A further evaluation would use up patience.
        scores_epoch = keeps_epoch and not session.spec.evaluation.patience
        scoring = bool(every and session.split.validation) and (is_last or scores_epoch or step % (every or 1) == 0)
        self._report(step, metrics, now=is_last or keeps_epoch or scoring or step % training.logging_steps == 0)
        if scoring and (reason := self._early_stopping.score(session, step)) and not is_last:
            self.end_early(reason)

        if training.save_steps:
            due = step % training.save_steps == 0
        else:
            due = time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS
        views = session.hardware.gather((due, session.stop.requested, due and _is_behind_with_uploads(session)))
        any_due, any_stop, any_behind = map(any, zip(*views, strict=True))
        any_due &= not any_behind
        stop = any_stop or step == session.last_step or state.early_stop_reason is not None
        # The last step is saved too, so that a crash in evaluation or upload costs no training.
        return any_due or stop or keeps_epoch or (state.best is not None and state.best.step == step), stop

    def saving(self, step: int) -> Callable[[float], None]:
        """Returns the callback for when this step's checkpoint is written. Training has moved on by then."""
        best = self._session.state.best
        best_step, keeps_epoch = best.step if best else None, self._keeps_epoch(step)
        # A slow disk must not make the next one due before this one is written.
        self._saved_at = math.inf
        if best_step == step and has_own_folder():
            hold_best_slices(self._session)

        def saved(seconds: float) -> None:
            if best_step == step and not has_own_folder():
                hold_best(self._session, step)
            event = CheckpointSaved(step=step, best_step=best_step, keeps_epoch=keeps_epoch, seconds=seconds)
            self._saved_at = time.monotonic()
            self._session.events.emit(event)

        return saved

    def _keeps_epoch(self, step: int) -> bool:
        plan = self._session.plan
        epochs_left = plan.epoch(plan.total_steps) - plan.epoch(step)
        return plan.ends_epoch(step) and epochs_left < self._session.spec.training.keep_epochs

    def _report(self, step: int, metrics: dict[str, float], *, now: bool) -> None:
        unlogged = self._session.state.unlogged
        for name, value in metrics.items():
            total, count = (0.0, 0) if name in _LATEST else unlogged.get(name, (0.0, 0))
            unlogged[name] = total + value, count + 1
        if now:
            means = {name: total / count for name, (total, count) in unlogged.items()}
            unlogged.clear()
            self._session.events.emit(Step(step=step, metrics=means))


def _is_out_of_time(session: Session) -> bool:
    left = session.task.seconds_left
    return left is not None and any(session.hardware.gather(time.monotonic() - session.started_at >= left))


def _is_behind_with_uploads(session: Session) -> bool:
    """One machine's supervisor can skip a checkpoint that waits. Several could skip different ones, and store none."""
    if not has_own_folder():
        return False
    steps = (int(path.name.rpartition("-")[2]) for path in session.folder.checkpoints.glob("checkpoint-*"))
    return sum(step > (session.task.resume_step or 0) for step in steps) >= _MOST_WAITING_CHECKPOINTS
