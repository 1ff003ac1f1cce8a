"""Runs a work folder's task so that, whatever happens and on whichever rank, the last event is `Ended`."""

import os
import sys
import threading
import time
from typing import Annotated

from pydantic import Discriminator, Tag, TypeAdapter

from tuneyard.common.imports import long_lived_objects
from tuneyard.spec.events import CheckpointSaved, Ended, EventBody, Step
from tuneyard.spec.export import ExportTask
from tuneyard.spec.generation import BatchTask, EvaluationTask, GenerationTask
from tuneyard.spec.interactive import HostTask
from tuneyard.spec.workfolder import TrainerTask, WorkFolder
from tuneyard.training.runtime.eventlog import EventLog
from tuneyard.training.runtime.failures import explain
from tuneyard.training.runtime.heartbeat import writing_heartbeats
from tuneyard.training.runtime.process import StopRequestedError, StopSwitch, keeps_folder, rank_count, rank_index

_TASK: TypeAdapter[TrainerTask | ExportTask | HostTask | GenerationTask] = TypeAdapter(
    Annotated[
        Annotated[TrainerTask, Tag("train")]
        | Annotated[ExportTask, Tag("export")]
        | Annotated[HostTask, Tag("host")]
        | Annotated[EvaluationTask, Tag("evaluation")]
        | Annotated[BatchTask, Tag("batch")],
        Discriminator(lambda task: task.get("kind", "train") if isinstance(task, dict) else None),
    ]
)


def run(folder: WorkFolder, stop: StopSwitch) -> Ended:
    first_rank = keeps_folder()
    events = EventLog(folder.events if first_rank else None)
    reached = _StepReached()
    events.listeners.append(reached.listen)
    if first_rank and rank_count() > 1:
        folder.rank_failure.unlink(missing_ok=True)
        threading.Thread(target=_relay_rank_failure, args=(folder, events, reached), daemon=True).start()

    try:
        events.phase("loading")
        task = _TASK.validate_json(folder.task.read_bytes())
        # Imported here, so that a broken installation is reported like any other failure.
        if isinstance(task, ExportTask):
            with writing_heartbeats(folder, task.stall_seconds) as heartbeat:
                # All of it is timed like a trainer's first step, in which any movement counts.
                heartbeat.begin_step(0)
                events.listeners.append(lambda _: heartbeat.advance())
                with long_lived_objects():
                    from tuneyard.training.exports.task import export

                export(task, folder, events, stop)
        elif isinstance(task, GenerationTask):
            with writing_heartbeats(folder, task.stall_seconds) as heartbeat:
                heartbeat.begin_step(0)
                with long_lived_objects():
                    from tuneyard.training.evaluation.side_by_side import evaluate
                    from tuneyard.training.generation.task import generate, pausing

                if isinstance(task, EvaluationTask):
                    evaluate(task, folder, events, stop, heartbeat)
                else:
                    generate(task, folder, events, pausing(stop, heartbeat))
        elif isinstance(task, HostTask):
            with long_lived_objects():
                from tuneyard.training.host.task import serve

            serve(task, folder, events, stop)
        else:
            reached.step = task.resume_step or 0
            with long_lived_objects():
                from tuneyard.training.loop.train import train

            train(task, folder, events, stop)
        ended = Ended(outcome="succeeded", step=reached.step)
    except StopRequestedError:
        ended = Ended(outcome="stopped", step=reached.step)
    except Exception as error:
        ended = Ended(outcome="failed", step=reached.step, failure=explain(error))
        if rank_count() > 1:
            ended = _first_failure(folder, ended) if first_rank else _leave_failure(folder, ended)
    _finish(events, ended)
    return ended


class _StepReached:
    step = 0

    def listen(self, body: EventBody) -> None:
        if isinstance(body, Step | CheckpointSaved):
            # A checkpoint is written while later steps are taken.
            self.step = max(self.step, body.step)


def _finish(events: EventLog, ended: Ended) -> None:
    try:
        events.emit(ended)
    except OSError as error:
        print(f"The last event could not be written ({error}): {ended.model_dump_json()}", file=sys.stderr)


def _leave_failure(folder: WorkFolder, ended: Ended) -> Ended:
    """Only the first rank writes events, so the others leave their failure where it looks."""
    draft = folder.rank_failure.with_suffix(f".{rank_index()}")
    try:
        draft.write_text(ended.model_dump_json())
        draft.replace(folder.rank_failure)
    except OSError:
        print(ended.model_dump_json(), file=sys.stderr)
    return ended


def _first_failure(folder: WorkFolder, own: Ended) -> Ended:
    """When another rank has failed, this one's error is only that it lost the connection."""
    if not folder.rank_failure.exists():
        return own
    return own.model_copy(update={"failure": Ended.model_validate_json(folder.rank_failure.read_bytes()).failure})


def _relay_rank_failure(folder: WorkFolder, events: EventLog, reached: _StepReached) -> None:
    """On GPUs, a rank whose peer has failed gets no error: it waits in a collective until it is killed."""
    while not folder.rank_failure.exists():
        time.sleep(0.5)
    _finish(events, _first_failure(folder, Ended(outcome="failed", step=reached.step)))
    os._exit(1)
