"""A job from start to end: load, train, save the result, evaluate."""

import logging

import transformers

from tuneyard.spec.events import Plan
from tuneyard.spec.workfolder import TrainerTask, WorkFolder
from tuneyard.training.evaluation import evaluate
from tuneyard.training.eventlog import EventLog
from tuneyard.training.grpo import GrpoTrainer
from tuneyard.training.hardware import Hardware
from tuneyard.training.logprobs import Packing
from tuneyard.training.outputs import write_result
from tuneyard.training.process import StopRequestedError, StopSwitch
from tuneyard.training.session import Session
from tuneyard.training.sft import SftTrainer
from tuneyard.training.sizing import describe_layout
from tuneyard.training.tracking import tracking

_PACKINGS = {
    Packing.TREE_BY_BLOCK: "Shared prefixes are computed once, with block-sparse attention.",
    Packing.TREE_BY_BRANCH: "Shared prefixes are computed once.",
    Packing.UNSHARED: (
        "Prefixes are not shared: that would not be exact with this model's attention window, dropout or own "
        "attention code. That is slower."
    ),
    Packing.ONE_AT_A_TIME: "This model cannot keep packed sequences apart, so each has its own pass. That is slower.",
}


def train(task: TrainerTask, folder: WorkFolder, events: EventLog, stop: StopSwitch) -> None:
    """Raises `StopRequestedError` on every rank if it stopped early, with all training saved."""
    _quieten_libraries()
    hardware = Hardware.detect(task.cpu)
    with hardware.opened():
        _stop_if_requested(stop, hardware)
        session = Session.load(task, folder, events, stop, hardware)
        _describe(session)
        _stop_if_requested(stop, hardware)
        with session.scorer, tracking(task, events):
            _take_steps(session)
            events.phase("saving")
            if hardware.rank == 0:
                write_result(folder.result, session.model, session.renderer.tokenizer, task)
            if session.split.evaluation:
                events.phase("evaluating")
                evaluate(session)


def _take_steps(session: Session) -> None:
    done, total = session.task.resume_step or 0, session.plan.total_steps
    session.events.emit(Plan(first_step=done + 1, total_steps=total))
    if done >= total:
        return
    trainer = GrpoTrainer(session) if session.spec.method == "grpo" else SftTrainer(session)
    session.events.phase("training")
    trainer.train(resume_from_checkpoint=str(session.folder.checkpoint(done)) if done else None)
    if trainer.state.global_step < total:
        raise StopRequestedError


def _stop_if_requested(stop: StopSwitch, hardware: Hardware) -> None:
    if any(hardware.gather(stop.requested)):
        raise StopRequestedError


def _describe(session: Session) -> None:
    hardware, events = session.hardware, session.events
    trained, total = session.model.get_nb_trainable_parameters()
    events.info(
        f"Training {trained:,} of {total:,} parameters on {hardware.ranks} × {hardware.device.type.upper()} in "
        f"{'bf16' if hardware.mixed_precision else 'fp32'}, with {len(session.split.train):,} rows."
    )
    events.info(f"{_PACKINGS[session.log_probs.packing]} {describe_layout(session.layout)}")
    if not session.log_probs.chunked_head:
        events.info("This model's output head is unusual, so it runs whole. That is slower and takes more memory.")


def _quieten_libraries() -> None:
    """What this process prints becomes the job's log. Their warnings are advice on settings that are ours."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in ("trl", "accelerate"):
        logging.getLogger(name).setLevel(logging.ERROR)
