"""Evaluations during training, and keeping the weights that scored best in them."""

from pathlib import Path

import torch

from tuneyard.spec.events import Scored
from tuneyard.training.checkpoints.outputs import link_weights
from tuneyard.training.checkpoints.run_state import Best
from tuneyard.training.checkpoints.weights import load_weights_in_turn, trained_slices
from tuneyard.training.evaluation.measures import Measured, measure
from tuneyard.training.evaluation.metrics import MeasuringError
from tuneyard.training.evaluation.verdict import is_gain
from tuneyard.training.loop.session import Session
from tuneyard.training.runtime.process import keeps_folder


class EarlyStopping:
    def __init__(self) -> None:
        self._base: Measured | None = None

    def score(self, session: Session, step: int) -> str | None:
        """Returns why to stop, once the patience has run out."""
        try:
            measured = self._measure(session)
        except MeasuringError as error:
            session.events.warning(f"Training goes on without the evaluation of step {step}. {error.message}")
            return None
        session.events.emit(Scored(step=step, metric=session.metric, value=measured.mean, rows=len(measured.scores)))

        patience, best = session.spec.evaluation.patience, session.state.best
        if not patience or step == 0:
            return None
        if best is None or is_gain(session.metric, measured.mean - best.value):
            session.state.best = Best(step=step, value=measured.mean)
            return None
        best.evaluations_since += 1
        if best.evaluations_since < patience:
            return None
        return f"The held-out {session.metric} has not improved since step {best.step}, whose checkpoint is the result."

    def _measure(self, session: Session) -> Measured:
        measured = measure(session, session.split.validation)
        if not session.held_out_metric.needs_base:
            return measured
        self._base = self._base or measure(session, session.split.validation, base=True)
        return measured.against(self._base, session, session.split.validation)


def score_start(session: Session) -> None:
    if session.spec.evaluation.steps and session.split.validation:
        EarlyStopping().score(session, 0)


def hold_best(session: Session, step: int) -> None:
    if keeps_folder():
        link_weights(session.folder.checkpoint(step), _best_folder(session))


def hold_best_slices(session: Session) -> None:
    """For a machine with a folder of its own, where only a part of each new checkpoint lies."""
    if session.engine.shards_weights or keeps_folder():
        torch.save([part.to("cpu", copy=True) for part in trained_slices(session.model)], _slices_file(session))


def recover_best(session: Session) -> None:
    """After a resume, takes hold of the best checkpoint again, or forgets it if it is lost."""
    if (best := session.state.best) is None:
        return
    if all(session.hardware.gather(best.step in (session.task.best_step, session.task.resume_step))):
        hold_best(session, best.step)
    else:
        session.state.best = None
        session.events.warning(f"The best checkpoint, of step {best.step}, is lost. The next to be scored replaces it.")


def restore_best(session: Session, last_step: int) -> int:
    """Put the best weights into the model. Returns the step that the model's weights are of."""
    if (best := session.state.best) is None or best.step == last_step:
        return last_step
    session.hardware.meet()
    if (held := _slices_file(session)).exists():
        for live, part in zip(trained_slices(session.model), torch.load(held, mmap=True), strict=True):
            live.copy_(part)
    else:
        load_weights_in_turn(session.model, _best_folder(session), session.hardware)
    session.events.info(f"The result is the checkpoint of step {best.step}, which scored best.")
    return best.step


def _best_folder(session: Session) -> Path:
    return session.folder.root / "best"


def _slices_file(session: Session) -> Path:
    return session.folder.root / f"best-{session.hardware.rank if session.engine.shards_weights else 'all'}.pt"
