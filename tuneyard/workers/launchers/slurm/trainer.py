"""A trainer that runs as a Slurm batch job, as its supervisor on the login node sees it."""

import contextlib
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping

from tuneyard.spec.events import CheckpointSaved, Ended, Event, EventBody, Failure, Log, Machine
from tuneyard.spec.members import MEMBER_LOST
from tuneyard.spec.worker import SecretVariable
from tuneyard.spec.workfolder import WorkFolder
from tuneyard.workers.environment import BATCH_SECRET_PREFIX
from tuneyard.workers.launchers.base import GrowingFile, Trainer
from tuneyard.workers.launchers.slurm import reasons
from tuneyard.workers.launchers.slurm.batch import Batch
from tuneyard.workers.launchers.slurm.exchange import Exchange, Orders, Status
from tuneyard.workers.launchers.slurm.queue import BatchJob
from tuneyard.workers.launchers.slurm.submission import Submission
from tuneyard.workers.launchers.slurm.time_limit import TimeLimit
from tuneyard.workers.machine.devices import VISIBLE_DEVICES

# Each poll costs the shared file system a few requests.
_TICK_SECONDS = 0.5
_HEARTBEAT_SECONDS = 2
# Some of the reasons that never clear also show for a moment while a controller restarts.
_NEVER_STARTS_POLLS = 10
# How long Slurm may take to say why it ended a job: it first waits for the node to clean up.
_FINAL_STATE_POLLS = 4
_FINAL_STATE_SECONDS = 60
_LOCAL_VARIABLES = {"TMPDIR", "XDG_RUNTIME_DIR", *VISIBLE_DEVICES.values()}


