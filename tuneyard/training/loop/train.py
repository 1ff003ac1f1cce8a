"""A job from start to end: load, train, save the result, evaluate."""

import gc
import time
from contextlib import closing, nullcontext
from dataclasses import replace

from tuneyard.rewards.scorer import Scorer
from tuneyard.spec.events import EarlyStop, Plan
from tuneyard.spec.job import Precision
from tuneyard.spec.workfolder import TrainerTask, WorkFolder
from tuneyard.training.checkpoints.loading import read_run_state
from tuneyard.training.checkpoints.outputs import write_result
from tuneyard.training.checkpoints.weights import trained_weights
from tuneyard.training.evaluation.comparison import give_verdict
from tuneyard.training.loop.early_stopping import recover_best, restore_best, score_start
from tuneyard.training.loop.rounds import score_round
from tuneyard.training.loop.session import Session
from tuneyard.training.loop.sizing import describe_layout
from tuneyard.training.methods import trainer_for
from tuneyard.training.runtime.eventlog import EventLog
from tuneyard.training.runtime.failures import loading_checkpoint
from tuneyard.training.runtime.hardware import Hardware
from tuneyard.training.runtime.heartbeat import writing_heartbeats
from tuneyard.training.runtime.machines import require_link
from tuneyard.training.runtime.process import StopRequestedError, StopSwitch
from tuneyard.training.runtime.quiet import quieten_libraries
from tuneyard.training.tracking.trackers import tracking


def train(task: TrainerTask, folder: WorkFolder, events: EventLog, stop: StopSwitch) -> None:
    """Raises `StopRequestedError` on every rank if it stopped early, or at a round's end, with all training saved."""
    started_at = time.monotonic()
    quieten_libraries()
    # Every full collection would otherwise walk the millions of objects that the imports made.
    gc.freeze()
    hardware = Hardware.detect(task.cpu, _precision(task, folder))
    with writing_heartbeats(folder, task.stall_seconds) as heartbeat, hardware.opened():
        require_link(hardware, events)
        _stop_if_requested(stop, hardware)
        session = Session.load(task, folder, events, stop, hardware, trainer_for(task.spec).held_out_metric)
        session = replace(session, heartbeat=heartbeat, started_at=started_at)
        session.sampler.on_token = heartbeat.advance
        _describe(session)
        _stop_if_requested(stop, hardware)
        # A metric that cannot run here must fail the job now, and not after its training.
        with Scorer(task.spec.evaluation.metrics or [], session.judges):
            pass
        with session.scorer, closing(session.player) if session.player else nullcontext(), tracking(task, events):
            recover_best(session)
            began = time.monotonic()
            step = _take_steps(session)
            # Earlier attempts are taken to have gone at this one's pace.
            taken = step - (task.resume_step or 0)
            training_seconds = (time.monotonic() - began) * step / taken if taken > 0 else None
            events.phase("saving")
            step = restore_best(session, step)
            if task.round and not task.round.is_last:
                score_round(session.with_layout(session.layout), task.round, step)
                raise StopRequestedError
            write_result(session)
            if task.round:
                score_round(session.with_layout(session.layout), task.round, step)
            if session.split.test:
                events.phase("evaluating")
                # A step that ran out of memory may have left a smaller layout.
                give_verdict(session.with_layout(session.layout), step, training_seconds)


def _precision(task: TrainerTask, folder: WorkFolder) -> Precision | None:
    if task.spec.training.precision or not (task.resume_step and task.cpu):
        return task.spec.training.precision
    with loading_checkpoint(task.resume_step):
        return read_run_state(folder.checkpoint(task.resume_step)).precision or "fp32"


def _take_steps(session: Session) -> int:
    """Returns the last step."""
    done, total = session.task.resume_step or 0, session.plan.total_steps
    session.events.emit(Plan(first_step=done + 1, total_steps=total))
    if reason := session.state.early_stop_reason:
        session.events.emit(EarlyStop(reason=reason))
    if done >= session.last_step or reason:
        return done
    trainer = trainer_for(session.spec)(session)
    session.events.phase("training")
    if done == 0:
        score_start(session)
    trainer.train(resume_from_checkpoint=str(session.folder.checkpoint(done)) if done else None)
    step = trainer.state.global_step
    if step < session.last_step and not session.state.early_stop_reason:
        raise StopRequestedError
    session.engine.finish()
    return step


def _stop_if_requested(stop: StopSwitch, hardware: Hardware) -> None:
    if any(hardware.gather(stop.requested)):
        raise StopRequestedError


def _describe(session: Session) -> None:
    hardware, events = session.hardware, session.events
    trained = sum(weight.numel() for weight in trained_weights(session.model).values())
    total = session.model.num_parameters()
    events.info(
        f"Training {trained:,} of {total:,} parameters on {hardware.ranks} × {hardware.device.type.upper()} in "
        f"{hardware.precision}, with {len(session.split.train):,} rows."
    )
    events.info(f"{session.log_probs.description} {describe_layout(session.layout)}")
    if kernels := session.log_probs.kernels:
        events.info(f"The self-check passed on this device for: {', '.join(kernels)}.")
    if not session.log_probs.chunked_head:
        events.info("This model's output head is unusual, so it runs whole. That is slower and takes more memory.")