class SlurmTrainer(Trainer):
    def __init__(self, folder: WorkFolder, batch: Batch) -> None:
        self.folder = folder
        self.waiting_reason = "Copying its files to the cluster, before it joins Slurm's queue."
        self._batch = batch
        self._exchange = Exchange(folder)
        self._output = GrowingFile(self._exchange.output)
        self._samples = [GrowingFile(self._exchange.samples(machine)) for machine in range(batch.machines)]
        self._submission = Submission(batch, folder)
        self._limit = TimeLimit(batch)
        self._orders = Orders(
            ranks=batch.gpus,
            machines=batch.machines,
            interface=batch.interface,
            orphan_seconds=batch.settings.orphan_seconds,
        )
        self._writing_orders = threading.Lock()
        self._status: Status | None = None
        self._emit_sample: Callable[[Machine], None] | None = None
        self._last_lines: deque[str] = deque(maxlen=60)
        self._stop_wanted = False
        self._limit_is_near = False
        self._ends_at = math.inf
        self._never_starts_since: float | None = None

    def start(self, secrets: Mapping[SecretVariable, str], on_output: Callable[[str], None]) -> None:
        self._on_output = on_output
        self.folder.events.touch()
        self._exchange.create(self._batch.script(self.folder.root), self._batch.machines)
        self._exchange.orders.write(self._orders)
        threading.Thread(target=self._heartbeat, name="heartbeat", daemon=True).start()
        # Secrets travel in sbatch's own environment, which Slurm shows to no other user.
        environment = {name: value for name, value in os.environ.items() if name not in _LOCAL_VARIABLES}
        environment |= {BATCH_SECRET_PREFIX + name: value for name, value in secrets.items()}
        self._submission.submit(environment, lambda why: setattr(self, "waiting_reason", why))
        if job := self._submission.job:
            self._order(job_id=job.id)

    def _order(self, **changes: object) -> None:
        with self._writing_orders, contextlib.suppress(OSError):
            self._orders = self._orders.model_copy(update={"beat": self._orders.beat + 1, **changes})
            self._exchange.orders.write(self._orders)

    def _heartbeat(self) -> None:
        """Runs on its own thread, since the batch job ends if these heartbeats stop."""
        while not self._orders.kill:
            time.sleep(_HEARTBEAT_SECONDS)
            self._order()

    @contextlib.contextmanager
    def sampling_metrics(self, emit: Callable[[Machine], None]) -> Iterator[None]:
        self._emit_sample = emit
        yield

    def prefer_for_oom_kill(self) -> None:
        """Slurm gives each job memory of its own."""

    def request_stop(self) -> None:
        if not self._stop_wanted:
            self._stop_wanted = True
            self._order(stop=True)

    def kill(self) -> None:
        self._order(kill=True)
        self._submission.cancel()

    @property
    def _job(self) -> BatchJob:
        assert self._submission.job is not None
        return self._submission.job

    def events(self) -> Iterator[Event]:
        if self._submission.job is None:
            return
        yield _launcher_event(
            Log(message=f"Submitted as Slurm job {self._job.id}, with a time limit of {self._batch.time_limit}.")
        )
        events = GrowingFile(self.folder.events)
        ended, never_starts, over = None, None, False
        while not (over or never_starts or self._orders.kill):
            time.sleep(_TICK_SECONDS)
            # Checked before the files are read, so that nothing written ahead of the end is missed.
            over = self._submission.has_ended
            yield from self._follow_node()
            over |= self._status is not None and self._status.exited
            self._relay()
            for event in map(Event.model_validate_json, events.new_lines()):
                self._limit.watch(event)
                if isinstance(event.body, CheckpointSaved | Ended):
                    self._refresh_folders()
                if isinstance(event.body, Ended):
                    ended = event.body
                else:
                    yield event
            yield from self._check_time_limit()
            never_starts = self._follow_queue()
        if never_starts:
            yield _launcher_event(Ended(outcome="failed", failure=never_starts))
        elif over:
            yield from map(_launcher_event, self._explain(ended))
            self._submission.leave()
        self.kill()

    def _follow_node(self) -> Iterator[Event]:
        """Reads the node's status file, which is quicker than squeue and works while the controller is down."""
        status = self._exchange.status().read()
        if status and self._status is None:
            self._ends_at = min(self._ends_at, time.time() + self._limit.seconds)
            more = f" and {self._batch.machines - 1} more" * (self._batch.machines > 1)
            yield _launcher_event(Log(message=f"Slurm job {self._job.id} runs on {status.node}{more}."))
        self._status = status or self._status

    def _relay(self) -> None:
        for raw in self._output.new_lines():
            if line := raw.decode(errors="replace").rstrip():
                self._last_lines.append(line)
                self._on_output(line)
        for raw in (raw for file in self._samples for raw in file.new_lines()):
            if self._emit_sample:
                self._emit_sample(Machine.model_validate_json(raw))

    def _refresh_folders(self) -> None:
        """Opening a folder makes an NFS client drop what it has cached of the names in it."""
        for folder in (self.folder.root, self.folder.checkpoints):
            with contextlib.suppress(OSError):
                os.scandir(folder).close()

    def _follow_queue(self) -> Failure | None:
        """Sets the waiting reason. A failure is for a job that will never start."""
        job, seen_at = self._job, self._submission.seen_at
        if job.state in ("SUSPENDED", "STOPPED"):
            self.waiting_reason = f"Slurm has suspended job {job.id}, and will go on with it later."
        elif self._status or job.state == "RUNNING":
            self.waiting_reason = None
        elif job.state == "CONFIGURING":
            self.waiting_reason = f"Slurm job {job.id} waits for its node to start up."
        elif job.state == "PENDING":
            self.waiting_reason = self._submission.problem or reasons.why_pending(job, self._batch)
            never = reasons.why_never(job, self._batch)
            self._never_starts_since = (self._never_starts_since or seen_at) if never else None
            if (
                seen_at - (self._never_starts_since or seen_at)
                >= _NEVER_STARTS_POLLS * self._batch.settings.poll_seconds
            ):
                return never
        return None

    def _check_time_limit(self) -> Iterator[Event]:
        job = self._job
        # Slurm's count wins over ours: an administrator may extend a job, and a preemption cuts it to a grace time.
        if job.state in ("RUNNING", "SUSPENDED") and job.seconds_left is not None:
            self._ends_at = self._submission.seen_at + job.seconds_left
        seconds_left = self._ends_at - time.time()
        if not self._orders.stop and (job.preempted or self._limit.is_near(seconds_left)):
            self._limit_is_near = not job.preempted
            self._order(stop=True)
            if self._limit_is_near:
                left = f"Slurm's time limit is {max(0, seconds_left):.0f} seconds away."
                yield _launcher_event(Log(message=f"{left} The job saves a checkpoint, and joins the queue again."))

    def _explain(self, ended: Ended | None) -> Iterator[EventBody]:
        """Decides how the attempt ends, from Slurm's state and the trainer's `Ended` event, if there is one."""
        signalled = self._status is not None and self._status.signalled
        outcome, step = (ended.outcome, ended.step) if ended else (None, 0)
        # When Slurm signals all ranks, the first may report only that it has lost the others.
        lost_a_node = bool(ended and ended.failure and ended.failure.code == MEMBER_LOST)
        is_own_end = outcome == "succeeded" or (outcome == "failed" and not (signalled or lost_a_node))
        if ended and (is_own_end or (outcome == "stopped" and self._stop_wanted)):
            yield ended
            return
        state = "TIMEOUT" if outcome == "stopped" and self._limit_is_near else self._final_state()
        if state == "PREEMPTED":
            self.stop_reason, failure = "preempted", None
            yield Log(
                level="warning", message=f"Slurm gave the node of job {self._job.id} to one of a higher priority."
            )
        elif state == "TIMEOUT":
            self.stop_reason = "time_limit"
            failure = self._limit.reached(while_stopping=self._limit_is_near and (signalled or ended is None))
        else:
            node, reported = self._status.node if self._status else None, ended.failure if ended else None
            reported = (self._death_on_a_node() if lost_a_node else None) or reported
            failure = reasons.why_ended(self._job.id, state, node, self._batch) or reported or self.death()
        yield Ended(outcome="failed" if failure else "stopped", step=step, failure=failure)

    def _final_state(self) -> str | None:
        give_up_at = time.monotonic() + _FINAL_STATE_SECONDS + _FINAL_STATE_POLLS * self._batch.settings.poll_seconds
        while not (self._submission.has_ended or self._job.preempted or self._orders.kill):
            if time.monotonic() > give_up_at:
                break
            time.sleep(_TICK_SECONDS)
        self._relay()
        if self._job.preempted:
            return "PREEMPTED"
        listed = self._job.state if self._job.has_ended and self._job.state not in ("FAILED", "COMPLETED") else None
        return listed or reasons.state_in_output("\n".join(self._last_lines))

    def _death_on_a_node(self) -> Failure | None:
        for machine in range(self._batch.machines):
            if (status := self._exchange.status(machine).read()) and (death := status.death):
                where = f"On {status.node}: " * (self._batch.machines > 1 and status.node not in death.message)
                return death.model_copy(update={"message": where + death.message})
        return None

    def death(self) -> Failure:
        output = "\n".join(self._last_lines) or None
        if death := self._death_on_a_node():
            return death.model_copy(update={"traceback": output})
        if self._status:
            message = "The Slurm job ended and gave no reason. If that recurs, tell the cluster's administrators."
            return Failure(code="trainer_died", message=message, traceback=output, retry=True)
        said = f" Its last words: {self._last_lines[-1][:300]}" if output else ""
        fix = "Have the operator check setup and python in the worker's Slurm settings, and that nodes see its scratch."
        message = f"The Slurm job ended before the trainer could start. {fix}{said}"
        return Failure(code="slurm_setup_failed", message=message, traceback=output, retry=True)


def _launcher_event(body: EventBody) -> Event:
    return Event(number=0, body=body)
